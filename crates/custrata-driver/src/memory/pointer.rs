//! What the driver knows of an address.

use std::ffi::c_void;
use std::ops::Range;

use custrata_sys::{CUmemorytype, CUpointer_attribute};

use crate::{Context, Result};

/// The kinds of memory that the driver tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum MemoryKind {
    /// A GPU's own memory.
    Device,
    /// Host memory that the driver allocated or registered.
    Pinned,
    /// Memory that moves on demand.
    Managed,
}

/// The attributes of an address, from [`Context::pointer_info`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PointerInfo {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The number of the device that it was allocated or registered for.
    pub device: usize,
    /// The driver's allocation around the address; for virtual memory, the reserved range.
    pub allocation: Range<u64>,
    /// A number that no other allocation of the process has or will have.
    pub allocation_id: u64,
    /// The address that the querying context's kernels use, if they can access the memory.
    pub device_address: Option<u64>,
    /// The address that the host uses, if it can access the memory.
    pub host_address: Option<u64>,
    /// Whether [`Buffer::export`](crate::Buffer::export) can share it.
    pub exportable: bool,
}

impl Context {
    /// Describes any address, whoever allocated it. It is `None` for pageable memory, and for an
    /// address that is not mapped.
    pub fn pointer_info(&self, address: u64) -> Result<Option<PointerInfo>> {
        use CUpointer_attribute as A;
        let mut attributes = [
            A::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            A::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            A::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            A::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            A::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            A::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            A::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            A::CU_POINTER_ATTRIBUTE_HOST_POINTER,
            A::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        // A narrower value fills the low bytes: every host that CUDA runs on is little-endian.
        let mut values = attributes.map(|_| 0_u64);
        let mut outs = values.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
        let (count, attributes) = (attributes.len() as u32, attributes.as_mut_ptr());
        // SAFETY: both arrays have `count` entries, and each value has room for its attribute.
        self.call_relaxed(|driver| unsafe {
            driver.cuPointerGetAttributes(count, attributes, outs.as_mut_ptr(), address)
        })?;
        let [memory, managed, device, start, bytes, id, on_device, on_host, exportable] = values;
        let kind = match CUmemorytype(memory as u32) {
            _ if managed != 0 => MemoryKind::Managed,
            CUmemorytype::CU_MEMORYTYPE_DEVICE => MemoryKind::Device,
            CUmemorytype::CU_MEMORYTYPE_HOST => MemoryKind::Pinned,
            _ => return Ok(None),
        };
        Ok(Some(PointerInfo {
            kind,
            device: device as usize,
            allocation: start..start.saturating_add(bytes),
            allocation_id: id,
            device_address: (on_device != 0).then_some(on_device),
            host_address: (on_host != 0).then_some(on_host),
            exportable: exportable != 0,
        }))
    }
}
