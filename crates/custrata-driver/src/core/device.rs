//! Devices.

use std::fmt;
use std::sync::{Arc, Weak};

use custrata_info::DeviceInfo;
use custrata_sys::{CUdevice, CUdevice_attribute, CallError};

use super::extensions::Extensions;
use crate::base::sync::Mutex;
use crate::base::thread_role::forbid_in_host_function;
use crate::core::cleanup::Cleanup;
use crate::{Driver, Error, ErrorKind, Result};

/// The open devices, so that all handles to one share its contexts and its background threads.
static OPEN: Mutex<Vec<Weak<DeviceInner>>> = Mutex::new(Vec::new());

/// A GPU. Opening one creates no context. Clones are cheap.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<DeviceInner>);

pub(crate) struct DeviceInner {
    pub(crate) driver: Driver,
    pub(crate) ordinal: usize,
    pub(crate) raw: CUdevice,
    pub(crate) limits: LaunchLimits,
    pub(crate) extensions: Extensions,
    pub(crate) cleanup: Cleanup,
}

pub(crate) struct LaunchLimits {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    /// The most for one block, once a kernel has opted in to more than 48 KiB.
    pub(crate) shared_bytes: usize,
    pub(crate) sm_count: u32,
    pub(crate) has_cooperative_launch: bool,
    pub(crate) has_clusters: bool,
}

impl Device {
    /// The number of devices that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub fn count(driver: &Driver) -> Result<usize> {
        forbid_in_host_function()?;
        Ok(custrata_info::device_count(driver)?)
    }

    /// Opens the device with this number, counted from 0.
    pub fn new(driver: &Driver, ordinal: usize) -> Result<Self> {
        forbid_in_host_function()?;
        let raw = custrata_info::device_handle(driver, ordinal)?;
        let mut open = OPEN.lock();
        open.retain(|device| device.strong_count() > 0);
        let mut known = open.iter().filter_map(Weak::upgrade);
        if let Some(known) = known.find(|d| d.driver == *driver && d.ordinal == ordinal) {
            return Ok(Self(known));
        }
        let device = Arc::new(DeviceInner {
            driver: driver.clone(),
            ordinal,
            raw,
            limits: LaunchLimits::query(driver, raw)?,
            extensions: Extensions::default(),
            cleanup: Cleanup::new(driver.clone()),
        });
        open.push(Arc::downgrade(&device));
        Ok(Self(device))
    }

    /// The driver that the device belongs to.
    #[inline]
    pub fn driver(&self) -> &Driver {
        &self.0.driver
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Asks the driver for the device's name, sizes and attributes. It creates no context.
    pub fn info(&self) -> Result<DeviceInfo> {
        forbid_in_host_function()?;
        Ok(DeviceInfo::query(self.driver(), self.ordinal())?)
    }

    /// The driver's handle.
    pub fn as_raw(&self) -> CUdevice {
        self.0.raw
    }

    /// Blocks until everything dropped so far is freed, which waits for the work that uses it.
    /// Programs rarely need this: an allocation does it before it reports no memory.
    pub fn wait_for_cleanup(&self) {
        self.0.cleanup.wait();
    }

    #[doc(hidden)]
    pub fn cleanup(&self) -> &Cleanup {
        &self.0.cleanup
    }

    #[doc(hidden)]
    pub fn raw_attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        forbid_in_host_function()?;
        query(self.driver(), self.0.raw, attribute)
    }

    /// Makes driver calls that need no context.
    pub(crate) fn call<R>(&self, calls: impl FnOnce(&Driver) -> Result<R, CallError>) -> Result<R> {
        forbid_in_host_function()?;
        Ok(calls(self.driver())?)
    }
}

/// Fails with "`device` lacks `what`" unless it has the attribute.
pub(crate) fn require_feature(
    device: &Device,
    feature: CUdevice_attribute,
    what: &str,
) -> Result<()> {
    if device.raw_attribute(feature)? == 0 {
        return Err(Error::new(ErrorKind::Unsupported, format!("{device:?} lacks {what}")));
    }
    Ok(())
}

fn query(driver: &Driver, device: CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { driver.cuDeviceGetAttribute(&raw mut value, attribute, device) }?;
    Ok(value as u32)
}

impl LaunchLimits {
    fn query(driver: &Driver, device: CUdevice) -> Result<Self> {
        use CUdevice_attribute as A;
        let get = |attribute| query(driver, device, attribute);
        let xyz = |x: A| Ok::<_, Error>([get(x)?, get(A(x.0 + 1))?, get(A(x.0 + 2))?]);
        Ok(Self {
            grid: xyz(A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
            block: xyz(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
            shared_bytes: get(A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            sm_count: get(A::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            has_cooperative_launch: get(A::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            has_clusters: get(A::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0,
        })
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} of {})", self.0.ordinal, self.driver().origin())
    }
}
