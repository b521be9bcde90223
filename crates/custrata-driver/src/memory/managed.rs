//! Managed memory, which the driver moves between the host and devices on demand.

use std::sync::Arc;

use custrata_sys::{CUdevice, CUdevice_attribute as Attribute, CUmem_advise, CUmemAttach_flags};

use super::host_view::{HostViewCount, elements_at};
use crate::base::error::as_input_error;
use crate::base::retry::retry;
use crate::core::device::require_feature;
use crate::core::tracking::{Access, Allocator, Block, Owner, Pending, Resource, Use};
use crate::{Buffer, Context, Device, Error, ErrorKind, ManagedBuffer, Pod, Result, Stream, View};

const CONCURRENT: Attribute = Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
const NOT_MANAGED: &str = "only managed memory takes hints; allocate it with `alloc_managed`";

/// Where managed memory can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location<'a> {
    /// The host's memory.
    Host,
    /// A device's memory.
    Device(&'a Device),
}

/// How managed memory will be used. It changes speed, never results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice<'a> {
    /// Whether each reader gets a copy of its own, which makes writes slow.
    ReadMostly(bool),
    /// Where the pages should stay, if anywhere.
    PreferredLocation(Option<Location<'a>>),
    /// Keeps the pages mapped there, so that using them causes no page fault.
    AccessedBy(Location<'a>),
    /// Undoes [`Advice::AccessedBy`].
    NotAccessedBy(Location<'a>),
}

/// Whose work will use a managed buffer; see [`Stream::attach_managed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Attachment {
    /// Work on any stream. This is the default.
    Global,
    /// Only work on the attaching stream.
    Stream,
    /// No GPU work, only the host.
    Host,
}

impl Location<'_> {
    fn as_raw(self, context: &Context) -> Result<CUdevice> {
        const CPU: CUdevice = -1;
        let Self::Device(device) = self else { return Ok(CPU) };
        if device.driver() != context.driver() {
            let message = format!("{device:?} is of another driver than {context:?}");
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        require_paging(device).map(|()| device.as_raw())
    }
}

fn require_paging(device: &Device) -> Result<()> {
    let what = "concurrent managed access, and moves whole buffers at each launch; give no hint";
    require_feature(device, CONCURRENT, what)
}

/// Allocates with `cuMemAllocManaged`.
struct ManagedAllocator {
    context: Context,
    /// Whether every device lets the host use the memory while kernels run.
    concurrent: bool,
}

// SAFETY: a block is freed only after its work. If all devices have concurrent managed access, they
// can all use it.
unsafe impl Owner for ManagedAllocator {
    fn context(&self) -> &Context {
        &self.context
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the block came from `cuMemAllocManaged`, and its work is done by then.
        self.context.destroy_after(pending, move |d| unsafe { d.cuMemFree(block.address) });
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.concurrent && from.driver() == self.context.driver()
    }
}

// SAFETY: the driver's allocations are fresh and aligned, and are mapped pages with fixed values.
unsafe impl Allocator for ManagedAllocator {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        self.context.allocating(bytes, "managed", |driver| unsafe {
            let global = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0;
            driver.cuMemAllocManaged(&raw mut address, bytes, global)
        })?;
        Ok((Block::new(address, bytes, 0), Pending::new()))
    }
}

/// Whether a kernel of any stream or library, running as the host touches the memory, would
/// crash the process.
fn excludes_host(resource: &Resource) -> bool {
    resource.whole().owner_as::<ManagedAllocator>().is_some_and(|managed| !managed.concurrent)
}

pub(super) fn require_host_access(resource: &Resource) -> Result<()> {
    if excludes_host(resource) {
        let message = "a device lacks concurrent managed access, so the host could crash in a view \
                       of managed memory; use `with_host`, or copy";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

impl Context {
    /// Allocates managed memory with unspecified values. It takes up room only where it is
    /// touched.
    pub fn alloc_managed<T: Pod>(&self, len: usize) -> Result<ManagedBuffer<T>> {
        let (driver, feature) = (self.driver(), Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY);
        require_feature(self.device(), feature, "managed memory; use pinned memory")?;
        let mut concurrent = true;
        for ordinal in 0..Device::count(driver)? {
            concurrent &= Device::new(driver, ordinal)?.raw_attribute(CONCURRENT)? != 0;
        }
        let allocator: Arc<dyn Allocator> =
            Arc::new(ManagedAllocator { context: self.clone(), concurrent });
        // SAFETY: that allocator hands out managed memory.
        unsafe { Buffer::allocate(&allocator, len) }
    }

    /// Says how managed memory will be used. It applies to every page that the range touches.
    pub fn advise_managed(&self, range: &impl View, advice: Advice<'_>) -> Result<()> {
        use CUmem_advise as A;
        let range = range.as_slice();
        range.as_use().resource.check_access(self)?;
        let (advice, location) = match advice {
            Advice::ReadMostly(true) => (A::CU_MEM_ADVISE_SET_READ_MOSTLY, Location::Host),
            Advice::ReadMostly(false) => (A::CU_MEM_ADVISE_UNSET_READ_MOSTLY, Location::Host),
            Advice::PreferredLocation(Some(at)) => (A::CU_MEM_ADVISE_SET_PREFERRED_LOCATION, at),
            Advice::PreferredLocation(None) => {
                (A::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Location::Host)
            }
            Advice::AccessedBy(at) => (A::CU_MEM_ADVISE_SET_ACCESSED_BY, at),
            Advice::NotAccessedBy(at) => (A::CU_MEM_ADVISE_UNSET_ACCESSED_BY, at),
        };
        let location = location.as_raw(self)?;
        if range.bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the range is alive, and the driver checks that it is managed.
        self.call_relaxed(|driver| unsafe {
            driver.cuMemAdvise(range.address(), range.bytes(), advice, location)
        })
        .map_err(as_input_error(NOT_MANAGED))
    }
}

impl Stream {
    /// Moves the pages of managed memory ahead of their use. It is ordered as a read.
    ///
    /// A device without concurrent managed access, as under Windows and WSL, gives `Unsupported`,
    /// as it does for advice that names it.
    pub fn prefetch_managed(&self, range: &impl View, to: Location<'_>) -> Result<()> {
        self.forbid_in_capture("a prefetch", "prefetch before the replay")?;
        require_paging(self.context().device())?;
        let (range, to) = (range.as_slice(), to.as_raw(self.context())?);
        if range.bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the use keeps the range alive, and the driver checks that it is managed.
        self.submit(&[range.as_use()], |driver, stream| unsafe {
            driver.cuMemPrefetchAsync(range.address(), range.bytes(), to, stream)
        })
        .map_err(as_input_error(NOT_MANAGED))
    }

    /// Says whose work will use a whole managed buffer from here on. It is ordered as a write.
    /// A device without concurrent managed access then moves the buffer only for that work.
    ///
    /// # Safety
    /// On such a device, no other work uses the buffer until it is attached anew.
    pub unsafe fn attach_managed<T: Pod>(
        &self,
        buffer: &mut ManagedBuffer<T>,
        attachment: Attachment,
    ) -> Result<()> {
        self.forbid_in_capture("attaching managed memory", "attach it before the capture")?;
        self.attach_resource(buffer.resource(), attachment)
    }

    fn attach_resource(&self, resource: &Arc<Resource>, attachment: Attachment) -> Result<()> {
        let block = resource.block();
        if block.bytes == 0 {
            return Ok(());
        }
        if block.bytes != resource.whole().block().bytes {
            let message = "a part of a managed buffer cannot be attached; allocate it by itself";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let flags = match attachment {
            Attachment::Global => CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL,
            Attachment::Stream => CUmemAttach_flags::CU_MEM_ATTACH_SINGLE,
            Attachment::Host => CUmemAttach_flags::CU_MEM_ATTACH_HOST,
        };
        // SAFETY: the block is a whole managed allocation, which the use keeps alive.
        self.submit(&[Use { resource, access: Access::Write }], |driver, stream| unsafe {
            driver.cuStreamAttachMemAsync(stream, block.address, 0, flags.0)
        })
    }
}

/// Gives a buffer back to the devices, whether or not the host's closure panicked.
/// It keeps the attaching stream alive, as an attachment can end with its stream.
struct Reattach<'a>(Stream, &'a Arc<Resource>);

impl Drop for Reattach<'_> {
    fn drop(&mut self) {
        retry(|| self.0.attach_resource(self.1, Attachment::Global));
    }
}

impl<T: Pod> ManagedBuffer<T> {
    /// Blocks until the GPU has finished with the buffer, and lends its elements to `work`.
    ///
    /// Unlike [`Buffer::write`], it also works without concurrent managed access, as on Windows
    /// and WSL. There the buffer is attached to the host meanwhile and to every stream afterwards,
    /// so it must not be a part of a split buffer.
    pub fn with_host<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let resource = self.resource();
        // The view is counted until the buffer is attached again, which keeps replays out.
        let _open = HostViewCount::new(Use { resource, access: Access::Write })?;
        let mut _reattach = None;
        if excludes_host(resource) {
            let stream = resource.context().new_stream()?;
            stream.attach_resource(resource, Attachment::Host)?;
            _reattach.insert(Reattach(stream, resource)).0.synchronize()?;
        }
        // SAFETY: the host may touch the memory until `work` returns. Earlier uses are done, and
        // the unique borrow of `self` keeps out new ones.
        Ok(work(unsafe { &mut *elements_at(self.address(), self.len()) }))
    }
}

impl super::buffer::Sealed for crate::kind::Managed {
    fn require_host_access(resource: &Resource) -> Result<()> {
        require_host_access(resource)
    }
}
