//! Start-up, error texts and device facts.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::LazyLock;

use custrata_sys::{CUdevice, CUdevice_attribute, CUresult, CUuuid};

use crate::devices;
use crate::entry::Out;
use crate::state::{Call, Status, require};

const NAME: &str = "Simulated NVIDIA H100 80GB HBM3";

static STATUS_NAMES: LazyLock<HashMap<u32, CString>> = LazyLock::new(|| {
    let named = (0..=CUresult::CUDA_ERROR_UNKNOWN.0).map(|code| (code, CUresult(code).name()));
    named.filter_map(|(code, name)| Some((code, CString::new(name?).ok()?))).collect()
});

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
/// `buffer` is null or has room for `len` bytes.
pub(crate) unsafe fn write_text(text: &str, buffer: *mut c_char, len: c_int) -> Status {
    require(!buffer.is_null() && len > 0)?;
    let kept = text.len().min(len as usize - 1);
    // SAFETY: `kept + 1` bytes fit, by the caller's promise.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), kept);
        buffer.add(kept).write(0);
    }
    Ok(())
}

impl Call<'_> {
    pub(crate) fn ordinal(&self, device: CUdevice) -> Status<usize> {
        let ordinal = usize::try_from(device).ok().filter(|&ordinal| ordinal < self.devices.len());
        ordinal.ok_or(CUresult::CUDA_ERROR_INVALID_DEVICE)
    }

    fn pci_bus_id(&self, ordinal: usize) -> String {
        let [domain, bus, device] = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ]
        .map(|attribute| self.devices[ordinal].attribute(attribute));
        format!("{domain:04X}:{bus:02X}:{device:02X}.0")
    }

    pub(crate) fn cuInit(&mut self, flags: c_uint) -> Status {
        require(flags == 0)?;
        if self.devices.is_empty() { Err(CUresult::CUDA_ERROR_NO_DEVICE) } else { Ok(()) }
    }

    pub(crate) fn cuDriverGetVersion(&mut self, version: Out<c_int>) -> Status {
        version.set(self.shared.version.to_raw() as c_int)
    }

    pub(crate) fn cuGetErrorName(&mut self, status: CUresult, text: Out<*const c_char>) -> Status {
        let name = STATUS_NAMES.get(&status.0);
        text.set(name.map_or(std::ptr::null(), |name| name.as_ptr()))?;
        require(name.is_some())
    }

    pub(crate) fn cuGetErrorString(
        &mut self,
        status: CUresult,
        text: Out<*const c_char>,
    ) -> Status {
        self.cuGetErrorName(status, text)
    }

    pub(crate) fn cuDeviceGetCount(&mut self, count: Out<c_int>) -> Status {
        count.set(self.devices.len() as c_int)
    }

    pub(crate) fn cuDeviceGet(&mut self, device: Out<CUdevice>, ordinal: c_int) -> Status {
        device.set(self.ordinal(ordinal)? as CUdevice)
    }

    pub(crate) unsafe fn cuDeviceGetName(
        &mut self,
        name: *mut c_char,
        len: c_int,
        device: CUdevice,
    ) -> Status {
        self.ordinal(device)?;
        // SAFETY: the caller gives `len` bytes.
        unsafe { write_text(NAME, name, len) }
    }

    pub(crate) fn cuDeviceGetUuid(&mut self, uuid: Out<CUuuid>, device: CUdevice) -> Status {
        let bytes = devices::uuid(self.devices[self.ordinal(device)?].physical_index);
        uuid.set(CUuuid { bytes: bytemuck::cast(bytes) })
    }

    pub(crate) fn cuDeviceTotalMem(&mut self, bytes: Out<usize>, device: CUdevice) -> Status {
        bytes.set(self.devices[self.ordinal(device)?].total_memory)
    }

    pub(crate) fn cuDeviceGetAttribute(
        &mut self,
        value: Out<c_int>,
        attribute: CUdevice_attribute,
        device: CUdevice,
    ) -> Status {
        let known = self.devices[self.ordinal(device)?].attributes.get(&attribute.0);
        value.set(*known.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?)
    }

    pub(crate) unsafe fn cuDeviceGetPCIBusId(
        &mut self,
        id: *mut c_char,
        len: c_int,
        device: CUdevice,
    ) -> Status {
        // SAFETY: the caller gives `len` bytes.
        unsafe { write_text(&self.pci_bus_id(self.ordinal(device)?), id, len) }
    }

    pub(crate) unsafe fn cuDeviceGetByPCIBusId(
        &mut self,
        device: Out<CUdevice>,
        id: *const c_char,
    ) -> Status {
        require(!id.is_null())?;
        // SAFETY: the caller gives a C string.
        let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
        require(id.contains(':'))?;
        let found = (0..self.devices.len()).find(|&n| self.pci_bus_id(n).eq_ignore_ascii_case(&id));
        device.set(found.ok_or(CUresult::CUDA_ERROR_INVALID_DEVICE)? as CUdevice)
    }
}
