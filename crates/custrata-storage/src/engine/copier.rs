//! Runs copies that are not batched on a stream, between any two tiers.

use std::sync::Arc;

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::plumbing::{
    Access, Allocator, Resource, copy_in_parallel, find_use_of_graph_resource,
};
use custrata_driver::{Error, ErrorKind, Result, Slice, Stream};
use custrata_pool::{HostPool, PinnedPool};

use super::copy::{Copied, CopyTask};
use super::data::Data;
use super::files::FileReader;
use super::link::{Link, record_event};
use super::refusal::failure_of;
use super::staging::Staging;
use crate::Tier;
use crate::codec::Decoded;
use crate::core::{Failure, Purpose, TierId, Transfer};
use crate::disk::Folder;
use crate::error::contain_panic;

/// A copy between tiers, as an [`Observer`] sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Move<'a> {
    /// `None` for an object that is cleared or rebuilt.
    pub from: Option<Tier>,
    /// Where the copy is made.
    pub to: Tier,
    /// The objects in the batch.
    pub objects: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The stream that carries it, if a device takes part.
    pub stream: Option<&'a Stream>,
}

/// Called before each move, on the thread that makes it. What it returns is dropped once the move
/// is done, or queued on its stream.
pub type Observer = dyn for<'a> Fn(&Move<'a>) -> Box<dyn Send> + Send + Sync;

/// Runs copies. It owns the memory and the files of the tiers below the devices.
pub(crate) struct Copier {
    pub(crate) pinned: Arc<dyn Allocator>,
    pub(crate) pinned_pool: PinnedPool,
    pub(crate) host: HostPool,
    pub(crate) folder: Option<Folder>,
    pub(crate) disk_budget: usize,
    pub(crate) staging: Staging,
    /// Separate, so that no batch from memory waits for the disk.
    pub(crate) pageable_staging: Staging,
    pub(crate) files: FileReader,
    pub(crate) observer: Mutex<Option<Arc<Observer>>>,
}

impl Copier {
    pub(crate) fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(|| {
            let message = "there is no disk tier; set a `cache_dir`";
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    /// Makes each copy's replica, in order.
    pub(super) fn run(&self, copies: &[CopyTask]) -> Vec<Copied> {
        let observer = self.observer.lock().clone();
        let mut made = Vec::with_capacity(copies.len());
        for batch in copies.chunk_by(CopyTask::joins) {
            let (first, end) = (&batch[0], made.len() + batch.len());
            let outcome = contain_panic(|| {
                let _observed = observer.as_ref().map(|observer| {
                    observer(&Move {
                        from: first.source.tier(),
                        to: first.transfer.to.kind(),
                        objects: batch.len(),
                        bytes: batch.iter().map(|copy| copy.bytes).sum(),
                        stream: first.stream(),
                    })
                });
                // A graph's object is copied as it is between two replays.
                let _steady =
                    first.source.resource().and_then(|source| source.block_writing_replays());
                // On the disk, even a single small object goes into a shared segment.
                let shares =
                    batch.len() > 1 || first.is_small() && first.transfer.to == TierId::DISK;
                if first.reads_file() {
                    self.files
                        .read_files(batch, &mut made, |copy, to| self.allocate_on_host(copy, to))
                } else if shares {
                    self.copy_small(batch, &mut made)
                } else {
                    self.follow_route(first).map(|data| made.push(Ok(data)))
                }
            });
            if let Err(failure) = outcome.unwrap_or_else(|panic| Err(panic.into())) {
                made.resize(end, Err(failure));
            }
        }
        made
    }

    fn follow_route(&self, copy: &CopyTask) -> Copied {
        let Transfer { to, route, recode, purpose, .. } = copy.transfer;
        let first = route.through.unwrap_or(to);
        let made = match recode {
            Some(_) => {
                let fresh = self.allocate_on_host(copy, first).or_else(|failure| {
                    // Raw bytes would have needed no buffer, so no pool's limit may refuse one.
                    let buffer = route.through.and_then(|_| HostPool::new().alloc(copy.bytes).ok());
                    buffer.map(Data::from).ok_or(failure)
                })?;
                // SAFETY: pools hand out initialised memory, and nothing else uses this.
                copy.unpack(unsafe { &mut *fresh.on_host(copy.bytes) })?;
                fresh
            }
            None => self.hop(copy, &copy.source, first)?,
        };
        // Wait for the packed copy to arrive. A fault could spoil it, so the raw copy must stay
        // until then.
        if purpose == Purpose::Repack
            && let Some(link) = &copy.down
        {
            link.packer()?.wait_briefly(made.conflicts(Access::Read))?;
        }
        if route.through.is_some() { self.hop(copy, &made, to) } else { Ok(made) }
    }

    pub(super) fn hop(&self, copy: &CopyTask, source: &Data, to: TierId) -> Copied {
        match (to, &copy.up) {
            (TierId::PINNED, _) => self.copy_to_pinned(copy, source),
            (TierId::HOST, _) => fill_on_host(copy, source, self.allocate_on_host(copy, to)?),
            (_, Some(link)) => self.copy_to_device(copy, source, link),
            (_, None) => self.copy_to_disk(copy, source),
        }
    }

    fn copy_to_device(&self, copy: &CopyTask, source: &Data, link: &Link) -> Copied {
        let (stream, tier) = (&link.up, copy.transfer.to);
        let made = if let (Data::Pinned(saved), Some(codec)) = (source, &copy.codec) {
            // A codec allocates for itself, and may not reuse memory that is still pending.
            copy.after.wait()?;
            let decoded = link.retry_after_trim(|| codec.decode(stream, copy.read(saved)));
            decoded.map(Data::Decoded).map_err(|error| match failure_of(tier)(error) {
                Failure::Unusable(_, error) => Failure::Object(error),
                shortage => shortage,
            })
        } else {
            let mut block = copy.allocate(stream.allocator(), tier)?;
            let mut to = copy.write(&mut block);
            let filled = match source {
                Data::Nothing => stream.fill(&mut to, 0),
                Data::Pinned(source) => stream.copy(&copy.read(source), &mut to),
                Data::Disk(blob) => self.staging.upload(stream, blob, to),
                _ => stream.copy_from_host(copy.read_on_host(source)?, &mut to),
            };
            filled.map(|()| Data::Device(block)).map_err(Failure::Object)
        };
        record_event(stream);
        made
    }

    /// Pinned or pageable memory that the GPU has finished with.
    pub(super) fn allocate_on_host(&self, copy: &CopyTask, tier: TierId) -> Copied {
        if tier == TierId::HOST {
            return Ok(self.host.alloc::<u8>(copy.bytes).map_err(failure_of(tier))?.into());
        }
        let fresh = Data::Pinned(copy.allocate(&self.pinned, tier)?);
        fresh.wait(Access::Write).map_err(failure_of(tier))?;
        Ok(fresh)
    }

    fn copy_to_pinned(&self, copy: &CopyTask, source: &Data) -> Copied {
        let Some(link) = copy.down.as_ref().filter(|_| source.tier() == Some(Tier::Device)) else {
            return fill_on_host(copy, source, self.allocate_on_host(copy, TierId::PINNED)?);
        };
        let mut block = copy.allocate(&self.pinned, TierId::PINNED)?;
        match source {
            Data::Decoded(decoded) => encode(copy, &**decoded, &link.down, &mut block)?,
            Data::Device(source) => {
                link.down.copy(&copy.read(source), &mut copy.write(&mut block))?
            }
            _ => {}
        }
        record_event(&link.down);
        Ok(Data::Pinned(block))
    }

    fn copy_to_disk(&self, copy: &CopyTask, source: &Data) -> Copied {
        let (folder, on_disk) = (self.folder()?, failure_of(TierId::DISK));
        let writer = match copy.key.as_deref() {
            Some((key, meta)) => folder.create_persistent(key, copy.bytes, meta.clone()),
            None => folder.create(&format!("object {}", copy.number), copy.bytes),
        };
        let writer = writer.map_err(&on_disk)?;
        match (source, &copy.down) {
            (Data::Device(source), Some(link)) => {
                self.staging.download(&link.down, copy.read(source), &writer)?;
            }
            _ => writer.write_at(0, copy.read_on_host(source)?).map_err(&on_disk)?,
        }
        Ok(Data::Disk(Arc::new(writer.finish().map_err(on_disk)?)))
    }
}

fn encode(
    copy: &CopyTask,
    decoded: &dyn Decoded,
    stream: &Stream,
    block: &mut Arc<Resource>,
) -> Result<(), Failure> {
    // SAFETY: nothing has a copy's source uniquely.
    let (encoded, captured) =
        find_use_of_graph_resource(|| unsafe { decoded.encode(stream, copy.write(block)) });
    encoded?;
    if block.is_in_graph() {
        // A replay would write them while the host reads them.
        let message = "`save` captured its bytes in a graph; write them on its stream";
        return Err(Error::new(ErrorKind::NotAllowed, message).into());
    }
    // Only what a value's `save` reads shows what it owns. A replay could change that at any time.
    match captured.filter(|_| decoded.resource().is_none() && !copy.is_immutable) {
        Some(part) => {
            decoded.set_captured(&part);
            let message = format!("object {} is held by a graph; drop that first", copy.number);
            Err(Failure::InGraph(Error::new(ErrorKind::Busy, message)))
        }
        None => Ok(()),
    }
}

/// `fresh` is host memory that was allocated for the copy, and that the GPU has finished with.
fn fill_on_host(copy: &CopyTask, source: &Data, fresh: Data) -> Copied {
    // SAFETY: pools hand out initialised memory, its earlier uses are done, and it is not shared.
    let to = unsafe { &mut *fresh.on_host::<u8>(copy.bytes) };
    match (source, &copy.down) {
        (Data::Nothing, _) => copy.backing.read(to)?,
        (Data::Device(source), Some(link)) => link.down.copy_to_host(&copy.read(source), to)?,
        (Data::Disk(blob), _) => blob.read_at(0, to)?,
        _ => copy_in_parallel(copy.read_on_host(source)?, to)?,
    }
    Ok(fresh)
}

impl CopyTask {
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
