//! Whether a pool maps virtual memory on this machine, and of which kind.

use custrata_driver::plumbing::{PhysicalKind, grant_access, reserve_addresses};
use custrata_driver::sys::CUdevice_attribute as Attribute;
use custrata_driver::sys::setting::{Variable, switch};
use custrata_driver::{Context, Device, ErrorKind, PhysicalFlags, Result};

/// What plain allocations are rounded to, as the driver does itself.
pub(super) const PLAIN_PAGE: u64 = 2 << 20;
const VARIABLE: &str = "CUSTRATA_VIRTUAL_MEMORY";

#[derive(Clone, Copy)]
pub(super) struct Paging {
    pub(super) page: u64,
    pub(super) kind: PhysicalKind,
}

impl Paging {
    /// `None` means plain allocations. `wanted` is the program's setting.
    pub(super) fn choose(context: &Context, wanted: Option<bool>) -> Result<Option<Self>> {
        let device = context.device();
        let from_environment = || Variable::get(VARIABLE).parse(switch);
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
            let kind =
                PhysicalKind::new(device, PhysicalFlags::empty()).rdma_capable(is_rdma_capable);
            let outcome = context.call(|driver| kind.granularity(driver)).and_then(|granule| {
                let paging = Self { page: PLAIN_PAGE.max(granule as u64), kind };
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
        let len = self.page as usize;
        let (mut start, mut handle, mut steps) = (0, 0, 0);
        let outcome = context.call_relaxed(|driver| {
            start = reserve_addresses(driver, len, len)?;
            steps = 1;
            handle = self.kind.create(driver, len)?;
            steps = 2;
            // SAFETY: the handle and the addresses were made just now, for each other.
            unsafe { driver.cuMemMap(start, len, 0, handle, 0) }?;
            steps = 3;
            grant_access(driver, &(start..start + self.page), [context.device()])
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
