//! Streams with a priority, and the default stream with those that wait for it.

use std::ops::RangeInclusive;
use std::ptr;
use std::sync::{Arc, Weak};

use custrata_sys::CUstream;

use crate::base::sync::Mutex;
use crate::core::context::NON_BLOCKING;
use crate::core::extensions::Extension;
use crate::core::tracking::Timeline;
use crate::{Context, Result, Stream};

/// The legacy default stream. Unlike null, this handle means the same to code that was built for
/// per-thread default streams.
pub(crate) const LEGACY_STREAM: CUstream = ptr::without_provenance_mut(1);

/// A context's default stream, while anything uses it.
#[derive(Default)]
struct DefaultStream(Mutex<Weak<Timeline>>);

impl Extension for DefaultStream {}

bitflags::bitflags! {
    /// How a [`Stream`] behaves. With none, it is independent of the default stream.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct StreamFlags: u32 {
        /// The stream and the default stream wait for each other.
        const BLOCKING = 1;
    }
}

impl Context {
    /// The priorities that streams can have, from the most urgent, which is the lowest, to 0.
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let (mut least, mut most) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call(|d| unsafe { d.cuCtxGetStreamPriorityRange(&raw mut least, &raw mut most) })?;
        Ok(most..=least)
    }

    /// Creates a stream. The priority is a hint for kernels, and is clamped to
    /// [`Context::stream_priorities`].
    pub fn new_stream_with(&self, flags: StreamFlags, priority: i32) -> Result<Stream> {
        let flags = if flags.contains(StreamFlags::BLOCKING) { 0 } else { NON_BLOCKING };
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        self.call(|d| unsafe { d.cuStreamCreateWithPriority(&raw mut raw, flags, priority) })?;
        // SAFETY: the stream was just made in this context, and is ours.
        Ok(Stream::on(unsafe { Timeline::new(&self.on_all_sms(), raw, true) }))
    }

    /// The legacy default stream, which other libraries use unless they are told otherwise. As on
    /// any shared stream, each submission also records an event.
    pub fn default_stream(&self) -> Stream {
        let mut known = self.extension::<DefaultStream>().0.lock();
        let timeline = known.upgrade().unwrap_or_else(|| {
            // SAFETY: with the context current, the handle names its stream for as long as it
            // lives.
            unsafe { Timeline::new(&self.on_all_sms(), LEGACY_STREAM, false) }
        });
        *known = Arc::downgrade(&timeline);
        Stream::on(timeline)
    }
}

impl Stream {
    /// Whether this is its context's default stream.
    pub fn is_default(&self) -> bool {
        self.timeline().raw() == LEGACY_STREAM
    }

    /// The stream's priority; lower is more urgent.
    pub fn priority(&self) -> Result<i32> {
        let (raw, mut priority) = (self.timeline().raw(), 0);
        // SAFETY: the stream is alive, and the pointer is to a live local.
        self.context().call(|d| unsafe { d.cuStreamGetPriority(raw, &raw mut priority) })?;
        Ok(priority)
    }

    /// The stream's flags.
    pub fn flags(&self) -> Result<StreamFlags> {
        let (raw, mut flags) = (self.timeline().raw(), 0);
        // SAFETY: the stream is alive, and the pointer is to a live local.
        self.context().call(|driver| unsafe { driver.cuStreamGetFlags(raw, &raw mut flags) })?;
        Ok(if flags & NON_BLOCKING == 0 { StreamFlags::BLOCKING } else { StreamFlags::empty() })
    }
}
