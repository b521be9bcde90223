//! Timing work by events.

use std::time::Duration;

use crate::{Event, EventFlags, Result, Stream};

/// The GPU time of some work, which may still be running.
#[derive(Debug)]
#[must_use = "call `elapsed` for the time"]
pub struct Timing {
    start: Event,
    end: Event,
}

impl Stream {
    /// Queues `work` between two events, and does not wait for it.
    ///
    /// The time includes the stream's waits in between: for other streams, and for the host to
    /// queue the work if the stream was idle.
    pub fn time(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Timing> {
        let event = || self.context().new_event(EventFlags::empty());
        let (start, end) = (event()?, event()?);
        self.record(&start)?;
        work(self)?;
        self.record(&end)?;
        Ok(Timing { start, end })
    }
}

impl Timing {
    /// Whether the work is done, so that [`elapsed`](Self::elapsed) will not block.
    pub fn is_done(&self) -> Result<bool> {
        self.end.is_done()
    }

    /// Blocks until the work is done, and gives its time.
    pub fn elapsed(&self) -> Result<Duration> {
        self.end.elapsed_since(&self.start)
    }
}
