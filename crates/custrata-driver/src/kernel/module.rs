//! Loaded GPU code.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

use custrata_sys::{CUmodule, CUresult, CallError};

use super::image::{Image, Signatures};
use super::jit::JitArguments;
use crate::base::sync::Mutex;
use crate::core::tracking::{Block, Owner, Pending, Resource};
use crate::{Context, Driver, Error, ErrorKind, Function, JitOptions, Result};

/// GPU code loaded into a context. Clones are cheap. It is unloaded once its functions and
/// globals are dropped and their work is done.
#[derive(Clone)]
pub struct Module(pub(super) Arc<ModuleInner>);

pub(super) struct ModuleInner {
    pub(super) resource: Arc<Resource>,
    log: String,
    /// C++ names, each with its symbol.
    symbols: Arc<[(String, String)]>,
    /// The number of each kernel's parameters, and their sizes for a driver that cannot report
    /// them.
    signatures: Option<Signatures>,
    /// By symbol, so that all of a kernel's handles share one shared-memory opt-in.
    functions: Mutex<HashMap<String, Function>>,
    /// By address.
    pub(super) variables: Mutex<HashMap<u64, Variable>>,
}

/// What a module keeps of a variable, so that one handle's uses order those of the next.
pub(super) struct Variable {
    pub(super) resource: Arc<Resource>,
    pub(super) lease: Weak<()>,
}

struct ModuleOwner(Context);

// SAFETY: a module is unloaded only after its launches, and only its own context reaches it.
unsafe impl Owner for ModuleOwner {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        let unload = move |context: &Context| {
            // SAFETY: the token is a loaded module, whose launches are done by then.
            context.destroy_now(|driver| unsafe { driver.cuModuleUnload(handle(&block)) });
        };
        // Tools such as compute-sanitizer synchronize the context to unload a module.
        self.0.defer_between_captures(pending, unload);
    }
}

fn handle(block: &Block) -> CUmodule {
    ptr::with_exposed_provenance_mut(block.token as usize)
}

impl Context {
    /// Loads PTX, a cubin or a fatbin. The driver makes this wait for running kernels.
    ///
    /// # Errors
    /// Where the code is at fault, the detail is a [`CompileError`](crate::CompileError) with the
    /// compiler's log.
    ///
    /// # Safety
    /// A binary image must be well formed, as the driver trusts the sizes in it.
    pub unsafe fn load_module(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        // SAFETY: by the caller's promise.
        unsafe { self.load_module_with(image, &JitOptions::new()) }
    }

    /// As [`Context::load_module`], with options for compiling PTX.
    ///
    /// # Safety
    /// As for [`Context::load_module`].
    pub unsafe fn load_module_with(
        &self,
        image: impl AsRef<[u8]>,
        options: &JitOptions,
    ) -> Result<Module> {
        // SAFETY: by the caller's promise.
        unsafe { Module::load(self, image.as_ref(), options, Arc::default()) }
    }
}

impl Module {
    /// # Safety
    /// As for [`Context::load_module`].
    pub(super) unsafe fn load(
        context: &Context,
        image: &[u8],
        options: &JitOptions,
        symbols: Arc<[(String, String)]>,
    ) -> Result<Self> {
        let (image, mut jit) =
            (Image::new("the module's image", image)?, JitArguments::new(options)?);
        let ((count, keys, values), mut raw) = (jit.as_raw(), ptr::null_mut());
        // SAFETY: text is terminated, `jit` is alive, and the caller vouches for the rest.
        let loaded = context.call_relaxed(|driver| unsafe {
            let image = image.bytes.as_ptr().cast();
            driver.cuModuleLoadDataEx(&raw mut raw, image, count, keys, values)
        });
        loaded.map_err(|error| jit.explain("load the module", error))?;
        let block = Block::new(0, 0, raw.expose_provenance() as u64);
        let owner = Arc::new(ModuleOwner(context.clone()));
        Ok(Self(Arc::new(ModuleInner {
            // SAFETY: the module was just loaded, and is unused.
            resource: unsafe { Resource::new(owner, block, Pending::new()) },
            log: jit.log(),
            symbols,
            signatures: image.signatures(),
            functions: Mutex::default(),
            variables: Mutex::default(),
        })))
    }

    /// The context that it is loaded into.
    pub fn context(&self) -> &Context {
        self.0.resource.context()
    }

    /// What the driver said while it compiled the code: nothing, if it had it in its cache.
    pub fn log(&self) -> &str {
        &self.0.log
    }

    /// The driver's handle, which is valid while `self` lives.
    pub fn as_raw(&self) -> CUmodule {
        handle(self.0.resource.block())
    }

    /// The kernel with this name, which is mangled unless it is declared `extern "C"`.
    pub fn function(&self, name: &str) -> Result<Function> {
        let symbol = self.symbol(name);
        if let Some(known) = self.0.functions.lock().get(symbol) {
            return Ok(known.clone());
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, the symbol is a C string, and the output is a live local.
        self.look_up("kernel", name, |driver, symbol| unsafe {
            driver.cuModuleGetFunction(&raw mut raw, self.as_raw(), symbol)
        })?;
        let declared = self.0.signatures.as_ref().and_then(|all| all.parameter_sizes(symbol));
        // SAFETY: the function is this module's.
        let function = unsafe { Function::describe(&self.0.resource, raw, name, declared) }?;
        Ok(self.0.functions.lock().entry(symbol.to_owned()).or_insert(function).clone())
    }

    fn symbol<'a>(&'a self, name: &'a str) -> &'a str {
        let known = self.0.symbols.iter().find(|(known, _)| known == name);
        known.map_or(name, |(_, symbol)| symbol)
    }

    /// Calls `find` with the symbol of a name, and explains a "not found".
    pub(super) fn look_up(
        &self,
        what: &str,
        name: &str,
        find: impl FnOnce(&Driver, *const c_char) -> Result<(), CallError>,
    ) -> Result<()> {
        let not_found = || {
            let message = format!(
                "the module has no {what} {name:?}; declare it `extern \"C\"`, or give its mangled name"
            );
            Error::new(ErrorKind::NotFound, message)
        };
        // The driver reports an empty name as a bad argument, and not as missing.
        let symbol = CString::new(self.symbol(name)).ok().filter(|symbol| !symbol.is_empty());
        let symbol = symbol.ok_or_else(not_found)?;
        let found = self.context().call_relaxed(|driver| find(driver, symbol.as_ptr()));
        found.map_err(|error| match error.status() {
            Some(CUresult::CUDA_ERROR_NOT_FOUND) => not_found(),
            _ => error,
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({:p} in {:?})", self.as_raw(), self.context())
    }
}
