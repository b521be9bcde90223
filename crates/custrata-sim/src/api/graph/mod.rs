//! Capture and graphs.

use custrata_sys::CUevent;

use crate::api::stream::Stream;
use crate::state::{Call, Status};

#[derive(Default)]
pub(crate) struct Graphs {}

impl crate::state::Subsystem for Graphs {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        Vec::new()
    }

    fn destroy_context(&mut self, _context: u64) {}
}

impl Call<'_> {
    /// Sees every record first, and says whether a capture took it.
    pub(crate) fn capture_record(&mut self, _event: CUevent, _stream: Stream) -> Status<bool> {
        Ok(false)
    }

    /// Sees every wait first, and says whether a capture took it.
    pub(crate) fn capture_wait(&mut self, _stream: Stream, _event: CUevent) -> Status<bool> {
        Ok(false)
    }

    /// Fails for an event that was last recorded in a capture.
    pub(crate) fn refuse_captured(&mut self, _event: CUevent) -> Status {
        Ok(())
    }

    /// Hears of a destroyed event, whose handle will be recycled.
    pub(crate) fn forget_captured(&mut self, _event: CUevent) {}
}
