//! Allocates in a tier and copies an object there. It decides nothing, and runs without the
//! manager's lock.

mod data;
mod staging;

use std::slice;
use std::sync::{Arc, LazyLock};

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::plumbing::{Access, Allocator, Pending, Resource, copy_in_parallel};
use custrata_driver::{Context, Error, ErrorKind, Result, Slice, SliceMut, Stream};
use custrata_pool::{DevicePool, HostPool, OutOfMemory};

pub(crate) use self::data::{Data, Origin, Value};
pub(crate) use self::staging::{PIECE, Staging};
use crate::Tier;
use crate::disk::{Folder, Meta, physical_memory};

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

/// The way to and from one device. The directions have a stream each, so that they overlap.
pub(crate) struct Link {
    up: Stream,
    down: Stream,
    pool: DevicePool,
    /// The device's memory.
    capacity: usize,
}

impl Link {
    pub(crate) fn new(pool: &DevicePool) -> Result<Self> {
        let (up, down) = (pool.context().new_stream()?, pool.context().new_stream()?);
        let up = up.with_allocator(pool.frugal_allocator(&up)?);
        let capacity = pool.context().memory_info()?.total_bytes;
        Ok(Self { up, down, pool: pool.without_leak_report(), capacity })
    }

    /// Arrays come from the driver, which gets the room of evicted buffers only by a trim.
    fn trimming_on_need(&self, restore: impl Fn() -> Result<Data>) -> Result<Data> {
        restore().or_else(|error| {
            let is_the_drivers =
                error.kind() == ErrorKind::OutOfMemory && error.detail::<OutOfMemory>().is_none();
            if is_the_drivers && self.pool.trim() > 0 { restore() } else { Err(error) }
        })
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        self.up.context()
    }
}

/// One object to copy. Nothing writes `source` while the job exists.
#[derive(Clone)]
pub(crate) struct Job {
    /// For errors.
    pub(crate) number: u64,
    pub(crate) bytes: usize,
    pub(crate) source: Data,
    /// If the source is on a device.
    pub(crate) link: Option<Arc<Link>>,
    pub(crate) origin: Origin,
}

#[derive(Clone)]
pub(crate) enum Target {
    Device(Arc<Link>),
    Pinned,
    Host,
    /// Under this key, or as a temporary file.
    Disk(Option<Arc<(String, Meta)>>),
}

impl Target {
    pub(crate) fn tier(&self) -> Tier {
        match self {
            Self::Device(_) => Tier::Device,
            Self::Pinned => Tier::Pinned,
            Self::Host => Tier::Host,
            Self::Disk(_) => Tier::Disk,
        }
    }

    /// What no budget or eviction could make it exceed.
    pub(crate) fn capacity(&self) -> usize {
        static HOST_MEMORY: LazyLock<usize> = LazyLock::new(physical_memory);
        match self {
            Self::Device(link) => link.capacity,
            Self::Pinned | Self::Host => *HOST_MEMORY,
            Self::Disk(_) => usize::MAX,
        }
    }
}

impl Job {
    fn stream<'a>(&'a self, target: &'a Target) -> Option<&'a Stream> {
        match target {
            Target::Device(link) => Some(&link.up),
            _ => self.link.as_ref().map(|link| &link.down),
        }
    }

    /// The stream and the source, if the job is one plain copy that the host need not wait for.
    fn as_plain_copy<'a>(&'a self, to: &'a Target) -> Option<(&'a Stream, &'a Arc<Resource>)> {
        match (&self.source, to, &self.origin) {
            (_, _, Origin::Value(_)) => None,
            (Data::Pinned(source), Target::Device(_), _)
            | (Data::Device(source), Target::Pinned, _) => Some((self.stream(to)?, source)),
            _ => None,
        }
    }

    fn read<'a>(&self, source: &'a Arc<Resource>) -> Slice<'a, u8> {
        // SAFETY: every copy holds the object's bytes, and nothing writes a job's source.
        unsafe { Slice::from_resource(source, 0, self.bytes) }
    }

    /// The `&mut` stands for a block that nothing else has seen yet.
    fn write<'a>(&self, fresh: &'a mut Arc<Resource>) -> SliceMut<'a, u8> {
        // SAFETY: the block was allocated for this job, which is its only user.
        unsafe { SliceMut::from_resource(fresh, 0, self.bytes) }
    }

    fn read_on_host(&self) -> Result<&[u8]> {
        self.source.wait(Access::Read)?;
        // SAFETY: the bytes are initialised, earlier writes are done, and none can start.
        Ok(unsafe { &*self.source.on_host(self.bytes) })
    }
}

/// An event recorded later would also cover later copies. Without one, only overlap is lost.
fn mark(stream: &Stream) {
    _ = stream.timeline().last_point().mark();
}

/// The tiers below the devices.
pub(crate) struct Transfers {
    pub(crate) pinned: Arc<dyn Allocator>,
    pub(crate) host: HostPool,
    pub(crate) folder: Option<Folder>,
    pub(crate) disk_budget: usize,
    pub(crate) staging: Staging,
    pub(crate) observer: Mutex<Option<Arc<Observer>>>,
}

impl Transfers {
    pub(crate) fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(|| {
            let message = "there is no disk tier; set a `cache_dir`";
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    /// Appends each job's copy to `made`, up to the first failure. The copies follow `after`.
    pub(crate) fn run(
        &self,
        jobs: &[Job],
        target: &Target,
        after: &Pending,
        made: &mut Vec<Data>,
    ) -> Result<()> {
        let stream_of = |job: &Job| {
            let batchable = job.as_plain_copy(target).filter(|(_, source)| !source.is_in_graph());
            batchable.map(|(stream, _)| stream.id())
        };
        let together = |a: &Job, b: &Job| stream_of(a).is_some() && stream_of(a) == stream_of(b);
        let observer = self.observer.lock().clone();
        jobs.chunk_by(together).try_for_each(|batch| {
            let _observed = observer.as_ref().map(|observer| {
                observer(&Move {
                    from: batch[0].source.tier(),
                    to: target.tier(),
                    objects: batch.len(),
                    bytes: batch.iter().map(|job| job.bytes).sum(),
                    stream: batch[0].stream(target),
                })
            });
            // A graph's object goes alone, and is copied as it is between two replays.
            let _steady = batch[0].source.resource().and_then(|source| source.hold_off_replays());
            self.run_batch(batch, target, after, made)
        })
    }

    fn run_batch(
        &self,
        batch: &[Job],
        target: &Target,
        after: &Pending,
        made: &mut Vec<Data>,
    ) -> Result<()> {
        let job = &batch[0];
        if let Some((stream, _)) = job.as_plain_copy(target) {
            return self.queue_plain_copies(stream, batch, target, after, made);
        }
        let copy = match target {
            Target::Device(link) => self.copy_to_device(job, link, after)?,
            Target::Pinned => self.copy_to_pinned(job, after)?,
            Target::Host => self.copy_to_host(job)?,
            Target::Disk(key) => self.copy_to_disk(job, key.as_deref())?,
        };
        match copy {
            Some(copy) => made.push(copy),
            // There is no direct way.
            None => {
                let mut through = Vec::new();
                self.run_batch(batch, &Target::Pinned, &Pending::new(), &mut through)?;
                let job = Job { source: through.swap_remove(0), link: None, ..job.clone() };
                self.run_batch(slice::from_ref(&job), target, after, made)?;
            }
        }
        Ok(())
    }

    fn queue_plain_copies(
        &self,
        stream: &Stream,
        batch: &[Job],
        target: &Target,
        after: &Pending,
        made: &mut Vec<Data>,
    ) -> Result<()> {
        let (allocator, data): (_, fn(_) -> _) = match target {
            Target::Device(link) => (link.up.allocator(), Data::Device),
            _ => (&self.pinned, Data::Pinned),
        };
        let mut blocks = Vec::with_capacity(batch.len());
        let allocated = batch
            .iter()
            .try_for_each(|job| allocate(allocator, job, after).map(|b| blocks.push(b)));
        if !blocks.is_empty() {
            stream.copy_batch(batch.iter().zip(&mut blocks).filter_map(|(job, block)| {
                Some((job.read(job.as_plain_copy(target)?.1), job.write(block)))
            }))?;
            mark(stream);
        }
        made.extend(blocks.into_iter().map(data));
        allocated
    }

    fn copy_to_device(&self, job: &Job, link: &Link, after: &Pending) -> Result<Option<Data>> {
        let stream = &link.up;
        let fresh = |fill: &dyn Fn(SliceMut<u8>) -> Result<()>| {
            let mut block = allocate(stream.allocator(), job, after)?;
            fill(job.write(&mut block)).map(|()| Data::Device(block))
        };
        let copy = match (&job.source, &job.origin) {
            (Data::Pinned(saved), Origin::Value(restore)) => {
                // A value allocates for itself, and may not reuse memory that is still pending.
                after.wait()?;
                link.trimming_on_need(|| restore(stream, job.read(saved)))
            }
            (_, Origin::Value(_)) | (Data::Nothing, Origin::Loader(_)) => return Ok(None),
            (Data::Nothing, _) => fresh(&|mut to| stream.fill(&mut to, 0)),
            (Data::Host(_), _) => {
                fresh(&|mut to| stream.copy_from_host(job.read_on_host()?, &mut to))
            }
            (Data::Disk(blob), _) => fresh(&|to| self.staging.upload(stream, blob, to)),
            _ => return Ok(None),
        };
        mark(stream);
        copy.map(Some)
    }

    fn copy_to_pinned(&self, job: &Job, after: &Pending) -> Result<Option<Data>> {
        let mut block = allocate(&self.pinned, job, after)?;
        if let (Data::Value(value), Some(link)) = (&job.source, &job.link) {
            // SAFETY: nothing has a job's source uniquely.
            unsafe { value.save(&link.down, job.write(&mut block)) }?;
            if block.is_in_graph() {
                // A replay would write them while the host reads them.
                let message = "`save` captured its bytes in a graph; write them on its stream";
                return Err(Error::new(ErrorKind::NotAllowed, message));
            }
            mark(&link.down);
            return Ok(Some(Data::Pinned(block)));
        }
        fill_on_host(job, Data::Pinned(block)).map(Some)
    }

    fn copy_to_host(&self, job: &Job) -> Result<Option<Data>> {
        match job.source {
            Data::Value(_) => Ok(None),
            _ => fill_on_host(job, self.host.alloc::<u8>(job.bytes)?.into()).map(Some),
        }
    }

    fn copy_to_disk(&self, job: &Job, key: Option<&(String, Meta)>) -> Result<Option<Data>> {
        if matches!(job.source, Data::Nothing | Data::Value(_) | Data::Disk(_)) {
            return Ok(None);
        }
        let writer = match key {
            Some((key, meta)) => self.folder()?.create_persistent(key, job.bytes, meta.clone())?,
            None => self.folder()?.create(&format!("object {}", job.number), job.bytes)?,
        };
        match (&job.source, &job.link) {
            (Data::Device(source), Some(link)) => {
                self.staging.download(&link.down, job.read(source), &writer)?;
            }
            _ => writer.write_at(0, job.read_on_host()?)?,
        }
        Ok(Some(Data::Disk(Arc::new(writer.finish()?))))
    }
}

fn allocate(allocator: &Arc<dyn Allocator>, job: &Job, after: &Pending) -> Result<Arc<Resource>> {
    let block = Resource::allocate(allocator, job.bytes)?;
    block.inherit(after.clone());
    Ok(block)
}

/// `fresh` is host memory that was allocated for the job.
fn fill_on_host(job: &Job, fresh: Data) -> Result<Data> {
    fresh.wait(Access::Write)?;
    // SAFETY: pools hand out initialised memory, its earlier uses are done, and it is not shared.
    let to = unsafe { &mut *fresh.on_host::<u8>(job.bytes) };
    match (&job.source, &job.link, &job.origin) {
        (Data::Nothing, _, Origin::Unfilled) => {}
        (Data::Nothing, _, Origin::Loader(load)) => load(to)?,
        (Data::Nothing, ..) => to.fill(0),
        (Data::Device(source), Some(link), _) => link.down.copy_to_host(&job.read(source), to)?,
        (Data::Disk(blob), ..) => blob.read_at(0, to)?,
        _ => copy_in_parallel(job.read_on_host()?, to)?,
    }
    Ok(fresh)
}
