//! Modules and their variables.

mod function;
pub(crate) mod link;
mod occupancy;
mod tensor_map;

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUdeviceptr, CUfunction, CUjit_option, CUmodule, CUresult};

pub(crate) use self::function::Function;
use self::link::Jit;
use crate::entry::Out;
use crate::handles::{Handle, opaque};
use crate::image::{self, Variable};
use crate::memory::Kind;
use crate::state::{Call, State, Status, require};

const VARIABLE_ALIGNMENT: usize = 256;
/// CUDA 12 reads PTX 8, and CUDA 13 reads PTX 9.
const PTX_LAG: u32 = 4;

#[derive(Debug)]
pub(crate) struct Module {
    /// The id of the context.
    pub(crate) context: u64,
    device: usize,
    /// In [`State::now`].
    loaded_at: u64,
    functions: HashMap<Arc<str>, Handle>,
    variables: HashMap<String, Variable>,
    /// Of the variables asked for so far, as compilers declare dozens that nothing uses.
    addresses: HashMap<String, u64>,
}

impl State {
    fn compute_capability(&self, device: usize) -> usize {
        use CUdevice_attribute as A;
        let get = |attribute| self.devices[device].attribute(attribute);
        10 * get(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + get(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    }

    /// The address and the size of a variable.
    pub(crate) fn global(&mut self, handle: Handle, name: &str) -> Status<(u64, usize)> {
        let module = self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        let variable = module.variables.get(name).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        if let Some(&address) = module.addresses.get(name) {
            return Ok((address, variable.bytes));
        }
        let (Variable { bytes, initial, .. }, &Module { context, device, loaded_at, .. }) =
            (variable.clone(), module);
        let mut physical = self.device_memory(device, bytes)?;
        physical.initialise(&initial);
        let address = self.memory.take_addresses(bytes, VARIABLE_ALIGNMENT)?;
        self.add_region(address, Kind::Plain, Arc::new(physical), Some(context));
        self.memory.regions.entry(address).and_modify(|region| region.born_at = loaded_at);
        if let Some(module) = self.modules.get_mut(handle) {
            module.addresses.insert(name.into(), address);
        }
        Ok((address, bytes))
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
        if code.ptx_major > self.shared.version.major().saturating_sub(PTX_LAG) {
            return Err(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
        }
        // Loading waits for running work, as on the hardware.
        self.drain_context(context)?;
        let variables = code.variables.iter().map(|it| (it.name.clone(), it.clone())).collect();
        let (loaded_at, functions, addresses) = (self.now, HashMap::new(), HashMap::new());
        let module = Module { context, device, loaded_at, functions, variables, addresses };
        let handle = self.modules.insert(module);
        let functions = self.add_functions((handle, context, device), code, &jit);
        self.module(opaque(handle))?.functions = functions;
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
        module.functions.into_values().for_each(|function| _ = self.functions.remove(function));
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
        let function = self.module(module)?.functions.get(&*name);
        out.set(opaque(*function.ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?))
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
        let found = self.global(module.addr(), &name)?;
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
