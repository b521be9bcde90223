//! Timing work by events.

use std::time::Duration;

use super::Instance;
use crate::{Event, EventFlags, Result, Stream};

/// The GPU time of some work, which may still be running.
#[derive(Debug)]
#[must_use = "call `elapsed` for the time"]
pub struct Timing {
    start: Event,
    end: Event,
}

impl Timing {
    /// Queues `work` between two events on any stream, and does not wait for it.
    ///
    /// The time includes the stream's waits in between: for other streams, and for the host to
    /// queue the work if the stream was idle.
    pub fn of(stream: &Stream, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Self> {
        let event = || stream.context().new_event(EventFlags::empty());
        let (start, end) = (event()?, event()?);
        stream.record(&start)?;
        work(stream)?;
        stream.record(&end)?;
        Ok(Self { start, end })
    }

    /// Whether the work is done, so that [`elapsed`](Self::elapsed) will not block.
    pub fn is_done(&self) -> Result<bool> {
        self.end.is_done()
    }

    /// Blocks until the work is done, and gives its time.
    pub fn elapsed(&self) -> Result<Duration> {
        self.end.elapsed_since(&self.start)
    }
}

impl Instance {
    /// [`Timing::of`] on the instance's stream.
    pub fn time(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Timing> {
        Timing::of(self.stream(), work)
    }
}
