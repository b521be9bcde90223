//! Moves replicas within a host tier, for a pool that compacts its memory.
//!
//! Pools move only small blocks, so each is copied under the lock, and no request sees a move. The
//! mutex is locked directly, not through [`Engine::lock`]: deferred work could run a job, which
//! could wait for this very compaction.

use std::sync::{Arc, Weak};
use std::{mem, ptr};

use custrata_driver::Result;
use custrata_driver::plumbing::{Access, Point, Resource};
use custrata_pool::{HostPool, Movable, PinnedPool, Relocate};

use super::{Data, Engine, EngineState};
use crate::core::{Id, Table, TierId};

impl Engine {
    /// Lets the pools behind the tiers' handles move replicas.
    pub(crate) fn allow_compaction(self: &Arc<Self>, pinned: &PinnedPool, host: &HostPool) {
        let (allocator, pool) = (pinned.relocating().allocator(), host.relocating());
        self.state.lock().relocating = allocator.clone();
        pinned.add_relocator(self.relocator(TierId::PINNED, move |bytes| {
            Resource::allocate(&allocator, bytes).map(Data::Pinned)
        }));
        host.add_relocator(self.relocator(TierId::HOST, move |it| pool.alloc(it).map(Data::from)));
        let pinned = pinned.clone();
        self.state.lock().table.pinned_declines = Box::new(move |bytes| pinned.declines(bytes));
    }

    fn relocator(
        self: &Arc<Self>,
        tier: TierId,
        allocate: impl Fn(usize) -> Result<Data> + Send + Sync + 'static,
    ) -> Weak<dyn Relocate> {
        let relocator: Arc<dyn Relocate> =
            Arc::new(Relocator { engine: Arc::downgrade(self), tier, allocate });
        self.state.lock().relocators.push(relocator.clone());
        Arc::downgrade(&relocator)
    }
}

struct Relocator<F> {
    engine: Weak<Engine>,
    tier: TierId,
    allocate: F,
}

impl<F> Relocator<F> {
    /// The object's replica, if the table alone refers to it: no guard does, and no copy.
    fn idle<'a>(&self, table: &'a mut Table<Data>, id: Id) -> Option<(Movable, &'a mut Data)> {
        let (data, bytes) = table.unlent(id, self.tier)?;
        let is_alone = match &*data {
            Data::Pinned(resource) => Arc::strong_count(resource) == 1,
            Data::Thin(_) => true,
            Data::Host(pageable) => Arc::strong_count(pageable) == 1,
            _ => return None,
        };
        let address = data.on_host::<u8>(bytes).addr() as u64;
        is_alone.then_some((Movable { address, bytes, id }, data))
    }

    fn find<'a>(&self, state: &'a mut EngineState, block: Movable) -> Option<&'a mut Data> {
        state.inflate(block.id);
        let (now, data) = self.idle(&mut state.table, block.id)?;
        ((now.address, now.bytes) == (block.address, block.bytes)).then_some(data)
    }
}

impl<F: Fn(usize) -> Result<Data> + Send + Sync> Relocate for Relocator<F> {
    fn movable(&self) -> Vec<Movable> {
        let Some(engine) = self.engine.upgrade() else { return Vec::new() };
        let state = &mut *engine.state.lock();
        let ids = state.table.objects_in(self.tier);
        ids.into_iter().filter_map(|id| Some(self.idle(&mut state.table, id)?.0)).collect()
    }

    fn relocate(&self, block: Movable) -> Option<Box<dyn Send>> {
        let engine = self.engine.upgrade()?;
        let old = self.replace(&engine, block);
        engine.state.lock().deflate(block.id);
        old.map(|old| Box::new(old) as _)
    }
}

impl<F: Fn(usize) -> Result<Data>> Relocator<F> {
    /// Gives the replica a new block, and returns the old block.
    fn replace(&self, engine: &Engine, block: Movable) -> Option<Data> {
        let writes = self.find(&mut engine.state.lock(), block)?.conflicts(Access::Read);
        writes.wait().ok()?;
        let fresh = (self.allocate)(block.bytes).ok()?;
        fresh.wait(Access::Write).ok()?;

        let mut state = engine.state.lock();
        let is_written =
            |old: &&mut Data| old.conflicts(Access::Read).points().iter().all(Point::is_known_done);
        let old = self.find(&mut state, block).filter(is_written)?;
        let [from, to] = [&*old, &fresh].map(|data| data.on_host::<u8>(block.bytes).cast::<u8>());
        // SAFETY: they are two blocks of this length. Nothing else uses the new one. The writes to
        // the old one are done, and none can start while the lock is held.
        unsafe { ptr::copy_nonoverlapping(from, to, block.bytes) };
        Some(mem::replace(old, fresh))
    }
}
