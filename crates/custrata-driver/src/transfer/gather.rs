//! The kernel that carries out a batch of small copies between pinned and device memory.
//!
//! A copy engine has a fixed cost for each copy, which at 4 KiB leaves the PCIe link nine tenths
//! idle. A kernel reads or writes pinned memory in place, and has no such cost.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock};

use custrata_sys::{
    CUdevice_attribute, CUfunc_st, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig,
    CUmemorytype, CUmod_st, CUpointer_attribute, CUstream, CallError,
};

use super::table_upload::{WORDS_PER_UPLOAD, write_words};
use crate::base::handle::Raw;
use crate::base::sync::{AtomicBool, Ordering};
use crate::core::extensions::{Extension, Teardown};
use crate::core::tracking::Resource;
use crate::{Context, Driver, ErrorKind, Result, Stream};

const PTX: &str = concat!(include_str!("gather.ptx"), "\0");

/// Downloads of this length go to the driver, whose batch then nearly fills the link too, takes no
/// SM, and runs both ways at once at twice the rate.
const LONG_DOWNLOAD: usize = 32 << 10;
/// Uploads of this length go to the driver. It takes about a microsecond of host time for each
/// copy, which only from here is small beside the copy's time on the link.
const LONG_UPLOAD: usize = 128 << 10;
/// Unaligned copies of this length go to the driver: the kernel makes them byte by byte,
/// at a quarter of its rate.
const LONG_UNALIGNED_COPY: usize = 8 << 10;
/// For fewer copies, uploading the table and launching cost more than they save.
pub(super) const FEWEST_COPIES: usize = 16;
/// A copy in the kernel's table: its source, its destination and its bytes.
pub(super) const WORDS_PER_COPY: usize = 3;
/// The bytes that one warp has in flight.
const BYTES_PER_WARP: u64 = 4 << 10;
const WARPS_PER_BLOCK: u32 = 8;
/// Enough blocks to fill the link. The other SMs are left to the program's own kernels.
const MOST_BLOCKS: u32 = 16;

/// Whether the kernel makes a copy between these addresses faster than the driver.
#[inline]
pub(super) fn kernel_is_faster(from: u64, to: u64, bytes: usize, target: Side) -> bool {
    bytes
        < match target {
            _ if !(from ^ to).is_multiple_of(4) => LONG_UNALIGNED_COPY,
            Side::Device => LONG_UPLOAD,
            Side::Host => LONG_DOWNLOAD,
        }
}

/// A context's copy of the kernel.
#[derive(Default)]
struct Gather {
    requested: AtomicBool,
    kernel: OnceLock<GatherKernel>,
}

/// Bare handles, as a `Function` would keep its own context alive.
pub(super) struct GatherKernel {
    module: Raw<CUmod_st>,
    function: Raw<CUfunc_st>,
    priority: i32,
}

impl Extension for Gather {
    unsafe fn free(&mut self, teardown: &Teardown<'_>) {
        if let Some(kernel) = self.kernel.take() {
            // SAFETY: the context is current, and by the caller's promise its launches are done.
            teardown(&|driver| unsafe { driver.cuModuleUnload(kernel.module.get()) });
        }
    }
}

impl Context {
    /// Loads the gather kernel now, for a caller that is starting up. Loading waits for running
    /// kernels, and meanwhile the driver holds up every thread's launches.
    #[doc(hidden)]
    pub fn prepare_batches(&self) {
        if !self.extension::<Gather>().requested.swap(true, Ordering::Relaxed) {
            self.load_gather_kernel();
        }
    }

    fn load_gather_kernel(&self) {
        match GatherKernel::load(self) {
            Ok(kernel) => _ = self.extension::<Gather>().kernel.set(kernel),
            Err(error) => {
                tracing::debug!(%error, "small copies stay with the driver");
                let is_transient = error.kind() == ErrorKind::OutOfMemory;
                self.extension::<Gather>().requested.store(!is_transient, Ordering::Relaxed);
            }
        }
    }
}

impl Stream {
    /// The kernel, or `None` until it is loaded. The first call starts the load in the background,
    /// because loading waits for running work, and that work may be waiting for the caller.
    pub(super) fn gather_kernel(&self) -> Option<&GatherKernel> {
        let (context, Gather { requested, kernel }) = (self.context(), self.context().extension());
        if kernel.get().is_none() && !requested.swap(true, Ordering::Relaxed) {
            context.defer_between_captures(self.now().into(), Context::load_gather_kernel);
            return None;
        }
        kernel.get()
    }
}

impl GatherKernel {
    fn load(context: &Context) -> Result<Self> {
        let priority = *context.stream_priorities()?.start();
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the text is terminated, and the output is a live local.
        context.call_relaxed(|driver| unsafe {
            let none = ptr::null_mut();
            driver.cuModuleLoadDataEx(&raw mut module, PTX.as_ptr().cast(), 0, none, none.cast())
        })?;
        // SAFETY: the module is loaded, and the output is a live local.
        let found = context.call_relaxed(|driver| unsafe {
            driver.cuModuleGetFunction(&raw mut function, module, c"custrata_copy_batch".as_ptr())
        });
        if let Err(error) = found {
            // SAFETY: nothing has used the module.
            context.destroy_now(|driver| unsafe { driver.cuModuleUnload(module) });
            return Err(error);
        }
        Ok(Self { module: Raw::new(module), function: Raw::new(function), priority })
    }

    /// Queues the copies, in as many launches as their table needs uploads.
    ///
    /// # Safety
    /// The stream is of the kernel's context, which is current. `copies` come from
    /// [`Stream::with_upload_source`]. Their
    /// ranges, and the [`WORDS_PER_UPLOAD`] at `table`, are valid for kernels until the work is
    /// done. No copy depends on another, and [`kernel_is_faster`] holds for each.
    pub(super) unsafe fn submit(
        &self,
        driver: &Driver,
        stream: CUstream,
        copies: &[u64],
        mut table: u64,
    ) -> Result<(), CallError> {
        for copies in
            copies.as_chunks::<WORDS_PER_COPY>().0.chunks(WORDS_PER_UPLOAD / WORDS_PER_COPY)
        {
            let mut count = copies.len() as u32;
            let mean = copies.iter().map(|[_, _, bytes]| bytes).sum::<u64>() / u64::from(count);
            let mut parts = mean.div_ceil(BYTES_PER_WARP) as u32;
            // With high priority, the copy's blocks start before a large kernel's remaining ones.
            let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY;
            let mut urgent = CUlaunchAttribute { id, ..Default::default() };
            urgent.value.priority = self.priority;
            let config = CUlaunchConfig {
                gridDimX: (count * parts).div_ceil(WARPS_PER_BLOCK).min(MOST_BLOCKS),
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: WARPS_PER_BLOCK * 32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: stream,
                attrs: &raw mut urgent,
                numAttrs: 1,
            };
            let mut arguments: [*mut c_void; 3] =
                [(&raw mut table).cast(), (&raw mut count).cast(), (&raw mut parts).cast()];
            // SAFETY: by the caller's promise; the arguments are those of `gather.cu`.
            unsafe {
                write_words(driver, stream, copies.as_flattened(), table)?;
                let (function, extra) = (self.function.get(), ptr::null_mut());
                driver.cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), extra)?;
            }
        }
        Ok(())
    }
}

/// An end of the PCIe link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Device,
    Host,
}

/// Finds whether resources are in device or pinned memory. All of an owner's blocks are of one
/// kind, so consecutive resources of one owner cost one driver query.
pub(super) struct SideLookup<'a> {
    context: &'a Context,
    /// The last owner that was queried, and the result.
    known: Option<(*const (), Option<Side>)>,
}

impl<'a> SideLookup<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self { context, known: None }
    }

    /// `None` unless kernels can access the resource at its block's `device_address`, in the
    /// device's own memory or in pinned memory.
    #[inline]
    pub(super) fn side_of(&mut self, resource: &Resource) -> Option<Side> {
        let owner = Arc::as_ptr(resource.owner()).cast();
        match self.known {
            Some((known, side)) if known == owner => side,
            _ => self.known.insert((owner, self.query(resource))).1,
        }
    }

    fn query(&self, resource: &Resource) -> Option<Side> {
        let block = resource.block();
        let (mut kind, mut is_managed, mut for_kernels) = (CUmemorytype(0), 0_u32, 0_u64);
        let mut attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let mut outputs: [*mut c_void; 3] =
            [(&raw mut kind).cast(), (&raw mut is_managed).cast(), (&raw mut for_kernels).cast()];
        // SAFETY: each attribute has an output of its type.
        let queried = self.context.call(|driver| unsafe {
            let (attributes, outputs) = (attributes.as_mut_ptr(), outputs.as_mut_ptr());
            driver.cuPointerGetAttributes(3, attributes, outputs, block.address)
        });
        if queried.is_err() || is_managed != 0 || for_kernels != block.device_address {
            return None;
        }
        let is_own = resource.belongs_to(self.context);
        // Without this attribute, `device_address` is valid only in the context that pinned it.
        let has_one_address = |context: &Context| {
            let same =
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
            context.device().raw_attribute(same).is_ok_and(|value| value != 0)
        };
        match kind {
            CUmemorytype::CU_MEMORYTYPE_DEVICE if is_own => Some(Side::Device),
            CUmemorytype::CU_MEMORYTYPE_HOST
                if is_own
                    || [self.context, resource.context()].into_iter().all(has_one_address) =>
            {
                Some(Side::Host)
            }
            _ => None,
        }
    }
}
