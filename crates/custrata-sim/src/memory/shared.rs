//! What two simulated processes share: a file in memory, with counters and then bytes.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{process, ptr, slice};

use custrata_sys::CUresult;

use super::Physical;
use crate::os::{FileName, LARGEST_PAGE, Pages, SharedFile};
use crate::state::{State, Status};

/// The counters come first in the file.
const HEADER: usize = LARGEST_PAGE;
/// For memory, the counters are its device and the number of processes that have it open.
const DEVICE: usize = 0;
const IMPORTERS: usize = 1;

/// The contents of both kinds of legacy handle.
pub(crate) type IpcHandle = [c_char; 64];

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) file: SharedFile,
    header: Pages,
}

impl Segment {
    /// With `len` bytes after the counters.
    pub(crate) fn create(len: usize) -> Status<Self> {
        let file = SharedFile::create(HEADER + len);
        file.and_then(Self::on).ok_or(CUresult::CUDA_ERROR_OPERATING_SYSTEM)
    }

    pub(crate) fn on(file: SharedFile) -> Option<Self> {
        let header = Pages::map(HEADER)?;
        header.replace_with(&file, 0)?;
        Some(Self { file, header })
    }

    pub(crate) fn handle(&self) -> Status<IpcHandle> {
        let name = self.file.name().ok_or(CUresult::CUDA_ERROR_OPERATING_SYSTEM)?;
        Ok(bytemuck::cast([name; 4]))
    }

    /// A process cannot open its own handles.
    pub(crate) fn open(handle: IpcHandle) -> Status<Self> {
        let [name, ..]: [FileName; 4] = bytemuck::cast(handle);
        if name.process == process::id() {
            return Err(CUresult::CUDA_ERROR_INVALID_CONTEXT);
        }
        SharedFile::open(name).and_then(Self::on).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)
    }

    pub(crate) fn counters(&self) -> &[AtomicU64] {
        let start = ptr::with_exposed_provenance(self.header.address);
        // SAFETY: the header is mapped while `self` lives, and every process uses it as atomics.
        unsafe { slice::from_raw_parts(start, HEADER / size_of::<AtomicU64>()) }
    }

    /// The number of bytes after the counters.
    pub(crate) fn len(&self) -> usize {
        self.file.len().map_or(0, |len| len.saturating_sub(HEADER))
    }

    pub(crate) fn importers(&self) -> &AtomicU64 {
        &self.counters()[IMPORTERS]
    }
}

impl Physical {
    /// Moves device memory into a segment, if it is not in one yet.
    pub(crate) fn share(&self) -> Status<&Segment> {
        if let Some(segment) = self.segment.get() {
            return Ok(segment);
        }
        let segment = Segment::create(self.len)?;
        segment.counters()[DEVICE].store(self.device.unwrap_or(0) as u64, Ordering::SeqCst);
        // SAFETY: the pages are ours, and device memory changes only under the simulator's lock.
        let bytes = unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(self.host_address), self.len)
        };
        // Only written bytes are kept, so that the rest stays uncommitted.
        let written = self.shadow.lock().written();
        let kept =
            written.into_iter().try_for_each(|r| segment.file.write(HEADER + r.start, &bytes[r]));
        kept.ok_or(CUresult::CUDA_ERROR_OUT_OF_MEMORY)?;
        self.move_into(segment)
    }

    fn move_into(&self, segment: Segment) -> Status<&Segment> {
        let moved = self.pages.as_ref().and_then(|pages| pages.replace_with(&segment.file, HEADER));
        moved.ok_or(CUresult::CUDA_ERROR_MAP_FAILED)?;
        Ok(self.segment.get_or_init(|| segment))
    }
}

impl State {
    /// Another process's device memory, which counts as that process's.
    pub(crate) fn imported_memory(&self, segment: Segment) -> Status<Physical> {
        let device = segment.counters()[DEVICE].load(Ordering::SeqCst) as usize;
        if segment.len() == 0 || device >= self.devices.len() {
            return Err(CUresult::CUDA_ERROR_INVALID_VALUE);
        }
        let mut physical = Physical::on_host(segment.len())?;
        physical.device = Some(device);
        physical.move_into(segment)?;
        Ok(physical)
    }
}
