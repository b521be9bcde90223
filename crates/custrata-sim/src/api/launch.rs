//! Kernel launches.

use std::ffi::{c_uint, c_void};
use std::slice;

use custrata_sys::{
    CUdevice_attribute, CUfunction, CUlaunchAttributeID, CUlaunchConfig, CUresult, CUstream,
};

use crate::ViolationKind;
use crate::entry::In;
use crate::image::volume;
use crate::kernel::{RESERVED_PREFIX, Request};
use crate::schedule::Work;
use crate::state::{Call, Status, require};

/// All that a launch says, but for its kernel, arguments and stream.
#[derive(Default)]
pub(crate) struct Shape {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) cluster: Option<[u32; 3]>,
    is_cooperative: bool,
    starts_early: bool,
}

impl Shape {
    fn plain(grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> Self {
        Self { grid, block, shared_bytes, ..Self::default() }
    }

    /// # Safety
    /// The configuration points to as many attributes as it says.
    pub(crate) unsafe fn of(config: &CUlaunchConfig) -> Status<Self> {
        use CUlaunchAttributeID as Id;
        let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
        let block = [config.blockDimX, config.blockDimY, config.blockDimZ];
        let mut shape = Self::plain(grid, block, config.sharedMemBytes);
        require(config.numAttrs == 0 || !config.attrs.is_null())?;
        for index in 0..config.numAttrs as usize {
            // SAFETY: by the caller's promise; the id says which field of the value is set.
            unsafe {
                let attribute = &*config.attrs.add(index);
                match attribute.id {
                    Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
                        shape.is_cooperative = attribute.value.cooperative != 0;
                    }
                    Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                        let blocks = attribute.value.clusterDim;
                        shape.cluster = Some([blocks.x, blocks.y, blocks.z]);
                    }
                    Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION => {
                        shape.starts_early =
                            attribute.value.programmaticStreamSerializationAllowed != 0;
                    }
                    Id::CU_LAUNCH_ATTRIBUTE_IGNORE | Id::CU_LAUNCH_ATTRIBUTE_PRIORITY => {}
                    _ => return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
                }
            }
        }
        Ok(shape)
    }
}

impl Call<'_> {
    /// Checks a launch, copies its arguments, and submits it.
    ///
    /// # Safety
    /// `arguments` points to a pointer to each of the kernel's parameters.
    unsafe fn launch(
        &mut self,
        function: CUfunction,
        shape: Shape,
        stream: CUstream,
        arguments: *mut *mut c_void,
    ) -> Status {
        let Shape { grid, block, shared_bytes, starts_early, .. } = shape;
        let stream = self.current_stream(stream)?;
        let function = self.function(function)?;
        self.require_current(function.context, "a function")?;
        let device = &self.devices[function.device];
        let fits = |extents: [u32; 3], x_limit: CUdevice_attribute| {
            let limits = (x_limit.0..).map(|id| device.attribute(CUdevice_attribute(id)));
            extents.iter().zip(limits).all(|(&n, limit)| (1..=limit).contains(&(n as usize)))
        };
        require(fits(grid, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X))?;
        require(fits(block, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X))?;
        require(volume(block) <= function.max_threads)?;
        require(shared_bytes as usize <= function.max_dynamic_shared_bytes)?;
        let cluster = self.cluster(&function, &shape)?;
        if shape.is_cooperative {
            let support = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH;
            self.require_feature(function.device, support)?;
            if volume(grid) > self.resident_blocks(&function, volume(block), shared_bytes as usize)
            {
                return Err(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
            }
        }

        let (name, parameters) = (function.signature.name.clone(), &function.signature.parameters);
        require(parameters.is_empty() || !arguments.is_null())?;
        let arguments = parameters.iter().enumerate().map(|(index, &(_, size))| {
            // SAFETY: by the caller's promise.
            unsafe { slice::from_raw_parts(arguments.add(index).read().cast::<u8>(), size) }
                .to_vec()
        });
        let Some(kernel) = self.kernels.find(&name) else {
            let is_ours = name.starts_with(RESERVED_PREFIX);
            let remedy = if is_ours { "register_builtins" } else { "register_kernel" };
            let why = format!("launches `{name}`, which has no closure; use `{remedy}`");
            return Err(self.refuse(
                ViolationKind::BadKernel,
                &why,
                CUresult::CUDA_ERROR_NOT_FOUND,
            ));
        };
        let (module, arguments) = (function.module, arguments.collect());
        let request = Request {
            kernel,
            name,
            grid,
            block,
            shared_bytes,
            cluster,
            starts_early,
            module,
            arguments,
        };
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
        require(extra.is_null())?;
        let shape =
            Shape::plain([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes);
        // SAFETY: the caller gives a pointer for each parameter.
        unsafe { self.launch(function, shape, stream, arguments) }
    }

    pub(crate) unsafe fn cuLaunchKernelEx(
        &mut self,
        config: In<CUlaunchConfig>,
        function: CUfunction,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let config = config.get()?;
        require(extra.is_null())?;
        // SAFETY: the caller gives the attributes, and a pointer for each parameter.
        unsafe { self.launch(function, Shape::of(&config)?, config.hStream, arguments) }
    }
}
