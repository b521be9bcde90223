//! The lock around the table, and the threads that do what the table decides.
//!
//! The table turns a request into operations. The engine groups those into *jobs*, runs each
//! outside the lock, and commits the outcomes. A blocking caller runs its own jobs; worker threads
//! run those of futures and of background requests.
//!
//! The lock is never held across a driver call, a file operation or a user's code. A thread that is
//! about to release it first does the table's deferred work: it advances sleeping requests, frees
//! memory and wakes requesters.
//!
//! Lock order: the state, then a thread pool's queue, the pinned pool's accounts or a resource's
//! record.

mod background;
mod blocking;
mod bulk;
mod copier;
mod copy;
mod data;
mod draining;
mod executor;
mod files;
mod flush;
mod future;
mod job;
mod job_result;
mod lease;
mod link;
mod packer;
mod packing;
mod queued;
mod reentrancy;
mod refusal;
mod relocation;
mod sample;
mod small;
mod staging;
mod thin;

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::task::Waker;

use custrata_driver::plumbing::sync::{Instant, Mutex, MutexGuard};
use custrata_driver::plumbing::{Allocator, BlockingPool, Resource, require_usable};
use custrata_driver::{Context, Driver, Error, ErrorKind, Result};
use custrata_pool::{Reclaim, Relocate};

use self::background::Trim;
pub(crate) use self::blocking::Timeout;
pub(crate) use self::copier::Copier;
pub use self::copier::{Move, Observer};
use self::data::Check;
pub(crate) use self::data::{Attributes, Data, Key};
use self::draining::Draining;
use self::executor::Task;
pub(crate) use self::files::FileReader;
pub(crate) use self::flush::Caller;
pub(crate) use self::future::Acquisition;
use self::job_result::free;
pub(crate) use self::lease::Leases;
pub use self::lease::{AccessRequest, Lease};
pub(crate) use self::link::Link;
pub(crate) use self::staging::{PIECE, Staging};
use crate::WriteCheck;
use crate::core::{Cost, Id, Place, Serial, Table, Ticket, TierId, TierState, Tiers};
use crate::error::contain_panic;

pub(crate) type Entry = crate::core::Entry<Data>;

// These are most of the bookkeeping for an object. Rare state belongs in an entry's extras.
const _: () = assert!(size_of::<Entry>() <= 144 && size_of::<ObjectHandle>() <= 24);

pub(crate) struct Engine {
    state: Mutex<EngineState>,
    pub(crate) copier: Copier,
    /// A thread pool for each [`Cost`], so that no copy waits for a thread behind slower kinds.
    pools: [Arc<BlockingPool>; 3],
    ticker: BlockingPool,
    /// For awaited calls, which block there for their own requests.
    pub(crate) callers: BlockingPool,
    began: Instant,
    pub(crate) driver: Driver,
}

/// What the engine has for each tier.
#[derive(Default)]
struct TierResources {
    link: Option<Arc<Link>>,
    draining: Draining,
    trim: Trim,
}

pub(crate) struct EngineState {
    pub(crate) table: Table<Data>,
    tiers: Vec<TierResources>,
    /// The owner of thin replicas' blocks.
    pinned: Arc<dyn Allocator>,
    /// The handle of the same pool that compaction allocates from.
    relocating: Arc<dyn Allocator>,
    tasks: BTreeMap<Ticket, Task>,
    /// Wakers to drop outside the lock, each with whether to wake it first.
    wakers: Vec<(Waker, bool)>,
    /// Jobs for which no thread could start.
    jobs_without_thread: Vec<(Ticket, Cost)>,
    /// The jobs in flight that run a loader, `save`, `load` or a value's `Drop`.
    user_jobs: usize,
    /// The bytes of raw pinned replicas that packed ones have replaced. A packed replica cannot use
    /// a raw one's segment, so the pool is told to unpin this much once they are freed.
    replaced_pinned_bytes: usize,
    has_soft_limits: bool,
    is_ticking: bool,
    ticks: u64,
    /// The pools hold only weak references to the reclaimers and the relocators.
    reclaimers: Vec<Arc<dyn Reclaim>>,
    relocators: Vec<Arc<dyn Relocate>>,
}

/// The state, locked.
pub(crate) struct LockedState<'a> {
    engine: &'a Arc<Engine>,
    state: MutexGuard<'a, EngineState>,
}

impl Deref for LockedState<'_> {
    type Target = EngineState;

    #[inline]
    fn deref(&self) -> &EngineState {
        &self.state
    }
}

impl DerefMut for LockedState<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut EngineState {
        &mut self.state
    }
}

impl Drop for LockedState<'_> {
    #[inline]
    fn drop(&mut self) {
        self.run_deferred();
        if !self.table.deferred.removed.is_empty() {
            self.drop_removed();
        }
    }
}

/// Owns one entry of the table.
pub(crate) struct ObjectHandle {
    pub(crate) engine: Arc<Engine>,
    pub(crate) id: Id,
    /// The object's bytes on a device, so that handles of several types can share a buffer. If it
    /// has none, the number of its elements.
    pub(crate) len: usize,
    has_bytes: bool,
}

impl Drop for ObjectHandle {
    fn drop(&mut self) {
        _ = self.engine.lock().map(|mut state| state.table.remove(self.id));
    }
}

impl ObjectHandle {
    #[inline]
    pub(crate) fn device_bytes(&self) -> usize {
        if self.has_bytes { self.len } else { 0 }
    }

    /// Makes the table ask `check` before it relies on another replica, or copies the replica
    /// `serial`.
    pub(crate) fn note_possible_write(&self, serial: Serial, check: Arc<dyn WriteCheck>) {
        let possible_write = (serial, Check(check));
        let Ok(earlier) =
            self.engine.lock().map(|mut it| it.table.note_possible_write(self.id, possible_write))
        else {
            return;
        };
        // Poll the earlier checks, so that an object that never moves does not gather them without
        // end.
        let answer =
            |it: (_, Check)| contain_panic(|| it.1.0.poll()).ok()?.map(|known| (it, known));
        let answers = Vec::from_iter(earlier.into_iter().filter_map(answer));
        if !answers.is_empty() {
            _ = self
                .engine
                .lock()
                .map(|mut state| state.table.resolve_possible_writes(self.id, &answers));
        }
    }
}

impl Engine {
    pub(crate) fn new(driver: &Driver, copier: Copier, tiers: Tiers) -> Arc<Self> {
        let pool = |most_threads| BlockingPool::new("custrata-storage", driver, most_threads);
        let state = EngineState {
            tiers: tiers.ids().map(|_| TierResources::default()).collect(),
            pinned: copier.pinned.clone(),
            relocating: copier.pinned.clone(),
            has_soft_limits: tiers.have_soft_limits(),
            table: Table::new(tiers),
            tasks: BTreeMap::new(),
            wakers: Vec::new(),
            jobs_without_thread: Vec::new(),
            user_jobs: 0,
            replaced_pinned_bytes: 0,
            is_ticking: false,
            ticks: 0,
            reclaimers: Vec::new(),
            relocators: Vec::new(),
        };
        Arc::new(Self {
            state: Mutex::new(state),
            copier,
            pools: executor::THREADS.map(pool).map(Arc::new),
            ticker: pool(1),
            callers: BlockingPool::elastic("custrata-keys"),
            began: Instant::now(),
            driver: driver.clone(),
        })
    }

    /// Fails in a forked child, where the lock may be held for ever.
    #[inline]
    pub(crate) fn lock(self: &Arc<Self>) -> Result<LockedState<'_>> {
        require_usable(self.driver.is_usable())?;
        let mut locked = LockedState { engine: self, state: self.state.lock() };
        if locked.table.has_requests() {
            locked.read_clock();
        }
        Ok(locked)
    }

    /// Runs `code` under the lock, unless the storage is gone.
    fn visit(engine: &Weak<Self>, code: impl FnOnce(&mut LockedState)) {
        _ = engine.upgrade().map(|engine| engine.lock().map(|mut state| code(&mut state)));
    }

    pub(crate) fn create(self: &Arc<Self>, entry: Entry, len: usize) -> Result<Arc<ObjectHandle>> {
        let (len, has_bytes) = (entry.device_bytes().max(len), entry.device_bytes() > 0);
        let id = self.lock()?.table.insert(entry)?;
        Ok(Arc::new(ObjectHandle { engine: self.clone(), id, len, has_bytes }))
    }
}

impl EngineState {
    pub(crate) fn add_device(&mut self, link: Link, tier: TierState) -> TierId {
        self.tiers.push(TierResources { link: Some(Arc::new(link)), ..TierResources::default() });
        let device = self.table.tiers.add_device(tier);
        self.has_soft_limits = self.table.tiers.have_soft_limits();
        device
    }

    pub(crate) fn set_soft_limit(&mut self, tier: TierId, bytes: usize) -> Result<()> {
        self.table.tiers[tier].set_soft_limit(bytes)?;
        self.table.changes += 1;
        self.has_soft_limits = self.table.tiers.have_soft_limits();
        Ok(())
    }

    #[inline]
    fn link(&self, tier: TierId) -> Option<&Arc<Link>> {
        self.tiers[tier.index()].link.as_ref()
    }

    #[inline]
    pub(crate) fn tier_of(&self, context: &Context) -> Result<TierId> {
        let serves = |link: &Arc<Link>| link.context().device() == context.device();
        self.table.tiers.ids().find(|&tier| self.link(tier).is_some_and(serves)).ok_or_else(|| {
            let message =
                format!("the storage has no budget on {:?}; use `add_device`", context.device());
            Error::new(ErrorKind::ContextMismatch, message)
        })
    }

    /// The host, if there is no device.
    #[inline]
    fn place_of(&self, device: Option<&Context>) -> Result<Place> {
        device.map_or(Ok(Place::Host), |context| self.tier_of(context).map(Place::Device))
    }

    /// The tier for a device's resource, which its streams must be able to copy.
    pub(crate) fn tier_for(&self, resource: &Resource) -> Result<TierId> {
        let tier = self.tier_of(resource.context())?;
        self.link(tier).map_or(Ok(()), |link| resource.check_access(link.context())).map(|()| tier)
    }
}

impl LockedState<'_> {
    fn read_clock(&mut self) {
        let time = self.engine.began.elapsed();
        self.table.set_time(time);
    }

    /// Leaves the lock while `code` runs, which does not unwind.
    fn unlocked<R>(&mut self, code: impl FnOnce() -> R) -> R {
        self.run_deferred();
        self.unlocked_now(code)
    }

    fn unlocked_now<R>(&mut self, code: impl FnOnce() -> R) -> R {
        let outcome = MutexGuard::unlocked(&mut self.state, code);
        if self.table.has_requests() {
            self.read_clock();
        }
        outcome
    }

    /// Does the work that the latest changes call for. It may release the lock meanwhile.
    #[inline]
    fn run_deferred(&mut self) {
        let has_excess = self.has_soft_limits
            && self.table.tiers.ids().any(|tier| self.table.tiers[tier].excess() > 0);
        if has_excess || self.has_deferred_work() || self.table.needs_ticks() {
            self.run_all_deferred();
        }
    }

    #[inline]
    fn has_deferred_work(&self) -> bool {
        self.table.has_deferred_work() || self.wakers.len() + self.jobs_without_thread.len() > 0
    }

    #[inline(never)]
    fn run_all_deferred(&mut self) {
        loop {
            self.watch_graphs();
            while let Some((ticket, step)) = self.table.advance_next() {
                self.dispatch(ticket, step);
                self.watch_graphs();
            }
            self.start_background_work();
            if !self.has_deferred_work() {
                return;
            }
            self.watch_graphs();
            self.free_and_wake();
            if let Some((ticket, cost)) = self.jobs_without_thread.pop() {
                self.work(ticket, cost);
            }
        }
    }

    /// Frees and wakes outside the lock. Capacity is credited only once its memory is freed.
    fn free_and_wake(&mut self) {
        let (garbage, checks) = (
            mem::take(&mut self.table.deferred.garbage),
            mem::take(&mut self.table.deferred.checks),
        );
        if !garbage.is_empty() {
            let garbage = Vec::from_iter(garbage.into_iter().map(|it| self.inflated_garbage(it)));
            let user_jobs =
                usize::from(garbage.iter().any(|it| matches!(it.memory, Data::Decoded(_))));
            self.user_jobs += user_jobs;
            let (engine, replaced) = (self.engine, mem::take(&mut self.replaced_pinned_bytes));
            let freed = self.unlocked_now(|| {
                let freed = free(garbage);
                if replaced > 0 {
                    engine.copier.pinned_pool.shrink(replaced);
                }
                freed
            });
            for (tier, bytes, pending) in freed {
                self.table.credit(tier, bytes);
                self.drain(tier, bytes, pending);
            }
            self.user_jobs -= user_jobs;
        }
        let wakers = mem::take(&mut self.wakers);
        if wakers.len() + checks.len() > 0 {
            self.unlocked_now(|| {
                // One waker's panic must not leave the others asleep.
                wakers
                    .into_iter()
                    .for_each(|(it, wakes)| _ = contain_panic(|| wakes.then(|| it.wake())));
                _ = contain_panic(|| drop(checks));
            });
        }
    }

    /// Drops removed entries. Call it only when the thread has no work left that others wait for,
    /// since what a loader owns may use the storage as it is dropped.
    #[inline(never)]
    fn drop_removed(&mut self) {
        let removed = mem::take(&mut self.table.deferred.removed);
        self.unlocked_now(|| _ = contain_panic(|| drop(removed)));
    }

    /// Asks to be told when graphs release the replicas that the table found them to hold.
    fn watch_graphs(&mut self) {
        while let Some((id, tier, serial)) = self.table.deferred.watched.pop() {
            if !self.watch(id, tier, serial) {
                self.table.unwatch(id, tier, serial);
            }
        }
    }

    fn watch(&self, id: Id, tier: TierId, serial: Serial) -> bool {
        let engine = Arc::downgrade(self.engine);
        let unwatch = move || Engine::visit(&engine, |state| state.table.unwatch(id, tier, serial));
        let part = self.table[id].replica(serial).and_then(|replica| replica.memory.capturable());
        part.is_some_and(|part| part.when_out_of_graphs(unwatch))
    }
}
