//! The ways that bytes can travel, and how each is timed.

use std::iter::once;
use std::time::{Duration, Instant};

use custrata::info::Bandwidth;
use custrata::{
    Context, Device, Error, ErrorKind, Location, PeerAccess, PinnedFlags, Result, Stream, ViewMut,
    format_size,
};

/// Copies are timed in batches this long, so that the wait at the end counts for little.
const BATCH_TIME: Duration = Duration::from_millis(2);
/// The fastest of this many batches is reported.
const BATCHES: usize = 3;
/// A multiple of every system's page size.
const PAGE: usize = 64 << 10;

/// A kind of memory that a buffer can have.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Pinned,
    WriteCombined,
    Registered,
    /// Managed memory with its pages on the device.
    Managed,
    Device,
    Peer(usize),
}

#[derive(Clone, Copy)]
pub enum Route {
    FromPageable,
    ToPageable,
    Copy(Memory, Memory),
    /// Between pinned and device memory, up and down at once.
    BothWays,
    MigrateUp,
    MigrateDown,
}

pub fn all(device: &Device) -> Result<Vec<Route>> {
    let others = (0..Device::count(device.driver())?).filter(|&other| other != device.ordinal());
    let there_and_back = |far| [Route::Copy(far, Memory::Device), Route::Copy(Memory::Device, far)];
    let host = [Memory::Pinned, Memory::WriteCombined, Memory::Registered];
    let mut routes = vec![Route::FromPageable, Route::ToPageable];
    routes.extend(host.into_iter().flat_map(there_and_back));
    routes.extend([Route::BothWays, Route::MigrateUp, Route::MigrateDown]);
    routes.extend([Memory::Pinned, Memory::Device].map(|both| Route::Copy(both, both)));
    routes.extend(once(Memory::Managed).chain(others.map(Memory::Peer)).flat_map(there_and_back));
    Ok(routes)
}

type Bytes = Box<dyn ViewMut<Element = u8>>;

impl Memory {
    fn name(self) -> String {
        match self {
            Self::Pinned => "pinned".into(),
            Self::WriteCombined => "write_combined".into(),
            Self::Registered => "registered".into(),
            Self::Managed => "managed".into(),
            Self::Device => "device".into(),
            Self::Peer(ordinal) => format!("peer_{ordinal}"),
        }
    }

    /// A buffer of at least `bytes`, all of which have been written.
    fn allocate(self, stream: &Stream, bytes: usize) -> Result<Bytes> {
        let context = stream.context();
        Ok(match self {
            Self::Pinned => Box::new(context.alloc_pinned(bytes)?),
            Self::WriteCombined => {
                let flags = PinnedFlags::default() | PinnedFlags::WRITE_COMBINED;
                Box::new(context.alloc_pinned_with(bytes, flags)?)
            }
            Self::Registered => {
                let pages = WholePages(pageable(bytes.next_multiple_of(PAGE) + PAGE)?);
                Box::new(context.register_host(pages)?)
            }
            Self::Managed => {
                let mut buffer = context.alloc_managed(bytes)?;
                stream.fill(&mut buffer, 0)?;
                Box::new(buffer)
            }
            Self::Device => Box::new(stream.zeros(bytes)?),
            Self::Peer(ordinal) => {
                Box::new(Device::new(context.driver(), ordinal)?.new_stream()?.zeros(bytes)?)
            }
        })
    }
}

fn pageable(bytes: usize) -> Result<Vec<u8>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(bytes).map_err(|_| {
        let message =
            format!("the host has no room for {}; give smaller sizes", format_size(bytes));
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    // Fill with ones, since the system could serve zeros from one shared page.
    memory.resize(bytes, 1);
    Ok(memory)
}

/// A vector with one spare page, which gives a page-aligned slice of the rest.
struct WholePages(Vec<u8>);

impl AsMut<[u8]> for WholePages {
    fn as_mut(&mut self) -> &mut [u8] {
        let (address, len) = (self.0.as_ptr().addr(), self.0.len() - PAGE);
        &mut self.0[address.next_multiple_of(PAGE) - address..][..len]
    }
}

impl Route {
    /// The names of the source, the target and the method.
    pub fn labels(&self) -> (String, String, &'static str) {
        let (from, to, method) = match *self {
            Self::Copy(from, to) => return (from.name(), to.name(), "copy"),
            Self::FromPageable => ("pageable", "device", "copy"),
            Self::ToPageable => ("device", "pageable", "copy"),
            Self::BothWays => ("pinned", "device", "both_ways"),
            Self::MigrateUp => ("managed", "device", "migrate"),
            Self::MigrateDown => ("managed", "host", "migrate"),
        };
        (from.into(), to.into(), method)
    }

    /// Whether the device's memory is both read and written.
    pub fn is_within_device(&self) -> bool {
        let on_device = |memory| matches!(memory, Memory::Device | Memory::Managed);
        matches!(*self, Self::Copy(from, to) if on_device(from) && on_device(to))
    }

    /// The bandwidth at each of `sizes`.
    pub fn measure(&self, context: &Context, sizes: &[usize]) -> Result<Vec<Bandwidth>> {
        let counted_twice = self.is_within_device() || matches!(self, Self::BothWays);
        let rates = |time: &mut dyn FnMut(usize) -> Result<Duration>| {
            let rate = |&bytes: &usize| {
                let written = if counted_twice { bytes } else { 0 };
                Ok(Bandwidth::effective(bytes as u64, written as u64, time(bytes)?)?)
            };
            sizes.iter().map(rate).collect()
        };
        let largest = sizes.iter().copied().max().unwrap_or(0);
        let stream = context.new_stream()?;
        let allocate = |memory: Memory| memory.allocate(&stream, largest);
        match *self {
            Self::FromPageable | Self::ToPageable => {
                let (mut host, mut buffer) = (pageable(largest)?, stream.zeros(largest)?);
                rates(&mut |bytes| {
                    let (host, mut buffer) = (&mut host[..bytes], buffer.slice_mut(..bytes)?);
                    time_each(&[&stream], || match self {
                        Self::FromPageable => stream.copy_from_host(host, &mut buffer),
                        _ => stream.copy_to_host(&buffer, host),
                    })
                })
            }
            Self::Copy(from, to) => {
                let (source, mut target) = (allocate(from)?, allocate(to)?);
                let _access = [peer_access(context, from)?, peer_access(context, to)?];
                rates(&mut |bytes| {
                    time_each(&[&stream], || copy(&stream, &source, &mut target, bytes))
                })
            }
            Self::BothWays => {
                let second = context.new_stream()?;
                let mut up = (allocate(Memory::Pinned)?, allocate(Memory::Device)?);
                let mut down = (allocate(Memory::Device)?, allocate(Memory::Pinned)?);
                rates(&mut |bytes| {
                    time_each(&[&stream, &second], || {
                        copy(&stream, &up.0, &mut up.1, bytes)?;
                        copy(&second, &down.0, &mut down.1, bytes)
                    })
                })
            }
            Self::MigrateUp | Self::MigrateDown => {
                let mut ends = [Location::Host, Location::Device(context.device())];
                if matches!(self, Self::MigrateDown) {
                    ends.reverse();
                }
                let buffer = allocate(Memory::Managed)?;
                rates(&mut |bytes| {
                    let pages = buffer.as_slice().slice(..bytes)?;
                    let migrate = |to| timed(&[&stream], || stream.prefetch_managed(&pages, to));
                    // Pages move only once, so each run first takes them back.
                    fastest(|| migrate(ends[0]).and_then(|_| migrate(ends[1])))
                })
            }
        }
    }
}

/// Without access, a copy to or from a peer goes through the host.
fn peer_access(context: &Context, memory: Memory) -> Result<Option<PeerAccess>> {
    let Memory::Peer(ordinal) = memory else { return Ok(None) };
    let peer = Device::new(context.driver(), ordinal)?;
    let can = context.device().can_access(&peer)?;
    can.then(|| context.enable_peer_access(&peer.primary_context()?)).transpose()
}

fn copy(stream: &Stream, from: &Bytes, to: &mut Bytes, bytes: usize) -> Result<()> {
    stream.copy_peer(&from.as_slice().slice(..bytes)?, &mut to.as_slice_mut().into_slice(..bytes)?)
}

/// The host's time from the first submission until the streams are idle.
fn timed(streams: &[&Stream], submit: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    submit()?;
    streams.iter().try_for_each(|stream| stream.synchronize())?;
    Ok(start.elapsed())
}

fn fastest(mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..BATCHES).try_fold(Duration::MAX, |best, _| Ok(best.min(run()?)))
}

/// The time that each of many submissions in a row takes.
fn time_each(streams: &[&Stream], mut submit: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut batch = |count| timed(streams, || (0..count).try_for_each(|_| submit()));
    // The first run pays for setting up.
    batch(1)?;
    let mut count = 1;
    while batch(count)? < BATCH_TIME {
        count *= 2;
    }
    fastest(|| Ok(batch(count)? / count))
}
