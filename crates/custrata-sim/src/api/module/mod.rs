//! Modules and their variables.

mod function;
pub(crate) mod link;
mod occupancy;
mod tensor_map;
mod variables;

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUdeviceptr, CUfunction, CUjit_option, CUmodule, CUresult};

pub(crate) use self::function::Function;
use self::link::Jit;
use crate::ViolationKind;
use crate::entry::Out;
use crate::handles::{RawHandle, opaque};
use crate::image::{self, Code};
use crate::state::{Call, State, Status, require};

/// CUDA 12 reads PTX 8, and CUDA 13 reads PTX 9.
const PTX_LAG: u32 = 4;

#[derive(Debug)]
pub(crate) struct Module {
    /// The id of the context.
    pub(crate) context: u64,
    device: usize,
    /// The [`State::now`] of its loading.
    loaded_at: u64,
    code: Arc<Code>,
    max_registers: Option<usize>,
    constant_bytes: usize,
    /// By name, each kernel's index in [`Code::kernels`], and its handle once it has been asked
    /// for.
    kernels: HashMap<Arc<str>, (usize, Option<RawHandle>)>,
    /// By name, an index as for [`State::variable`].
    variables: HashMap<String, usize>,
    /// The addresses of the variables used so far. Compilers declare dozens that nothing uses.
    addresses: HashMap<usize, u64>,
}

impl State {
    fn compute_capability(&self, device: usize) -> usize {
        use CUdevice_attribute as A;
        let get = |attribute| self.devices[device].attribute(attribute);
        10 * get(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + get(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    }
}

impl Call<'_> {
    pub(crate) unsafe fn cuModuleLoadData(
        &mut self,
        out: Out<CUmodule>,
        image: *const c_void,
    ) -> Status {
        // SAFETY: by the caller's promise; there are no options.
        unsafe { self.cuModuleLoadDataEx(out, image, 0, ptr::null_mut(), ptr::null_mut()) }
    }

    pub(crate) unsafe fn cuModuleLoadDataEx(
        &mut self,
        out: Out<CUmodule>,
        image: *const c_void,
        count: c_uint,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> Status {
        let (context, device) = self.current().map(|context| (context.id, context.device))?;
        require(!image.is_null())?;
        out.set(opaque(0))?;
        // SAFETY: the caller gives a whole image, and that many options.
        let (image, jit) = unsafe { (image::at(image.cast()), Jit::new(count, keys, values)?) };
        let code = image::read(image, self.compute_capability(device));
        let code =
            jit.log(code.and_then(|code| code.resolved(CUresult::CUDA_ERROR_INVALID_PTX)))?;
        if code.ptx.version().0 > self.shared.version.major().saturating_sub(PTX_LAG) {
            return Err(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
        }
        // Loading waits for running work, as on the hardware.
        self.drain_context(context)?;
        let kernels =
            code.kernels.iter().enumerate().map(|(index, it)| (it.name.clone(), (index, None)));
        let constants = variables::all(&code).filter(|variable| variable.is_constant);
        let module = Module {
            context,
            device,
            loaded_at: self.now,
            max_registers: jit.max_registers,
            constant_bytes: constants.map(|it| it.bytes).fold(0, usize::saturating_add),
            kernels: kernels.collect(),
            variables: variables::by_name(&code),
            addresses: HashMap::new(),
            code: Arc::new(code),
        };
        let handle = self.modules.insert(module);
        out.set(opaque(handle))
    }

    fn module(&mut self, handle: CUmodule) -> Status<&mut Module> {
        let context = self.modules.get(handle.addr()).map(|module| module.context);
        let context = context.ok_or_else(|| self.stale("a module"))?;
        self.check_fault(context)?;
        self.modules.get_mut(handle.addr()).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)
    }

    pub(crate) fn cuModuleUnload(&mut self, handle: CUmodule) -> Status {
        let context = self.modules.get(handle.addr()).map(|module| module.context);
        let context = context.ok_or_else(|| self.stale("a module"))?;
        self.require_current(context, "a module")?;
        self.drain_context(context)?;
        let module = self.modules.remove(handle.addr()).ok_or_else(|| self.stale("a module"))?;
        let functions = module.kernels.into_values().filter_map(|(_, handle)| handle);
        functions.for_each(|function| _ = self.functions.remove(function));
        module.addresses.into_values().for_each(|address| self.remove_region(address));
        Ok(())
    }

    pub(crate) unsafe fn cuModuleGetFunction(
        &mut self,
        out: Out<CUfunction>,
        module: CUmodule,
        name: *const c_char,
    ) -> Status {
        // SAFETY: the caller gives a C string.
        let name = unsafe { symbol(name) }?;
        self.module(module)?;
        let State { modules, functions, devices, .. } = &mut **self;
        let loaded = modules.get_mut(module.addr()).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        let &(index, handle) = loaded.kernels.get(&*name).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        let handle = handle.unwrap_or_else(|| {
            let signature = loaded.code.kernels[index].clone();
            functions.insert(Function::new(
                (module.addr(), loaded),
                &devices[loaded.device],
                signature,
            ))
        });
        loaded.kernels.insert(name.into(), (index, Some(handle)));
        out.set(opaque(handle))
    }

    pub(crate) unsafe fn cuModuleGetGlobal(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: Out<usize>,
        module: CUmodule,
        name: *const c_char,
    ) -> Status {
        // SAFETY: the caller gives a C string.
        let name = unsafe { symbol(name) }?;
        self.module(module)?;
        let found = match self.global(module.addr(), &name) {
            Err(status @ CUresult::CUDA_ERROR_NOT_SUPPORTED) => {
                let why = format!(
                    "asks for `{name}`, which a cubin initialises with an address that the \
                     simulator cannot resolve; load the module as PTX"
                );
                return Err(self.refuse(ViolationKind::BadKernel, &why, status));
            }
            found => found?,
        };
        address.set_if_wanted(found.0);
        bytes.set_if_wanted(found.1);
        Ok(())
    }
}

/// # Safety
/// `name` is null or a C string.
unsafe fn symbol(name: *const c_char) -> Status<String> {
    require(!name.is_null())?;
    // SAFETY: by the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    require(!name.is_empty()).map(|()| name.into_owned())
}
