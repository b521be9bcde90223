//! Whether a pool maps virtual memory on this machine, and of which kind.

use std::env;

use custrata_driver::sys::{
    CUdevice_attribute as Attribute, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags,
};
use custrata_driver::{Context, Device, Error, ErrorKind, Result};

use super::memory::{PLAIN_PAGE, location, properties};

const VARIABLE: &str = "CUSTRATA_VIRTUAL_MEMORY";

#[derive(Clone, Copy)]
pub(super) struct Paging {
    pub(super) page: u64,
    /// UCX and NCCL can register only memory that was created with this flag.
    pub(super) is_rdma_capable: bool,
}

impl Paging {
    /// `None` means plain allocations. `wanted` is the program's setting.
    pub(super) fn choose(context: &Context, wanted: Option<bool>) -> Result<Option<Self>> {
        let device = context.device();
        let wanted = wanted.map_or_else(from_environment, |wanted| Ok(Some(wanted)))?;
        let has = |feature| device.raw_attribute(feature).map(|value| value != 0);
        if !wanted.map_or_else(|| all_devices_are_peers(device), Ok)?
            || !has(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)?
        {
            return Ok(None);
        }
        // Some drivers advertise what they then refuse, so each kind is tried, the best first.
        let has_rdma = has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        for is_rdma_capable in [true, false].into_iter().skip(usize::from(!has_rdma)) {
            let outcome = page_size(context, is_rdma_capable).and_then(|page| {
                let paging = Self { page, is_rdma_capable };
                match paging.map_a_page(context) {
                    // A full device says nothing against mapping, nor anything for the flag.
                    Err(error) if error.kind() == ErrorKind::OutOfMemory && !is_rdma_capable => {
                        Ok(paging)
                    }
                    outcome => outcome.map(|()| paging),
                }
            });
            match outcome {
                Ok(paging) => return Ok(Some(paging)),
                Err(error) if error.ends_all_work() => return Err(error),
                Err(error) => tracing::info!(is_rdma_capable, %error, "cannot map virtual memory"),
            }
        }
        Ok(None)
    }

    /// Maps one page as the pool would, and frees it.
    fn map_a_page(self, context: &Context) -> Result<()> {
        let (len, properties) =
            (self.page as usize, properties(context.device(), self.is_rdma_capable));
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let grant = CUmemAccessDesc { location: location(context.device()), flags };
        let (mut start, mut handle, mut steps) = (0, 0, 0);
        // SAFETY: the pointers are to live locals, and each call uses what the ones before made.
        let outcome = context.call_relaxed(|driver| unsafe {
            driver.cuMemAddressReserve(&raw mut start, len, len, 0, 0)?;
            steps = 1;
            driver.cuMemCreate(&raw mut handle, len, &raw const properties, 0)?;
            steps = 2;
            driver.cuMemMap(start, len, 0, handle, 0)?;
            steps = 3;
            driver.cuMemSetAccess(start, len, &raw const grant, 1)
        });
        for step in (1..=steps).rev() {
            // SAFETY: it undoes a step that succeeded, and no work has used the page.
            context.destroy_now(|driver| unsafe {
                match step {
                    3 => driver.cuMemUnmap(start, len),
                    2 => driver.cuMemRelease(handle),
                    _ => driver.cuMemAddressFree(start, len),
                }
            });
        }
        outcome
    }
}

fn page_size(context: &Context, is_rdma_capable: bool) -> Result<u64> {
    let (mut page, properties) = (0, properties(context.device(), is_rdma_capable));
    let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: both pointers are to live locals.
    context.call(|driver| unsafe {
        driver.cuMemGetAllocationGranularity(&raw mut page, &raw const properties, minimum)
    })?;
    Ok(PLAIN_PAGE.max(page as u64))
}

/// Between devices that are not peers, `cudaMemcpyAsync` refuses mapped memory. Frameworks copy
/// with it, and any pool's memory may reach one.
fn all_devices_are_peers(device: &Device) -> Result<bool> {
    for ordinal in 0..Device::count(device.driver())? {
        let other = Device::new(device.driver(), ordinal)?;
        if other != *device && !(other.can_access(device)? && device.can_access(&other)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn from_environment() -> Result<Option<bool>> {
    match env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(None),
        "0" => Ok(Some(false)),
        "1" => Ok(Some(true)),
        other => {
            let message = format!("{VARIABLE} must be 0 or 1, not {other:?}");
            Err(Error::new(ErrorKind::InvalidInput, message))
        }
    }
}
