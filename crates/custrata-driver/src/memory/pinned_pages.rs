//! Pinned memory, obtained faster than the driver allocates it.

use std::mem::ManuallyDrop;
use std::ptr;

use custrata_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUdevice_attribute, CallError,
};

use crate::base::os::Pages;
use crate::base::retry::retry;
use crate::base::sync::Mutex;
use crate::{Context, Driver, Result};

/// [`PinnedPages`] start at a multiple of this, as direct disk I/O needs.
pub const PINNED_ALIGNMENT: usize = 4096;

/// One run of zeroed, pinned memory, which every context of the driver can use.
///
/// It does not keep its context alive, and leaks unless it is [freed](Self::free).
#[derive(Debug)]
pub struct PinnedPages {
    address: u64,
    device_address: u64,
    /// `None` once freed.
    origin: Mutex<Option<PinnedBy>>,
}

#[derive(Debug)]
enum PinnedBy {
    /// `cuMemHostRegister`. The pages must be unregistered before they are unmapped.
    Registered(ManuallyDrop<Pages>),
    /// `cuMemHostAlloc`, which returned this address.
    Allocated(usize),
}

impl PinnedPages {
    /// Registers huge pages of our own or, where the driver refuses that, allocates from the
    /// driver.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let registers = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED;
        if context.device().raw_attribute(registers)? != 0 {
            match Self::register(context, Pages::new(bytes)?, bytes) {
                Err(error) if !error.ends_all_work() => {
                    tracing::debug!(%error, "falling back to cuMemHostAlloc");
                }
                outcome => return outcome,
            }
        }
        Self::allocate(context, bytes)
    }

    fn register(context: &Context, pages: Pages, bytes: usize) -> Result<Self> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        let start = pages.as_ptr();
        pages.keep_from_children();
        // SAFETY: the pages are ours, and stay mapped until they are unregistered.
        context.call_relaxed(|d| unsafe { d.cuMemHostRegister(start.cast(), bytes, flags) })?;
        let mut pinned = Self::at(start, PinnedBy::Registered(ManuallyDrop::new(pages)));
        // SAFETY: the output is a live local, and the range is registered.
        let mapped = context.call(|driver| unsafe {
            driver.cuMemHostGetDevicePointer(&raw mut pinned.device_address, start.cast(), 0)
        });
        if let Err(error) = mapped {
            // SAFETY: the context is current, and nothing has used the memory.
            retry(|| context.call_relaxed(|driver| unsafe { pinned.free(driver) }));
            return Err(error);
        }
        Ok(pinned)
    }

    fn allocate(context: &Context, bytes: usize) -> Result<Self> {
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut base, padded) = (ptr::null_mut(), bytes.saturating_add(PINNED_ALIGNMENT));
        // SAFETY: the pointer is to a live local.
        context.call_relaxed(|d| unsafe { d.cuMemHostAlloc(&raw mut base, padded, flags) })?;
        let start = base.cast::<u8>().map_addr(|base| base.next_multiple_of(PINNED_ALIGNMENT));
        // SAFETY: the padding leaves `bytes` from `start`, and nothing else refers to them.
        unsafe { start.write_bytes(0, bytes) };
        Ok(Self::at(start, PinnedBy::Allocated(base.expose_provenance())))
    }

    fn at(start: *mut u8, origin: PinnedBy) -> Self {
        let address = start.expose_provenance() as u64;
        Self { address, device_address: address, origin: Mutex::new(Some(origin)) }
    }

    /// The address for the host and for copies.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address for kernels.
    pub fn device_address(&self) -> u64 {
        self.device_address
    }

    /// Gives the memory back, which stalls behind running kernels. A second call does nothing,
    /// unless the first failed.
    ///
    /// # Safety
    /// The context that made it is current, and nothing uses the memory or will.
    pub unsafe fn free(&self, driver: &Driver) -> Result<(), CallError> {
        let mut origin = self.origin.lock();
        // SAFETY: each address is the one that the driver knows, and the memory is unused.
        unsafe {
            match &*origin {
                Some(PinnedBy::Registered(pages)) => {
                    driver.cuMemHostUnregister(pages.as_ptr().cast())
                }
                Some(PinnedBy::Allocated(base)) => {
                    driver.cuMemFreeHost(ptr::with_exposed_provenance_mut(*base))
                }
                None => Ok(()),
            }
        }?;
        if let Some(PinnedBy::Registered(pages)) = origin.take() {
            drop(ManuallyDrop::into_inner(pages));
        }
        Ok(())
    }
}
