//! The compression kernels of one device.

use std::time::Duration;

use custrata_codec::Coder;
use custrata_driver::plumbing::Pending;
use custrata_driver::plumbing::sync::{Mutex, thread};
use custrata_driver::{Context, Error, ErrorKind, Result, Stream, StreamFlags};

/// A wait for the device polls this often without a pause, and then this often with one. Polls are
/// counted and not timed, so that slow and fast machines decide alike.
const QUICK_POLLS: u32 = 2000;
pub(super) const SLOW_POLLS: u32 = 2000;
pub(super) const PAUSE: Duration = Duration::from_micros(100);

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

    /// Waits a fraction of a second for `work`, which may follow a user's work that only the
    /// calling thread will release. After one failure, waits fail at once until that work has
    /// ended.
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
