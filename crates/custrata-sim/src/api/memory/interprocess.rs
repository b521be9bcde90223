//! Memory shared between processes, by legacy handle or by descriptor.

use std::ffi::{c_int, c_uint, c_ulonglong, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use custrata_sys::{
    CUdeviceptr, CUipcMem_flags, CUipcMemHandle, CUmemAllocationHandleType,
    CUmemGenericAllocationHandle, CUresult,
};

use super::ALIGNMENT;
use crate::ViolationKind;
use crate::entry::Out;
use crate::memory::{IpcHandle, RegionKind, Segment};
use crate::os::SharedFile;
use crate::state::{Call, Status, require};

pub(super) const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A legacy handle that this process has open.
#[derive(Debug)]
pub(crate) struct Import {
    handle: IpcHandle,
    opens: usize,
}

impl Call<'_> {
    pub(crate) fn cuIpcGetMemHandle(
        &mut self,
        out: Out<CUipcMemHandle>,
        base: CUdeviceptr,
    ) -> Status {
        self.current()?;
        let region =
            self.memory.regions.get(&base).filter(|region| region.kind == RegionKind::Plain);
        let segment = region.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?.physical.share()?;
        out.set(CUipcMemHandle { reserved: segment.handle()? })
    }

    pub(crate) fn cuIpcOpenMemHandle(
        &mut self,
        out: Out<CUdeviceptr>,
        handle: CUipcMemHandle,
        flags: c_uint,
    ) -> Status {
        let (context, handle) = (self.current()?.id, handle.reserved);
        require(flags == CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0)?;
        out.set(0)?;
        let memory = &mut self.memory;
        if let Some((base, open)) = memory.imports.iter_mut().find(|(_, i)| i.handle == handle) {
            if memory.regions.get(base).and_then(|region| region.context) != Some(context) {
                return Err(CUresult::CUDA_ERROR_INVALID_CONTEXT);
            }
            open.opens += 1;
            return out.set(*base);
        }
        let physical = self.imported_memory(Segment::open(handle)?)?;
        let base = self.memory.take_addresses(physical.len, ALIGNMENT)?;
        physical.share()?.importers().fetch_add(1, Ordering::SeqCst);
        self.add_region(base, RegionKind::Imported, Arc::new(physical), Some(context));
        self.memory.imports.insert(base, Import { handle, opens: 1 });
        out.set(base)
    }

    pub(crate) fn cuIpcCloseMemHandle(&mut self, base: CUdeviceptr) -> Status {
        self.current()?;
        if let Some(import) = self.memory.imports.get_mut(&base).filter(|import| import.opens > 1) {
            import.opens -= 1;
            return Ok(());
        }
        let physical = self.memory.regions.get(&base).map(|region| region.physical.clone());
        self.free_or_refuse(base, |kind| kind == RegionKind::Imported)?;
        if let Some(physical) = physical {
            physical.share()?.importers().fetch_sub(1, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Reports an allocation that is about to be freed while another process has it open.
    pub(super) fn check_not_imported(&mut self, base: u64) {
        let region =
            self.memory.regions.get(&base).filter(|region| region.kind == RegionKind::Plain);
        let segment = region.and_then(|region| region.physical.segment.get());
        if segment.is_some_and(|segment| segment.importers().load(Ordering::SeqCst) > 0) {
            let message = format!("{} frees {base:#x}, which another process has open", self.name);
            self.report(ViolationKind::UseAfterFree, message);
        }
    }

    pub(crate) unsafe fn cuMemExportToShareableHandle(
        &mut self,
        out: *mut c_void,
        handle: CUmemGenericAllocationHandle,
        kind: CUmemAllocationHandleType,
        flags: c_ulonglong,
    ) -> Status {
        let physical = self.physical(handle)?;
        require(!out.is_null() && kind == DESCRIPTOR && flags == 0)?;
        // Only memory that was created to be shared is in a segment.
        let segment = physical.segment.get().ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        let descriptor = segment.file.new_descriptor();
        let descriptor = descriptor.ok_or(CUresult::CUDA_ERROR_OPERATING_SYSTEM)?;
        // SAFETY: for this type of handle the caller gives room for an integer.
        unsafe { out.cast::<c_int>().write_unaligned(descriptor) };
        Ok(())
    }

    pub(crate) fn cuMemImportFromShareableHandle(
        &mut self,
        out: Out<CUmemGenericAllocationHandle>,
        descriptor: *mut c_void,
        kind: CUmemAllocationHandleType,
    ) -> Status {
        require(kind == DESCRIPTOR)?;
        out.set(0)?;
        let segment = SharedFile::from_descriptor(descriptor.addr() as c_int).and_then(Segment::on);
        let physical = self.imported_memory(segment.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?)?;
        out.set(self.memory.handles.insert(Arc::new(physical)) as u64)
    }
}
