//! The unified address space: regions of addresses, and the bytes behind them.

mod shadow;
mod shared;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use custrata_sys::{CU_MEMHOSTREGISTER_PORTABLE, CUresult};
use parking_lot::Mutex;
use rangemap::RangeSet;

pub(crate) use self::shadow::Access;
use self::shadow::Shadow;
pub(crate) use self::shared::{IpcHandle, Segment};
use crate::api::memory::{Attachment, Hints, Import, Pool};
use crate::handles::Table;
use crate::os::Pages;
use crate::schedule::OperationInfo;
use crate::state::{State, Status};

/// Device addresses lie above every host address, so host code that dereferences one crashes.
const DEVICE_ADDRESSES: Range<u64> = 1 << 48..1 << 56;
pub(crate) const GRANULE: usize = 2 << 20;

/// Bytes, which one or more regions map.
#[derive(Debug)]
pub(crate) struct Physical {
    /// Where the simulator keeps the bytes.
    pub(crate) host_address: usize,
    pub(crate) len: usize,
    /// `None` for host memory.
    pub(crate) device: Option<usize>,
    /// Whether `cuMemCreate` was asked for GPUDirect RDMA.
    pub(crate) is_for_rdma: bool,
    pub(crate) shadow: Mutex<Shadow>,
    /// Set once the bytes are shared with other processes.
    pub(crate) segment: OnceLock<Segment>,
    pages: Option<Pages>,
    device_usage: Option<Arc<AtomicUsize>>,
}

impl Physical {
    /// Memory that the program owns.
    pub(crate) fn borrowed(host_address: usize, len: usize) -> Self {
        let shadow = Mutex::new(Shadow::new(len, false));
        let segment = OnceLock::new();
        Self {
            host_address,
            len,
            device: None,
            is_for_rdma: false,
            shadow,
            segment,
            pages: None,
            device_usage: None,
        }
    }

    pub(crate) fn on_host(len: usize) -> Status<Self> {
        let pages = Pages::map(len).ok_or(CUresult::CUDA_ERROR_OUT_OF_MEMORY)?;
        let mut physical = Self::borrowed(pages.address, len);
        physical.pages = Some(pages);
        Ok(physical)
    }

    /// Host memory that the driver does not clear. Only its first page is filled with junk, so that
    /// the rest stays uncommitted.
    pub(crate) fn dirty_on_host(len: usize) -> Status<Self> {
        let physical = Self::on_host(len)?;
        let start = ptr::with_exposed_provenance_mut::<u8>(physical.host_address);
        // SAFETY: the pages are new, and have `len` bytes.
        unsafe { start.write_bytes(0xa5, len.min(4096)) };
        Ok(physical)
    }

    /// Gives new, zeroed memory its first value, as runs of bytes by offset.
    pub(crate) fn initialise(&mut self, runs: &[(usize, Vec<u8>)]) {
        for (offset, bytes) in runs.iter().filter(|(offset, _)| *offset < self.len) {
            let start = ptr::with_exposed_provenance_mut::<u8>(self.host_address + offset);
            // SAFETY: nothing else refers to the memory yet, and the copy stays within it.
            unsafe { start.copy_from(bytes.as_ptr(), bytes.len().min(self.len - offset)) };
        }
        *self.shadow.get_mut() = Shadow::new(self.len, true);
    }

    /// The parts of `range` that nothing has written. Writes by the host and by other processes are
    /// not seen, so only this process's private device memory ever counts as unwritten.
    pub(crate) fn unwritten(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let all_seen = self.device.is_some() && self.segment.get().is_none();
        if all_seen { self.shadow.lock().unwritten(range) } else { Vec::new() }
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let Some(used) = &self.device_usage {
            used.fetch_sub(self.len, Ordering::Relaxed);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegionKind {
    /// From `cuMemAlloc`.
    Plain,
    /// From `cuMemMap`, with a bit for each device that has access.
    Mapped { access: u64 },
    /// From `cuMemHostAlloc`.
    Pinned { flags: u32 },
    /// From `cuMemHostRegister`.
    Registered { flags: u32 },
    /// A device address for host memory that kernels cannot reach at its host address.
    Alias,
    /// From `cuMemAllocManaged`.
    Managed { attached: Attachment },
    /// From `cuMemAllocAsync`.
    Pooled,
    /// Given to `cuMemFreeAsync`, whose stream has not reached the free yet.
    Returned,
    /// From `cuIpcOpenMemHandle`.
    Imported,
}

#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) base: u64,
    pub(crate) len: usize,
    pub(crate) kind: RegionKind,
    pub(crate) physical: Arc<Physical>,
    /// The id of the context whose destruction frees the region.
    pub(crate) context: Option<u64>,
    /// The [`State::now`] of its creation.
    pub(crate) created_at: u64,
    /// For a mapping, each queue's last operation through these addresses. Unmapping them does not
    /// affect work through another mapping of the same memory.
    pub(crate) last_uses: Mutex<BTreeMap<u64, Arc<OperationInfo>>>,
}

impl Region {
    /// An operation on the region that the host does not know to be finished.
    pub(crate) fn unobserved(&self) -> Option<Arc<OperationInfo>> {
        match self.kind {
            RegionKind::Mapped { .. } => {
                self.last_uses.lock().values().find(|s| !s.is_observed()).cloned()
            }
            _ => self.physical.shadow.lock().unobserved(),
        }
    }

    pub(crate) fn end(&self) -> u64 {
        self.base + self.len as u64
    }

    pub(crate) fn is_pinned(&self) -> bool {
        matches!(
            self.kind,
            RegionKind::Pinned { .. } | RegionKind::Registered { .. } | RegionKind::Alias
        )
    }
}

#[derive(Debug, Default)]
pub(crate) struct AddressSpace {
    pub(crate) regions: BTreeMap<u64, Region>,
    /// Lengths by base, from `cuMemAddressReserve`.
    pub(crate) reservations: BTreeMap<u64, usize>,
    /// Physical allocations, from `cuMemCreate`.
    pub(crate) handles: Table<Arc<Physical>, 6>,
    /// Each device's default pool, by ordinal.
    pub(crate) pools: HashMap<usize, Pool>,
    /// Maps the base of a host region to the base of its [`RegionKind::Alias`].
    pub(crate) aliases: HashMap<u64, u64>,
    /// The hints of each managed region, by its base.
    pub(crate) hints: HashMap<u64, Hints>,
    /// The open IPC handles, by the base of their region.
    pub(crate) imports: HashMap<u64, Import>,
    /// Device addresses to hand out again, by length.
    vacant: HashMap<usize, Vec<u64>>,
    addresses_taken: u64,
    /// Every address that has been freed, only to tell a stale pointer from a wild one.
    freed: RangeSet<u64>,
}

impl AddressSpace {
    pub(crate) fn take_addresses(&mut self, len: usize, alignment: usize) -> Status<u64> {
        let aligned = |base: &mut u64| base.is_multiple_of(alignment as u64);
        if let Some(base) = self.vacant.get_mut(&len).and_then(|bases| bases.pop_if(aligned)) {
            return Ok(base);
        }
        let start = DEVICE_ADDRESSES.start + self.addresses_taken;
        let base = start.next_multiple_of(alignment as u64);
        let end = base.checked_add(len as u64).filter(|end| DEVICE_ADDRESSES.contains(end));
        // The gap makes an overrun fault instead of landing in a neighbour.
        let next = end.ok_or(CUresult::CUDA_ERROR_OUT_OF_MEMORY)? + 1;
        self.addresses_taken = next - DEVICE_ADDRESSES.start;
        Ok(base)
    }

    pub(crate) fn return_addresses(&mut self, base: u64, len: usize) {
        self.vacant.entry(len).or_default().push(base);
    }

    pub(crate) fn is_device_address(address: u64) -> bool {
        DEVICE_ADDRESSES.contains(&address)
    }

    pub(crate) fn region_at(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address < region.end()).then_some(region)
    }

    /// Where kernels find an address of the region.
    pub(crate) fn device_address(&self, region: &Region, address: u64) -> u64 {
        self.aliases.get(&region.base).map_or(address, |alias| alias + (address - region.base))
    }

    /// The regions that share an address with the range, in order.
    pub(crate) fn overlapping(&self, base: u64, len: usize) -> impl Iterator<Item = &Region> {
        let start = self.region_at(base).map_or(base, |region| region.base);
        self.regions.range(start..base.saturating_add(len as u64)).map(|(_, region)| region)
    }

    /// Whether adjacent mappings cover the range.
    pub(crate) fn is_mapped(&self, base: u64, len: usize) -> bool {
        let mut covered = base;
        for region in self.overlapping(base, len) {
            if region.base > covered || !matches!(region.kind, RegionKind::Mapped { .. }) {
                return false;
            }
            covered = region.end();
        }
        covered - base >= len as u64
    }

    pub(crate) fn remove(&mut self, base: u64) -> Option<Region> {
        let region = self.regions.remove(&base)?;
        self.freed.insert(base..region.end());
        self.hints.remove(&base);
        self.imports.remove(&base);
        if let Some(alias) = self.aliases.remove(&base) {
            self.remove(alias);
        }
        if Self::is_device_address(base) && !matches!(region.kind, RegionKind::Mapped { .. }) {
            self.return_addresses(base, region.len);
        }
        Some(region)
    }

    pub(crate) fn was_freed(&self, address: u64) -> bool {
        self.freed.contains(&address)
    }

    pub(crate) fn destroy_regions_of(&mut self, context: u64) {
        let owned = self.regions.values().filter(|region| region.context == Some(context));
        for base in owned.map(|region| region.base).collect::<Vec<_>>() {
            self.remove(base);
        }
    }

    pub(crate) fn resources(&self) -> impl Iterator<Item = (Option<u64>, String)> {
        let regions = self.regions.values().map(|Region { base, len, kind, context, .. }| {
            (*context, format!("{len} bytes at {base:#x} ({kind:?})"))
        });
        let reserved = self.reservations.values().map(|len| format!("{len} reserved addresses"));
        let handles = self.handles.iter().map(|(_, p)| format!("a handle to {} bytes", p.len));
        regions.chain(reserved.chain(handles).map(|what| (None, what)))
    }
}

impl State {
    pub(crate) fn device_memory(&mut self, ordinal: usize, len: usize) -> Status<Physical> {
        let device = &self.devices[ordinal];
        if len > device.free_memory() {
            return Err(match device.is_wsl {
                true => CUresult::CUDA_ERROR_NOT_READY,
                false => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
            });
        }
        self.overcommitted_device_memory(ordinal, len)
    }

    /// Device memory that is counted as used, but is given even if the device is full.
    pub(crate) fn overcommitted_device_memory(
        &self,
        ordinal: usize,
        len: usize,
    ) -> Status<Physical> {
        let (device, mut physical) = (&self.devices[ordinal], Physical::on_host(len)?);
        device.used_memory.fetch_add(len, Ordering::Relaxed);
        physical.device = Some(ordinal);
        physical.device_usage = Some(device.used_memory.clone());
        Ok(physical)
    }

    pub(crate) fn add_region(
        &mut self,
        base: u64,
        kind: RegionKind,
        physical: Arc<Physical>,
        context: Option<u64>,
    ) {
        let (len, last_uses) = (physical.len, Mutex::default());
        let region = Region { base, len, kind, physical, context, created_at: self.now, last_uses };
        self.memory.regions.insert(base, region);
    }

    /// Whether work of the context with this id may touch the region.
    pub(crate) fn can_reach(&self, context: u64, region: &Region, is_kernel: bool) -> bool {
        let Some(accessor) = self.context_by_id(context) else { return false };
        match region.kind {
            RegionKind::Mapped { access } if is_kernel => access & (1 << accessor.device) != 0,
            RegionKind::Mapped { access } => access != 0,
            _ if !is_kernel => true,
            RegionKind::Plain | RegionKind::Imported => region
                .context
                .is_some_and(|owner| owner == context || accessor.peers.contains(&owner)),
            RegionKind::Pooled | RegionKind::Returned => {
                region.physical.device == Some(accessor.device)
            }
            _ if self.memory.aliases.contains_key(&region.base) => false,
            RegionKind::Registered { flags } => {
                flags & CU_MEMHOSTREGISTER_PORTABLE != 0 || region.context == Some(context)
            }
            RegionKind::Pinned { .. } | RegionKind::Alias | RegionKind::Managed { .. } => true,
        }
    }
}
