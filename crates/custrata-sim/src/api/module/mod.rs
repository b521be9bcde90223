//! Modules and their functions.

pub(crate) mod link;

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUfunction, CUfunction_attribute, CUmodule, CUresult};

use crate::entry::Out;
use crate::handles::{Handle, opaque};
use crate::ptx::{self, Signature};
use crate::state::{Call, Status, require};

/// PTX does not say how many registers a kernel gets.
const REGISTERS: usize = 32;

#[derive(Debug)]
pub(crate) struct Module {
    /// The id of the context.
    pub(crate) context: u64,
    functions: HashMap<Arc<str>, Handle>,
}

#[derive(Clone, Debug)]
pub(crate) struct Function {
    /// The id of the context.
    pub(crate) context: u64,
    pub(crate) device: usize,
    pub(crate) signature: Arc<Signature>,
    pub(crate) max_threads: usize,
    pub(crate) max_dynamic_shared_bytes: usize,
}

impl Call<'_> {
    pub(crate) fn function(&mut self, handle: CUfunction) -> Status<Function> {
        let function = self.functions.get(handle.addr()).cloned();
        let function = function.ok_or_else(|| self.stale("a function"))?;
        self.check_fault(function.context)?;
        Ok(function)
    }

    pub(crate) unsafe fn cuModuleLoadData(
        &mut self,
        out: Out<CUmodule>,
        image: *const c_void,
    ) -> Status {
        use CUdevice_attribute as A;
        let (context, ordinal) = self.current().map(|context| (context.id, context.device))?;
        require(!image.is_null())?;
        out.set(opaque(0))?;
        // SAFETY: PTX ends in NUL, and the headers of binary images contain one.
        let text = unsafe { CStr::from_ptr(image.cast()) }.to_string_lossy();
        let ptx = ptx::parse(&text).ok_or(match text.contains(".version") {
            true => CUresult::CUDA_ERROR_INVALID_PTX,
            false => CUresult::CUDA_ERROR_INVALID_IMAGE,
        })?;
        let [major, minor, threads, shared] = [
            A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        ]
        .map(|attribute| self.devices[ordinal].attribute(attribute));
        if ptx.target > 10 * major + minor {
            return Err(CUresult::CUDA_ERROR_INVALID_PTX);
        }
        // Loading waits for running work, as on the hardware.
        self.drain_context(context)?;
        let functions = ptx.kernels.into_iter().map(|signature| {
            let function = Function {
                context,
                device: ordinal,
                max_threads: signature.max_threads.unwrap_or(threads).min(threads),
                max_dynamic_shared_bytes: shared.saturating_sub(signature.static_shared_bytes),
                signature: Arc::new(signature),
            };
            (function.signature.name.clone(), self.functions.insert(function))
        });
        let module = Module { context, functions: functions.collect() };
        out.set(opaque(self.modules.insert(module)))
    }

    pub(crate) fn cuModuleUnload(&mut self, handle: CUmodule) -> Status {
        let context = self.modules.get(handle.addr()).map(|module| module.context);
        let context = context.ok_or_else(|| self.stale("a module"))?;
        self.require_current(context, "a module")?;
        self.drain_context(context)?;
        let module = self.modules.remove(handle.addr()).ok_or_else(|| self.stale("a module"))?;
        module.functions.into_values().for_each(|function| _ = self.functions.remove(function));
        Ok(())
    }

    pub(crate) unsafe fn cuModuleGetFunction(
        &mut self,
        out: Out<CUfunction>,
        module: CUmodule,
        name: *const c_char,
    ) -> Status {
        require(!name.is_null())?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let Some(module) = self.modules.get(module.addr()) else {
            return Err(self.stale("a module"));
        };
        self.check_fault(module.context)?;
        out.set(opaque(*module.functions.get(&*name).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?))
    }

    pub(crate) fn cuFuncGetParamInfo(
        &mut self,
        function: CUfunction,
        index: usize,
        offset: Out<usize>,
        size: Out<usize>,
    ) -> Status {
        let parameter = self.function(function)?.signature.parameters.get(index).copied();
        let parameter = parameter.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        size.set_if_wanted(parameter.1);
        offset.set(parameter.0)
    }

    pub(crate) fn cuFuncGetAttribute(
        &mut self,
        out: Out<c_int>,
        attribute: CUfunction_attribute,
        function: CUfunction,
    ) -> Status {
        use CUfunction_attribute as A;
        let function = self.function(function)?;
        out.set(match attribute {
            A::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => function.max_threads,
            A::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => function.signature.static_shared_bytes,
            A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_dynamic_shared_bytes,
            A::CU_FUNC_ATTRIBUTE_NUM_REGS => REGISTERS,
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        } as c_int)
    }

    pub(crate) fn cuFuncSetAttribute(
        &mut self,
        handle: CUfunction,
        attribute: CUfunction_attribute,
        value: c_int,
    ) -> Status {
        let function = self.function(handle)?;
        require(
            attribute == CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        )?;
        let limit = self.devices[function.device]
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
        require(value >= 0 && value as usize + function.signature.static_shared_bytes <= limit)?;
        if let Some(function) = self.functions.get_mut(handle.addr()) {
            function.max_dynamic_shared_bytes = value as usize;
        }
        Ok(())
    }
}
