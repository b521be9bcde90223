//! PyTorch's memory history: the events of each device, and where each live block came from.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use custrata::plumbing::sync::{AtomicBool, Mutex, Ordering};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::device::DeviceAllocator;
use super::graphs::PoolId;
use super::snapshot::{BlockInfo, difference};
use crate::gil::{Object, with_gil};

thread_local! {
    /// What `_set_memory_metadata` has set for this thread's events.
    pub(super) static METADATA: RefCell<String> = const { RefCell::new(String::new()) };
}

/// A stack, as PyTorch gathered it.
type Stack = Option<Arc<Object>>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(super) struct HistorySettings {
    /// Returns the calling thread's stack. It runs no Python code, which could take a signal.
    #[pyo3(from_py_with = optional_object)]
    gather: Option<Object>,
    /// The actions whose events have a stack. A live block has one whenever there is `gather`.
    with_stacks: Vec<String>,
    skipped: Vec<String>,
    most_events: usize,
}

fn optional_object(object: &Bound<'_, PyAny>) -> PyResult<Option<Object>> {
    Ok((!object.is_none()).then(|| Object::new(object.clone().unbind())))
}

/// The history's lock is taken before any other of the allocator, and never held while taking the
/// GIL.
#[derive(Default)]
pub(super) struct History {
    is_on: AtomicBool,
    state: Mutex<HistoryState>,
}

#[derive(Default)]
struct HistoryState {
    settings: Option<Arc<HistorySettings>>,
    devices: FxHashMap<usize, DeviceHistory>,
}

#[derive(Default)]
struct DeviceHistory {
    events: VecDeque<HistoryEvent>,
    stacks: FxHashMap<u64, Stack>,
    /// The segments as the events so far leave them. The viewer needs one around every block.
    segments: Option<Vec<Range<u64>>>,
    reserved_bytes: usize,
}

#[derive(Clone)]
struct HistoryEvent {
    action: &'static str,
    /// For "oom", the device's free memory.
    address: u64,
    bytes: usize,
    stream: usize,
    micros: u64,
    metadata: String,
    stack: Stack,
}

/// Plain data for `custrata.torch._history`, which gives it PyTorch's form.
#[derive(IntoPyObject)]
pub(super) struct Snapshot {
    segments: Vec<(u64, u64)>,
    private_segments: Vec<(u64, u64, (u64, u64))>,
    /// Address, size, requested size and stack.
    blocks: Vec<(u64, usize, usize, Option<Py<PyAny>>)>,
    #[expect(clippy::type_complexity, reason = "the fields of an event, in order")]
    events: Vec<(&'static str, u64, usize, usize, u64, String, Option<Py<PyAny>>)>,
}

impl HistoryEvent {
    fn new(action: &'static str, address: u64, bytes: usize, stream: usize, stack: Stack) -> Self {
        let since = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
        let micros = since.map_or(0, |since| since.as_micros() as u64);
        let metadata = METADATA.try_with(|text| text.borrow().clone()).unwrap_or_default();
        Self { action, address, bytes, stream, micros, metadata, stack }
    }
}

impl HistorySettings {
    fn has_stack(&self, action: &str) -> bool {
        self.with_stacks.iter().any(|name| name == action)
    }

    fn stack(&self) -> Stack {
        let gather = self.gather.as_ref()?;
        let stack = with_gil(|py| {
            // A tensor can be freed while an exception is on its way up.
            let raised = PyErr::take(py);
            let stack = gather.get(py).call0(py).ok().map(Object::new);
            raised.into_iter().for_each(|error| error.restore(py));
            stack
        });
        stack.flatten().map(Arc::new)
    }
}

impl DeviceHistory {
    fn push(&mut self, settings: &HistorySettings, mut event: HistoryEvent) {
        if !settings.skipped.iter().any(|name| name == event.action) {
            event.stack = event.stack.filter(|_| settings.has_stack(event.action));
            self.events.push_back(event);
            self.events.drain(..self.events.len().saturating_sub(settings.most_events));
        }
    }

    fn covers(&self, block: &BlockInfo) -> bool {
        let segments = self.segments.as_deref().unwrap_or_default();
        let next = segments.partition_point(|segment| segment.end <= block.address);
        segments.get(next).is_some_and(|segment| {
            segment.start <= block.address && block.address + block.bytes as u64 <= segment.end
        })
    }

    /// Adds the events that lead from the known segments to the present segments.
    fn catch_up(
        &mut self,
        settings: &HistorySettings,
        device: &DeviceAllocator,
        now: Vec<Range<u64>>,
    ) {
        let before = self.segments.take().unwrap_or_default();
        for (action, from, less) in
            [("segment_unmap", &before, &now), ("segment_map", &now, &before)]
        {
            for range in difference(from, less) {
                let bytes = (range.end - range.start) as usize;
                self.push(settings, HistoryEvent::new(action, range.start, bytes, 0, None));
            }
        }
        (self.segments, self.reserved_bytes) = (Some(now), device.pool().reserved_bytes());
    }
}

impl History {
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Starts, changes or stops the recording. Stopping forgets everything.
    pub(super) fn configure<'a>(
        &self,
        settings: Option<HistorySettings>,
        clear: bool,
        devices: impl Iterator<Item = &'a DeviceAllocator>,
    ) {
        let mut state = self.state.lock();
        self.is_on.store(settings.is_some(), Ordering::Relaxed);
        state.settings = settings.map(Arc::new);
        if state.settings.is_none() {
            return state.devices.clear();
        }
        for device in devices {
            let trace = state.devices.entry(device.ordinal()).or_default();
            trace.segments.get_or_insert_with(|| device.layout().segments);
            if clear {
                trace.events.clear();
            }
        }
    }

    /// Gathers a stack if `wants_stack` says so, and then runs `record` under the lock.
    fn record(
        &self,
        device: &DeviceAllocator,
        wants_stack: impl FnOnce(&HistorySettings) -> bool,
        record: impl FnOnce(&mut DeviceHistory, &HistorySettings, Stack),
    ) {
        let Some(settings) = self.is_on().then(|| self.state.lock().settings.clone()).flatten()
        else {
            return;
        };
        let stack = wants_stack(&settings).then(|| settings.stack()).flatten();
        let mut state = self.state.lock();
        if state.settings.is_some() {
            record(state.devices.entry(device.ordinal()).or_default(), &settings, stack);
        }
    }

    pub(super) fn allocated(&self, device: &DeviceAllocator, block: &BlockInfo) {
        let record = |trace: &mut DeviceHistory, settings: &HistorySettings, stack: Stack| {
            if trace.reserved_bytes != device.pool().reserved_bytes() || !trace.covers(block) {
                trace.catch_up(settings, device, device.layout().segments);
            }
            trace.stacks.insert(block.address, stack.clone());
            let BlockInfo { address, asked_bytes, stream, .. } = *block;
            trace.push(settings, HistoryEvent::new("alloc", address, asked_bytes, stream, stack));
        };
        self.record(device, |_| true, record);
    }

    /// Call before the block is freed, as another thread may then be given its address.
    pub(super) fn freeing(&self, device: &DeviceAllocator, block: &BlockInfo) {
        let record = |trace: &mut DeviceHistory, settings: &HistorySettings, stack: Stack| {
            let stack = stack.or(trace.stacks.remove(&block.address).flatten());
            let BlockInfo { address, asked_bytes, stream, .. } = *block;
            for action in ["free_requested", "free_completed"] {
                let event = HistoryEvent::new(action, address, asked_bytes, stream, stack.clone());
                trace.push(settings, event);
            }
        };
        self.record(device, |settings| settings.has_stack("free_requested"), record);
    }

    pub(super) fn refused(
        &self,
        device: &DeviceAllocator,
        bytes: usize,
        stream: usize,
        free: usize,
    ) {
        let record = |trace: &mut DeviceHistory, settings: &HistorySettings, stack| {
            trace.push(settings, HistoryEvent::new("oom", free as u64, bytes, stream, stack));
        };
        self.record(device, |settings| settings.has_stack("oom"), record);
    }

    pub(super) fn trimmed(&self, device: &DeviceAllocator) {
        let record = |trace: &mut DeviceHistory, settings: &HistorySettings, _| {
            trace.catch_up(settings, device, device.layout().segments);
        };
        self.record(device, |_| false, record);
    }

    pub(super) fn snapshot(
        &self,
        py: Python<'_>,
        device: &DeviceAllocator,
        events: bool,
    ) -> Snapshot {
        let (layout, stacks, events) = py.detach(|| {
            let state = &mut *self.state.lock();
            let layout = device.layout();
            let Some(settings) = &state.settings else {
                return (layout, FxHashMap::default(), VecDeque::new());
            };
            let trace = state.devices.entry(device.ordinal()).or_default();
            trace.catch_up(settings, device, layout.segments.clone());
            (layout, trace.stacks.clone(), if events { trace.events.clone() } else { [].into() })
        });
        let object = |stack: &Stack| stack.as_ref().map(|stack| stack.get(py));
        let block = |b: BlockInfo| {
            (b.address, b.bytes, b.asked_bytes, stacks.get(&b.address).and_then(object))
        };
        let event = |e: HistoryEvent| {
            (e.action, e.address, e.bytes, e.stream, e.micros, e.metadata, object(&e.stack))
        };
        let private = |(range, PoolId(a, b)): (Range<u64>, _)| (range.start, range.end, (a, b));
        Snapshot {
            segments: layout.segments.iter().map(|range| (range.start, range.end)).collect(),
            private_segments: layout.private_segments.into_iter().map(private).collect(),
            blocks: layout.blocks.into_iter().map(block).collect(),
            events: events.into_iter().map(event).collect(),
        }
    }
}
