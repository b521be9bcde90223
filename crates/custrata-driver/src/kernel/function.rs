//! Kernels, and their attributes.

use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;
use std::{fmt, ptr};

use custrata_sys::{
    CUfunc_cache, CUfunc_st, CUfunction, CUfunction_attribute as Attribute, CUresult, CallError,
};

use super::occupancy::{best_block_size, blocks_per_sm};
use crate::base::handle::Raw;
use crate::base::sync::{AtomicUsize, Mutex, Ordering};
use crate::core::observe::LaunchedKernel;
use crate::core::tracking::Resource;
use crate::{CachePreference, Context, DeviceBuffer, Driver, Error, ErrorKind, Result};

/// A kernel. Clones are cheap.
#[derive(Clone)]
pub struct Function(pub(super) Arc<FunctionInner>);

pub(super) struct FunctionInner {
    pub(super) module: Arc<Resource>,
    raw: Raw<CUfunc_st>,
    name: String,
    /// `None` for a binary image before CUDA 12.4, whose driver cannot tell.
    pub(super) parameter_sizes: Option<Box<[usize]>>,
    pub(super) attributes: FunctionAttributes,
    pub(super) block_size: u32,
    /// Whether it was compiled to run only in clusters.
    pub(super) needs_cluster: bool,
    /// A lower bound of the driver's limit. We only ever raise that limit, under `raising`.
    max_dynamic_shared_bytes: AtomicUsize,
    raising: Mutex<()>,
}

/// What the compiler decided about a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct FunctionAttributes {
    /// The largest block, given its registers and its `__launch_bounds__`.
    pub max_threads_per_block: u32,
    /// Registers of each thread.
    pub registers: u32,
    /// Shared memory of each block, without what a launch adds.
    pub static_shared_bytes: usize,
    /// The module's `__constant__` memory.
    pub constant_bytes: usize,
    /// Local memory of each thread, for its arrays and spilled registers.
    pub local_bytes: usize,
    /// The compute capability that its PTX was made for, as `10 * major + minor`.
    pub ptx_target: u32,
    /// The compute capability that its machine code was made for, in the same form.
    pub binary_target: u32,
    /// The blocks of a cluster, if `__cluster_dims__` fixed them.
    pub cluster: Option<[u32; 3]>,
}

/// # Safety
/// The function is alive, and its context is current.
unsafe fn attribute(driver: &Driver, raw: CUfunction, which: Attribute) -> Result<u32, CallError> {
    let mut value = 0;
    // SAFETY: by the caller's promise; the output is a live local.
    unsafe { driver.cuFuncGetAttribute(&raw mut value, which, raw) }.map(|()| value as u32)
}

/// # Safety
/// As for [`attribute`].
unsafe fn parameter_sizes(
    driver: &Driver,
    raw: CUfunction,
    count: Option<usize>,
) -> Result<Option<Box<[usize]>>, CallError> {
    // The driver has no count of parameters; it refuses the first index past the end. Stop at
    // `count` if that is known, as compute-sanitizer reports the refusal as an error.
    let mut sizes = Vec::new();
    while count != Some(sizes.len()) {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: by the caller's promise; the outputs are live locals.
        match unsafe { driver.cuFuncGetParamInfo(raw, sizes.len(), &raw mut offset, &raw mut size) }
        {
            Ok(()) => sizes.push(size),
            Err(error) if error.is_missing() => return Ok(None),
            Err(error) if error.status() == CUresult::CUDA_ERROR_INVALID_VALUE => break,
            Err(error) => return Err(error),
        }
    }
    Ok(Some(sizes.into()))
}

impl Function {
    /// `declared` stands in for the sizes of the parameters where the driver cannot tell them.
    ///
    /// # Safety
    /// `raw` is a function that `module` keeps alive.
    pub(super) unsafe fn describe(
        module: &Arc<Resource>,
        raw: CUfunction,
        name: &str,
        declared: Option<Box<[usize]>>,
    ) -> Result<Self> {
        let has_clusters = module.context().device().0.limits.has_clusters;
        module.context().call_relaxed(|driver| {
            // SAFETY: the function is alive, and its context is current.
            let get = |which| unsafe { attribute(driver, raw, which) };
            let get_of_cluster = |which| if has_clusters { get(which) } else { Ok(0) };
            let cluster = [
                get_of_cluster(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)?,
                get_of_cluster(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?,
                get_of_cluster(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?,
            ];
            let attributes = FunctionAttributes {
                max_threads_per_block: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
                registers: get(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
                static_shared_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)? as usize,
                constant_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES)? as usize,
                local_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize,
                ptx_target: get(Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION)?,
                binary_target: get(Attribute::CU_FUNC_ATTRIBUTE_BINARY_VERSION)?,
                cluster: (cluster != [0; 3]).then(|| cluster.map(|blocks| blocks.max(1))),
            };
            let dynamic = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
            let must_be_set =
                get_of_cluster(Attribute::CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET)?;
            // SAFETY: as above.
            let (parameter_sizes, block_size) = unsafe {
                let most = attributes.max_threads_per_block;
                let count = declared.as_ref().map(|sizes| sizes.len());
                (parameter_sizes(driver, raw, count)?, best_block_size(driver, raw, most)?)
            };
            Ok(Self(Arc::new(FunctionInner {
                module: module.clone(),
                raw: Raw::new(raw),
                name: name.to_owned(),
                parameter_sizes: parameter_sizes.or(declared),
                attributes,
                block_size,
                needs_cluster: attributes.cluster.is_some() || must_be_set != 0,
                max_dynamic_shared_bytes: AtomicUsize::new(dynamic as usize),
                raising: Mutex::new(()),
            })))
        })
    }

    /// Borrows a kernel that another library loaded. `owner` is dropped on a background thread
    /// once the function's clones are dropped and its launches are done; pass `()` for none.
    ///
    /// # Safety
    /// `raw` is a function of `context` until `owner` is dropped.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUfunction,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        // SAFETY: it has no elements, and only serves to keep `owner` until its uses are done.
        let owner_buffer = unsafe { DeviceBuffer::<u8>::from_raw(context, 0, 0, owner) }?;
        let mut name = ptr::null();
        // SAFETY: the function is alive, and the output is a live local.
        let name = match context.call(|d| unsafe { d.cuFuncGetName(&raw mut name, raw) }) {
            // SAFETY: the driver's string lives as long as the function.
            Ok(()) if !name.is_null() => unsafe { CStr::from_ptr(name) }.to_string_lossy(),
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => format!("{raw:p}").into(),
        };
        // SAFETY: by the caller's promise.
        unsafe { Self::describe(owner_buffer.resource(), raw, &name, None) }
    }

    /// The name that the kernel was looked up by. A borrowed kernel has its symbol or, before CUDA
    /// 12.3, its handle.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The context that it is loaded into.
    #[inline]
    pub fn context(&self) -> &Context {
        self.0.module.context()
    }

    /// The driver's handle, which is valid while `self` lives.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.0.raw.get()
    }

    /// What the compiler decided about the kernel. This makes no driver call.
    pub fn attributes(&self) -> FunctionAttributes {
        self.0.attributes
    }

    /// The size of each parameter. Before CUDA 12.4 they are known only for code loaded as PTX.
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.parameter_sizes.as_deref()
    }

    /// The threads of a block in a launch [over elements](crate::LaunchConfig::for_elements): 256,
    /// unless another size keeps more threads on an SM. Dynamic shared memory does not change it.
    pub fn best_block_size(&self) -> u32 {
        self.0.block_size
    }

    /// How many blocks of this many threads and this much dynamic shared memory one SM runs at
    /// once. It is 0 for blocks that cannot be launched.
    pub fn blocks_per_sm(&self, threads: u32, shared_bytes: usize) -> Result<u32> {
        let fits = (1..=self.0.attributes.max_threads_per_block).contains(&threads);
        if !fits || !self.allow_shared_bytes(shared_bytes)? {
            return Ok(0);
        }
        // SAFETY: the function is alive, and its context is current.
        self.context().call(|d| unsafe { blocks_per_sm(d, self.as_raw(), threads, shared_bytes) })
    }

    /// Hints at how to divide on-chip memory for this kernel, in place of the context's hint.
    pub fn set_cache_preference(&self, preference: CachePreference) -> Result<()> {
        let preference = CUfunc_cache(preference as u32);
        // SAFETY: the function is alive.
        self.context().call(|d| unsafe { d.cuFuncSetCacheConfig(self.as_raw(), preference) })
    }

    /// Hints at the percentage of the most shared memory that an SM should set aside, the rest
    /// being L1 cache. `None` lets the driver choose.
    pub fn set_shared_carveout(&self, percent: Option<u32>) -> Result<()> {
        if let Some(percent @ 101..) = percent {
            let message = format!("a carveout is a percentage from 0 to 100, not {percent}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let value = percent.map_or(-1, |percent| percent as i32);
        self.set(Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, value)
    }

    pub(super) fn set(&self, which: Attribute, value: i32) -> Result<()> {
        // SAFETY: the function is alive.
        self.context().call(|d| unsafe { d.cuFuncSetAttribute(self.as_raw(), which, value) })
    }

    /// Opts in to this much dynamic shared memory, and says whether a block can have it.
    #[inline]
    pub(super) fn allow_shared_bytes(&self, bytes: usize) -> Result<bool> {
        if bytes <= self.0.max_dynamic_shared_bytes.load(Ordering::Acquire) {
            return Ok(true);
        }
        self.raise_shared_bytes(bytes)
    }

    #[cold]
    fn raise_shared_bytes(&self, bytes: usize) -> Result<bool> {
        let total = bytes.saturating_add(self.0.attributes.static_shared_bytes);
        if total > self.context().device().0.limits.shared_bytes {
            return Ok(false);
        }
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let _raising = self.0.raising.lock();
        // Another library may have raised it further.
        // SAFETY: the function is alive, and its context is current.
        let allowed = self.context().call(|d| unsafe { attribute(d, self.as_raw(), limit) })?;
        if bytes > allowed as usize {
            self.set(limit, bytes as i32)?;
        }
        self.0.max_dynamic_shared_bytes.store(bytes.max(allowed as usize), Ordering::Release);
        Ok(true)
    }
}

impl LaunchedKernel for Function {
    fn name(&self) -> &str {
        self.name()
    }
}

impl dyn LaunchedKernel {
    /// The function itself.
    pub fn as_function(&self) -> &Function {
        (self as &dyn Any).downcast_ref().expect("only `Function` implements the trait")
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?})", self.name())
    }
}
