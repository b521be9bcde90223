//! Loaded GPU code.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;
use std::{fmt, ptr};

use custrata_sys::{CUfunc_st, CUfunction, CUfunction_attribute, CUmodule, CUresult};

use crate::plumbing::sync::{AtomicUsize, Mutex, Ordering};
use crate::tracking::{Block, Owner, Pending, Raw, Resource};
use crate::{Context, Error, ErrorKind, Result};

/// GPU code loaded into a context. Clones are cheap. It is unloaded once its functions are
/// dropped and their launches done.
#[derive(Clone, Debug)]
pub struct Module(Arc<ModuleInner>);

#[derive(Debug)]
struct ModuleInner {
    resource: Arc<Resource>,
    /// One entry for each kernel, so that all its handles share one shared-memory opt-in.
    functions: Mutex<HashMap<String, Function>>,
}

/// A kernel. Clones are cheap.
#[derive(Clone)]
pub struct Function(pub(super) Arc<FunctionInner>);

pub(super) struct FunctionInner {
    pub(super) module: Arc<Resource>,
    raw: Raw<CUfunc_st>,
    name: String,
    /// `None` before CUDA 12.4, whose driver cannot tell.
    pub(super) parameter_sizes: Option<Box<[usize]>>,
    pub(super) max_threads: u32,
    pub(super) static_shared_bytes: usize,
    /// The driver's limit, which only ever rises, under the lock.
    pub(super) max_dynamic_shared_bytes: AtomicUsize,
    raising: Mutex<()>,
}

struct Unloader(Context);

// SAFETY: a module is unloaded only after its launches, and only its own context reaches it.
unsafe impl Owner for Unloader {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the token is a loaded module, whose launches are done by then.
        self.0
            .destroy_after(pending, move |driver| unsafe { driver.cuModuleUnload(handle(&block)) });
    }
}

fn handle(block: &Block) -> CUmodule {
    ptr::with_exposed_provenance_mut(block.token as usize)
}

impl Context {
    /// Loads PTX, a cubin or a fatbin. The driver makes this wait for running kernels.
    ///
    /// # Safety
    /// A binary image must be whole and well formed, as the driver trusts the sizes in it.
    pub unsafe fn load_module(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        // The driver takes no length, so text has to end in NUL.
        let image = [image.as_ref(), &[0]].concat();
        let mut raw = ptr::null_mut();
        // SAFETY: the image is terminated, and the caller vouches for the rest.
        self.call_relaxed(|driver| unsafe {
            driver.cuModuleLoadData(&raw mut raw, image.as_ptr().cast())
        })?;
        let block = Block::new(0, 0, raw.expose_provenance() as u64);
        // SAFETY: the module was just loaded, and is unused.
        let resource =
            unsafe { Resource::new(Arc::new(Unloader(self.clone())), block, Pending::new()) };
        Ok(Module(Arc::new(ModuleInner { resource, functions: Mutex::default() })))
    }
}

impl Module {
    /// The context that it is loaded into.
    pub fn context(&self) -> &Context {
        self.0.resource.context()
    }

    /// The kernel with this name, which is mangled unless it is declared `extern "C"`.
    pub fn function(&self, name: &str) -> Result<Function> {
        if let Some(known) = self.0.functions.lock().get(name) {
            return Ok(known.clone());
        }
        let not_found = || {
            let message = format!(
                "the module has no kernel {name:?}; declare it `extern \"C\"`, or give its mangled name"
            );
            Error::new(ErrorKind::NotFound, message)
        };
        let c_name = CString::new(name).map_err(|_| not_found())?;
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, and both pointers are to live locals.
        let found = self.context().call_relaxed(|driver| unsafe {
            driver.cuModuleGetFunction(
                &raw mut raw,
                handle(self.0.resource.block()),
                c_name.as_ptr(),
            )
        });
        found.map_err(|error| match error.status() {
            Some(CUresult::CUDA_ERROR_NOT_FOUND) => not_found(),
            _ => error,
        })?;
        // SAFETY: the function is this module's.
        let function = unsafe { Function::describe(&self.0.resource, raw, name) }?;
        Ok(self.0.functions.lock().entry(name.to_owned()).or_insert(function).clone())
    }
}

impl Function {
    /// # Safety
    /// `raw` is a function that `module` keeps alive.
    unsafe fn describe(module: &Arc<Resource>, raw: CUfunction, name: &str) -> Result<Self> {
        use CUfunction_attribute as A;
        module.context().call(|driver| {
            let attribute = |attribute| {
                let mut value = 0;
                // SAFETY: the function is alive, and the pointer is to a live local.
                unsafe { driver.cuFuncGetAttribute(&raw mut value, attribute, raw) }
                    .map(|()| value as usize)
            };
            // The driver has no count of parameters; it refuses the first index past the end.
            let mut sizes = Vec::new();
            let parameter_sizes = loop {
                let (mut offset, mut size) = (0, 0);
                // SAFETY: the function is alive, and the pointers are to live locals.
                match unsafe {
                    driver.cuFuncGetParamInfo(raw, sizes.len(), &raw mut offset, &raw mut size)
                } {
                    Ok(()) => sizes.push(size),
                    Err(error) if error.is_missing() => break None,
                    Err(error) if error.status() == CUresult::CUDA_ERROR_INVALID_VALUE => {
                        break Some(sizes.into());
                    }
                    Err(error) => return Err(error),
                }
            };
            Ok(Self(Arc::new(FunctionInner {
                module: module.clone(),
                raw: Raw::new(raw),
                name: name.to_owned(),
                parameter_sizes,
                max_threads: attribute(A::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32,
                static_shared_bytes: attribute(A::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
                max_dynamic_shared_bytes: attribute(
                    A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                )?
                .into(),
                raising: Mutex::new(()),
            })))
        })
    }

    /// The name that it was found by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The context that it is loaded into.
    pub fn context(&self) -> &Context {
        self.0.module.context()
    }

    /// The driver's handle, which is valid while `self` lives.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.0.raw.get()
    }

    /// Raises the limit on dynamic shared memory to `bytes`, which the device has.
    pub(super) fn allow_shared_bytes(&self, bytes: usize) -> Result<()> {
        let _raising = self.0.raising.lock();
        if bytes > self.0.max_dynamic_shared_bytes.load(Ordering::Acquire) {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is alive.
            self.context().call(|driver| unsafe {
                driver.cuFuncSetAttribute(self.as_raw(), limit, bytes as i32)
            })?;
            self.0.max_dynamic_shared_bytes.store(bytes, Ordering::Release);
        }
        Ok(())
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?})", self.name())
    }
}
