//! Packs objects on a device, and decodes them on the CPU.

use std::sync::Arc;
use std::time::Duration;

use custrata_codec::{Coder, Element, Plan};
use custrata_driver::plumbing::sync::{Mutex, thread};
use custrata_driver::plumbing::{Access, Pending, Resource};
use custrata_driver::{Context, Error, ErrorKind, Result, Slice, Stream, StreamFlags};
use custrata_pool::HostPool;

use super::copy::Copy;
use super::executor::Owner;
use super::{Data, Link, Locked, State, Timeout};
use crate::ElementType;
use crate::core::{
    Goal, Id, Measure, Members, Outlook, Patience, Place, Refusal, Shortage, Ticket, TierId, Wait,
};

/// A wait for the device polls this often without a pause, and then this often with one. Polls are counted and not timed, so that slow and fast machines decide alike.
const QUICK_POLLS: u32 = 2000;
const SLOW_POLLS: u32 = 2000;
const PAUSE: Duration = Duration::from_micros(100);
/// How many pauses `try_now` waits for a packing that is in its way.
const PAUSES_FOR_PACKING: u32 = 10 * SLOW_POLLS;

/// A device's kernels, with their streams.
pub(super) struct Packer {
    pub(super) coder: Coder,
    pub(super) encoding: Stream,
    /// Separate from the upload stream, so that the next upload does not wait for a decode.
    pub(super) decoding: Stream,
    /// The work that the last wait gave up on.
    stalled: Mutex<Pending>,
}

impl Packer {
    pub(super) fn new(context: &Context) -> Result<Self> {
        // The program's next kernel waits for a decode.
        let urgent = *context.stream_priorities()?.start();
        Ok(Self {
            coder: Coder::new(context)?,
            encoding: context.new_stream()?,
            decoding: context.new_stream_with(StreamFlags::empty(), urgent)?,
            stalled: Mutex::default(),
        })
    }

    /// Waits a fraction of a second for `work`, which may follow a user's work that only the calling
    /// thread will release. After one failure, waits fail at once until that work has ended.
    pub(super) fn wait_briefly(&self, work: Pending) -> Result<()> {
        let stalled = self.stalled.lock().clone();
        if stalled.is_done()? {
            for poll in 0..QUICK_POLLS + SLOW_POLLS {
                match work.is_done()? {
                    true => return Ok(()),
                    false if poll < QUICK_POLLS => thread::yield_now(),
                    false => thread::sleep(PAUSE),
                }
            }
            *self.stalled.lock() = work;
        }
        Err(Error::new(ErrorKind::TimedOut, "the device is too busy to pack objects"))
    }
}

/// One of an object's replicas on a device.
pub(super) struct Sample {
    pub(super) id: Id,
    pub(super) block: Arc<Resource>,
    pub(super) bytes: usize,
    pub(super) element_type: Option<ElementType>,
}

fn element(element_type: Option<ElementType>) -> Element {
    match element_type.map(ElementType::real) {
        Some(ElementType::Bool | ElementType::U8) => Element::U8,
        Some(ElementType::U16) => Element::U16,
        Some(ElementType::U32) => Element::U32,
        Some(ElementType::U64) => Element::U64,
        Some(ElementType::I8) => Element::I8,
        Some(ElementType::I16) => Element::I16,
        Some(ElementType::I32) => Element::I32,
        Some(ElementType::I64) => Element::I64,
        Some(ElementType::F16) => Element::F16,
        Some(ElementType::Bf16) => Element::Bf16,
        Some(ElementType::F32) => Element::F32,
        Some(ElementType::F64) => Element::F64,
        _ => Element::Unknown,
    }
}

impl Link {
    /// Downloads a packed replica into a buffer that no budget or pool limit counts.
    pub(super) fn swap_out(&self, packed: &Sample) -> Result<Data> {
        let mut buffer = HostPool::new().alloc::<u8>(packed.bytes)?;
        // SAFETY: the replica has these bytes, and nothing writes a packed replica.
        let from = unsafe { Slice::from_resource(&packed.block, 0, packed.bytes) };
        self.down.copy_to_host(&from, &mut buffer[..])?;
        Ok(buffer.into())
    }

    pub(super) fn measure(&self, samples: &[Sample]) -> Vec<(Measure, Option<Plan>)> {
        let found = |plan: Option<Plan>| {
            (plan.map_or(Measure::Incompressible, |it| Measure::PacksInto(it.packed_len())), plan)
        };
        match self.plan(samples) {
            Ok(plans) => plans.into_iter().map(found).collect(),
            Err(error) => {
                tracing::debug!(%error, "objects stay raw");
                let is_late = error.kind() == ErrorKind::TimedOut;
                let measure = if is_late { Measure::Postponed } else { Measure::Failed };
                vec![(measure, None); samples.len()]
            }
        }
    }

    fn plan(&self, samples: &[Sample]) -> Result<Vec<Option<Plan>>> {
        let packer = self.packer()?;
        // The waits that follow have no limit, so they must have nothing but our own work ahead.
        let streams = [&packer.encoding, &self.down].map(|it| it.timeline().last_point());
        let writes = samples.iter().flat_map(|sample| sample.block.conflicts(Access::Read));
        packer.wait_briefly(writes.chain(streams).collect())?;
        let objects = Vec::from_iter(samples.iter().map(|sample| {
            // SAFETY: the replica has these bytes, and the table keeps writers out.
            let raw = unsafe { Slice::from_resource(&sample.block, 0, sample.bytes) };
            (raw, element(sample.element_type))
        }));
        packer.coder.plan_all(&packer.encoding, &objects)
    }
}

impl Copy {
    /// Decodes the packed source on the CPU.
    pub(super) fn unpack(&self, to: &mut [u8]) -> Result<()> {
        let len = self.source_bytes;
        let mut fetched = Vec::new();
        if matches!(self.source, Data::Device(_) | Data::Disk(_)) {
            fetched.try_reserve_exact(len).map_err(|it| Error::new(ErrorKind::OutOfMemory, it))?;
            fetched.resize(len, 0);
        }
        match (&self.source, &self.down) {
            (Data::Disk(blob), _) => blob.read_at(0, &mut fetched)?,
            (Data::Device(source), Some(link)) => {
                // SAFETY: the replica has these bytes, and nothing writes a copy's source.
                let packed = unsafe { Slice::from_resource(source, 0, len) };
                link.down.copy_to_host(&packed, &mut fetched)?;
            }
            (source, _) => {
                source.wait(Access::Read)?;
                // SAFETY: as above, and its earlier writes are done.
                return custrata_codec::decode(unsafe { &*source.on_host(len) }, to);
            }
        }
        custrata_codec::decode(&fetched, to)
    }
}

impl Locked<'_> {
    /// Packs the objects that have just been granted, if they are due. That is left to workers unless
    /// the caller `may_block`, and no failure concerns the caller.
    #[inline]
    pub(super) fn pack_due(&mut self, place: Place, may_block: bool) {
        if let (Some(due), Place::Device(tier)) = (self.table.take_due(), place) {
            self.pack(due, tier, may_block);
        }
    }

    /// As [`Self::block_to_acquire`] with [`Timeout::Now`]. The program did not ask for packing and
    /// cannot see it, so packing alone must not make the acquire fail.
    pub(super) fn try_to_acquire(&mut self, goal: Goal, members: Members) -> Result<Ticket> {
        let is_packing =
            |state: &State| state.tasks.values().any(|task| matches!(task.goal, Goal::Pack(_)));
        let ticket = self.submit(goal, members.clone(), Patience::Nothing, Owner::Thread);
        match self.block(ticket, None) {
            Ok(()) => Ok(ticket),
            Err(Refusal::Blocked(
                Wait::Moving(_) | Wait::Room(Shortage { outlook: Outlook::InTransit, .. }),
            )) if is_packing(self) => {
                let mut pauses = 0..PAUSES_FOR_PACKING;
                while is_packing(self) && pauses.next().is_some() {
                    self.unlocked(|| thread::sleep(PAUSE));
                }
                self.block_to_acquire(goal, members, Timeout::Now)
            }
            Err(refusal) => Err(self.explain(refusal, false)),
        }
    }

    #[cold]
    fn pack(&mut self, mut due: Members, tier: TierId, may_block: bool) {
        due.sort_unstable();
        due.dedup();
        let owner = if may_block { Owner::Thread } else { Owner::Nobody };
        let ticket = self.submit(Goal::Pack(tier), due, Patience::Nothing, owner);
        if !may_block {
            self.drive(ticket);
        } else if self.block(ticket, None).is_ok() {
            self.end(ticket);
        }
    }
}
