//! One recording of an event, which futures go on waiting for after the event is recorded again.

use std::sync::Arc;

use super::Event;
use crate::base::handle::fresh_id;
use crate::base::sync::Mutex;
use crate::core::cleanup::Fence;
use crate::{Checkpoint, Result};

/// Shared by all who await the same record.
#[derive(Debug)]
pub(crate) struct EventRecord {
    id: u64,
    /// Held during a query, so that no answer is about a later record.
    source: Mutex<RecordSource>,
}

#[derive(Debug)]
enum RecordSource {
    Event(Event),
    /// A checkpoint on a stream that waited for the event before it was recorded again.
    Relay(Checkpoint),
}

impl Fence for Arc<EventRecord> {
    fn position(&self) -> (u64, u64) {
        (self.id, 0)
    }

    fn is_reached(&self) -> Result<bool> {
        match &*self.source.lock() {
            RecordSource::Event(event) => event.is_done(),
            RecordSource::Relay(checkpoint) => checkpoint.is_done(),
        }
    }
}

impl Event {
    pub(crate) fn latest_record(&self) -> Result<Arc<EventRecord>> {
        let mut awaited = self.0.awaited.require()?.lock();
        let record = awaited.upgrade().unwrap_or_else(|| {
            let source = Mutex::new(RecordSource::Event(Self(self.0.clone())));
            Arc::new(EventRecord { id: fresh_id(), source })
        });
        *awaited = Arc::downgrade(&record);
        Ok(record)
    }

    /// Frees the event for a new record. If a future awaits the latest record, a new stream waits
    /// for the event, and the future waits for that stream instead.
    pub(super) fn hand_over_record(&self) -> Result<()> {
        let mut awaited = self.0.awaited.require()?.lock();
        if let Some(record) = awaited.upgrade() {
            let relay = self.context().new_stream()?;
            relay.wait_for_event(self)?;
            let checkpoint = relay.checkpoint()?;
            *record.source.lock() = RecordSource::Relay(checkpoint);
            *awaited = Default::default();
        }
        Ok(())
    }
}
