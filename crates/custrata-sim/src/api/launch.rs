//! Kernel launches.

use std::ffi::{c_uint, c_void};
use std::slice;

use custrata_sys::{CUdevice_attribute, CUfunction, CUresult, CUstream};

use crate::ViolationKind;
use crate::api::stream::Stream;
use crate::kernel::Request;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

impl Call<'_> {
    /// Checks a launch, and copies its arguments.
    ///
    /// # Safety
    /// `arguments` points to a pointer to each of the kernel's parameters.
    pub(crate) unsafe fn request(
        &mut self,
        function: CUfunction,
        (grid, block): ([u32; 3], [u32; 3]),
        shared_bytes: u32,
        arguments: *mut *mut c_void,
    ) -> Status<Request> {
        let function = self.function(function)?;
        self.require_current(function.context, "a function")?;
        let device = &self.devices[function.device];
        let fits = |extents: [u32; 3], x_limit: CUdevice_attribute| {
            let limits = (x_limit.0..).map(|id| device.attribute(CUdevice_attribute(id)));
            extents.iter().zip(limits).all(|(&n, limit)| (1..=limit).contains(&(n as usize)))
        };
        require(fits(grid, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X))?;
        require(fits(block, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X))?;
        require(block.iter().map(|&n| n as usize).product::<usize>() <= function.max_threads)?;
        require(shared_bytes as usize <= function.max_dynamic_shared_bytes)?;

        let (name, parameters) = (function.signature.name.clone(), &function.signature.parameters);
        require(parameters.is_empty() || !arguments.is_null())?;
        let arguments = parameters.iter().enumerate().map(|(index, &(_, size))| {
            // SAFETY: by the caller's promise.
            unsafe { slice::from_raw_parts(arguments.add(index).read().cast::<u8>(), size) }
                .to_vec()
        });
        let Some(kernel) = self.kernels.find(&name) else {
            let why = format!("launches `{name}`, which has no closure; use `register_kernel`");
            return Err(self.refuse(
                ViolationKind::BadKernel,
                &why,
                CUresult::CUDA_ERROR_NOT_FOUND,
            ));
        };
        Ok(Request { kernel, name, grid, block, shared_bytes, arguments: arguments.collect() })
    }

    pub(crate) fn launch(&mut self, stream: Stream, request: Request) -> Status {
        let label = format!("kernel `{}`", request.name).into();
        self.submit_as(stream, label, Work::device(move |execution| request.run(execution)))
            .map(drop)
    }

    pub(crate) unsafe fn cuLaunchKernel(
        &mut self,
        function: CUfunction,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let stream = self.current_stream(stream)?;
        require(extra.is_null())?;
        let shape = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller gives a pointer for each parameter.
        let request = unsafe { self.request(function, shape, shared_bytes, arguments) }?;
        self.launch(stream, request)
    }
}
