//! Functions and their attributes.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUfunc_cache, CUfunction, CUfunction_attribute, CUresult};

use super::Module;
use crate::devices::Device;
use crate::entry::Out;
use crate::handles::RawHandle;
use crate::image::Signature;
use crate::interpreter;
use crate::kernel::Kernel;
use crate::state::{Call, Status, require};

/// The registers that every kernel reports, few enough never to limit occupancy. Only a compiler
/// knows the real number.
const REGISTERS: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub(crate) module: RawHandle,
    /// The id of the context.
    pub(crate) context: u64,
    pub(crate) device: usize,
    pub(crate) signature: Arc<Signature>,
    pub(crate) max_threads: usize,
    pub(crate) max_dynamic_shared_bytes: usize,
    pub(super) allows_large_clusters: bool,
    ptx: Arc<custrata_ptx::Module>,
    c_name: Arc<CStr>,
    registers: usize,
    constant_bytes: usize,
    target: usize,
    carveout: c_int,
}

impl Function {
    pub(super) fn new(
        (handle, module): (RawHandle, &Module),
        device: &Device,
        mut signature: Signature,
    ) -> Self {
        let threads =
            device.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
        let shared =
            device.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
        if let Some(kernel) = signature.ptx_kernel.and_then(|index| module.code.ptx.kernel(index)) {
            signature.static_shared_bytes = kernel.static_shared_bytes().min(i32::MAX as usize);
        }
        Self {
            module: handle,
            context: module.context,
            device: module.device,
            max_threads: signature.max_threads.unwrap_or(threads).min(threads),
            max_dynamic_shared_bytes: shared.saturating_sub(signature.static_shared_bytes),
            allows_large_clusters: false,
            ptx: module.code.ptx.clone(),
            c_name: CString::new(&*signature.name).unwrap_or_default().into(),
            registers: module.max_registers.unwrap_or(REGISTERS).min(REGISTERS),
            constant_bytes: module.constant_bytes,
            target: module.code.target,
            carveout: -1,
            signature: Arc::new(signature),
        }
    }

    /// A closure that interprets the function's PTX, if it has any.
    pub(crate) fn interpreted(&self) -> Option<Kernel> {
        let (ptx, index) = (self.ptx.clone(), self.signature.ptx_kernel?);
        Some(Arc::new(move |launch| {
            ptx.kernel(index).map_or(Ok(()), |kernel| interpreter::run(kernel, launch))
        }))
    }
}

impl Call<'_> {
    pub(crate) fn function(&mut self, handle: CUfunction) -> Status<Function> {
        let function = self.functions.get(handle.addr()).cloned();
        let function = function.ok_or_else(|| self.stale("a function"))?;
        self.check_fault(function.context)?;
        Ok(function)
    }

    pub(crate) fn cuFuncGetName(&mut self, out: Out<*const c_char>, handle: CUfunction) -> Status {
        out.set(self.function(handle)?.c_name.as_ptr())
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
        let cluster = function.signature.cluster.unwrap_or_default().map(|n| n as usize);
        out.set(match attribute {
            A::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => function.max_threads,
            A::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => function.signature.static_shared_bytes,
            A::CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES => function.constant_bytes,
            A::CU_FUNC_ATTRIBUTE_NUM_REGS => function.registers,
            A::CU_FUNC_ATTRIBUTE_PTX_VERSION => function.target,
            A::CU_FUNC_ATTRIBUTE_BINARY_VERSION => self.compute_capability(function.device),
            A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_dynamic_shared_bytes,
            A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
                return out.set(function.carveout);
            }
            A::CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET => {
                function.signature.needs_cluster.into()
            }
            A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH => cluster[0],
            A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT => cluster[1],
            A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => cluster[2],
            A::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
                function.allows_large_clusters.into()
            }
            _ => require(attribute.0 < A::CU_FUNC_ATTRIBUTE_MAX.0).map(|()| 0)?,
        } as c_int)
    }

    pub(crate) fn cuFuncSetAttribute(
        &mut self,
        handle: CUfunction,
        attribute: CUfunction_attribute,
        value: c_int,
    ) -> Status {
        use CUfunction_attribute as A;
        let mut function = self.function(handle)?;
        match attribute {
            A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let limit =
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
                let total = function.signature.static_shared_bytes.saturating_add(value as usize);
                require(total <= self.devices[function.device].attribute(limit))?;
                function.max_dynamic_shared_bytes = value as usize;
            }
            A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
                require((-1..=100).contains(&value))?;
                function.carveout = value;
            }
            A::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
                function.allows_large_clusters = value != 0;
            }
            A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
            | A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT
            | A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
                return Err(match function.signature.cluster {
                    Some(_) => CUresult::CUDA_ERROR_NOT_PERMITTED,
                    None => CUresult::CUDA_ERROR_NOT_SUPPORTED,
                });
            }
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        }
        if let Some(known) = self.functions.get_mut(handle.addr()) {
            *known = function;
        }
        Ok(())
    }

    /// The preference is only a hint, which nothing reads back.
    pub(crate) fn cuFuncSetCacheConfig(&mut self, handle: CUfunction, to: CUfunc_cache) -> Status {
        self.function(handle)?;
        require(to.0 <= CUfunc_cache::CU_FUNC_CACHE_PREFER_EQUAL.0)
    }
}
