//! What the driver says of its devices.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::fmt;

use custrata_sys::{CUdevice, CUresult, CUuuid, CallError};

use crate::attribute::{self, Attribute};
use crate::{Architecture, Bandwidth, ComputeCapability, Driver, Error, Result};

type Attributes = BTreeMap<&'static str, i32>;

/// Whether the installed driver works and shows a device. [`Driver::load`] says why it does not.
pub fn is_available() -> bool {
    Driver::load().is_ok_and(|driver| device_count(&driver).is_ok_and(|count| count > 0))
}

/// The number of devices that `CUDA_VISIBLE_DEVICES` leaves visible.
pub fn device_count(driver: &Driver) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { driver.cuDeviceGetCount(&raw mut count) }?;
    Ok(count.try_into().unwrap_or(0))
}

/// Every visible device, in the order of `CUDA_VISIBLE_DEVICES`.
pub fn devices(driver: &Driver) -> Result<Vec<DeviceInfo>> {
    (0..device_count(driver)?).map(|ordinal| DeviceInfo::query(driver, ordinal)).collect()
}

/// `matrix[from][to]` says whether device `from` can be given access to the memory of device `to`.
/// A device is not its own peer.
pub fn peer_matrix(driver: &Driver) -> Result<Vec<Vec<bool>>> {
    let handles = (0..device_count(driver)?).map(|ordinal| device_handle(driver, ordinal));
    let handles = handles.collect::<Result<Vec<_>>>()?;
    let can_access = |from, to| {
        let mut can = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { driver.cuDeviceCanAccessPeer(&raw mut can, from, to) }?;
        Ok(can != 0)
    };
    handles.iter().map(|&from| handles.iter().map(|&to| can_access(from, to)).collect()).collect()
}

/// The driver's handle for the device with this number.
#[doc(hidden)]
pub fn device_handle(driver: &Driver, ordinal: usize) -> Result<CUdevice> {
    let count = device_count(driver)?;
    if ordinal >= count {
        return Err(Error::NoSuchDevice { ordinal, count });
    }
    let mut device = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { driver.cuDeviceGet(&raw mut device, ordinal as c_int) }?;
    Ok(device)
}

/// The facts of one device, as they were when it was queried.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number among the visible devices, counted from 0.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// What identifies it across processes and restarts.
    pub uuid: Uuid,
    /// Its PCI address, as `domain:bus:device.function` in hexadecimal.
    pub pci_bus_id: String,
    /// Its memory in bytes.
    pub total_memory_bytes: usize,
    /// Its feature level.
    pub compute_capability: ComputeCapability,
    /// Its SMs (streaming multiprocessors).
    pub sm_count: usize,
    /// The cores of all its SMs, if [`ComputeCapability::cores_per_sm`] knows them.
    pub cores: Option<u32>,
    /// The threads of a warp.
    pub warp_size: u32,
    /// The peak of its memory, with ECC as it is set.
    pub theoretical_bandwidth: Bandwidth,
    /// Every [`attribute`] that the driver reports, by name.
    pub attributes: BTreeMap<&'static str, i32>,
}

impl DeviceInfo {
    /// Asks about the device with this number. It creates no context.
    pub fn query(driver: &Driver, ordinal: usize) -> Result<Self> {
        let device = device_handle(driver, ordinal)?;
        let (mut uuid, mut total_memory_bytes) = (CUuuid::default(), 0);
        // SAFETY: the pointers are to live locals, and `read_text` gives a buffer with its length.
        let (name, pci_bus_id) = unsafe {
            driver.cuDeviceGetUuid(&raw mut uuid, device)?;
            driver.cuDeviceTotalMem(&raw mut total_memory_bytes, device)?;
            (
                read_text(|text, len| driver.cuDeviceGetName(text, len, device))?,
                read_text(|text, len| driver.cuDeviceGetPCIBusId(text, len, device))?,
            )
        };
        let attributes = read_attributes(driver, device)?;
        let number = |attribute| look_up::<u32>(&attributes, attribute);
        let compute_capability = ComputeCapability::new(
            number(attribute::COMPUTE_CAPABILITY_MAJOR)?,
            number(attribute::COMPUTE_CAPABILITY_MINOR)?,
        );
        let sms = number(attribute::MULTIPROCESSOR_COUNT)?;
        let peak = match look_up(&attributes, attribute::ECC_ENABLED)? {
            true => Bandwidth::theoretical_with_ecc,
            false => Bandwidth::theoretical,
        };
        Ok(Self {
            ordinal,
            name,
            uuid: Uuid(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])),
            pci_bus_id,
            total_memory_bytes,
            compute_capability,
            sm_count: sms as usize,
            cores: compute_capability.cores_per_sm().and_then(|n| n.checked_mul(sms)),
            warp_size: number(attribute::WARP_SIZE)?,
            theoretical_bandwidth: peak(
                number(attribute::MEMORY_CLOCK_RATE)?,
                number(attribute::GLOBAL_MEMORY_BUS_WIDTH)?,
            ),
            attributes,
        })
    }

    /// The value of an [`attribute`], in its own type.
    ///
    /// # Errors
    /// [`Error::UnsupportedAttribute`] if the driver is older than the attribute.
    pub fn attribute<T>(&self, attribute: Attribute<T>) -> Result<T> {
        look_up(&self.attributes, attribute)
    }

    /// The limits of its SMs, for occupancy.
    pub fn architecture(&self) -> Result<Architecture> {
        Architecture::of(self.compute_capability)
    }
}

fn look_up<T>(attributes: &Attributes, attribute: Attribute<T>) -> Result<T> {
    let raw = attributes.get(attribute.name()).copied();
    raw.map(attribute.decode).ok_or(Error::UnsupportedAttribute(attribute.name()))
}

fn read_attributes(driver: &Driver, device: CUdevice) -> Result<Attributes> {
    const UNKNOWN_TO_DRIVER: [CUresult; 2] =
        [CUresult::CUDA_ERROR_INVALID_VALUE, CUresult::CUDA_ERROR_NOT_SUPPORTED];
    let mut attributes = Attributes::new();
    for &(id, name) in attribute::ALL {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        match unsafe { driver.cuDeviceGetAttribute(&raw mut value, id, device) } {
            Ok(()) => _ = attributes.insert(name, value),
            Err(error) if UNKNOWN_TO_DRIVER.contains(&error.status()) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(attributes)
}

fn read_text(fill: impl FnOnce(*mut c_char, c_int) -> Result<(), CallError>) -> Result<String> {
    let mut buffer = [0_u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int)?;
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(text).into_owned())
}

/// A device's identity. It displays as `GPU-` and five groups of digits, which is the form that
/// `CUDA_VISIBLE_DEVICES` takes for a whole GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid([u8; 16]);

impl Uuid {
    /// Its bytes, in the order in which they are displayed.
    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{:032x}", u128::from_be_bytes(self.0));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
        f.pad(&format!("GPU-{}", groups.join("-")))
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
