//! Kernel launches.

use std::ffi::{c_uint, c_void};
use std::{ptr, slice};

use custrata_sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, CUdevice_attribute,
    CUfunction, CUlaunchAttributeID, CUlaunchConfig, CUresult, CUstream,
};

use crate::ViolationKind;
use crate::contract::Contract;
use crate::entry::In;
use crate::image::volume;
use crate::kernel::LaunchRequest;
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

/// The bytes of each parameter, given its offset and size.
///
/// # Safety
/// `arguments` is null, or points to a pointer to each parameter. `extra` is null, or a list of
/// settings as for `cuLaunchKernel`.
unsafe fn copy_arguments(
    parameters: &[(usize, usize)],
    arguments: *mut *mut c_void,
    mut extra: *mut *mut c_void,
) -> Status<Vec<Vec<u8>>> {
    require(arguments.is_null() || extra.is_null())?;
    let (mut packed, mut packed_len) = (ptr::null_mut(), 0);
    // SAFETY: by the caller's promise, each key but the last is followed by its value.
    unsafe {
        while let Some(key) = extra.as_ref().filter(|key| !key.is_null()) {
            let value = *extra.add(1);
            require(!value.is_null())?;
            match key.addr() as u32 {
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => packed = value,
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => packed_len = *value.cast::<usize>(),
                _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
            }
            extra = extra.add(2);
        }
    }
    let copy = |(index, &(offset, size)): (usize, &(usize, usize))| {
        let is_packed = !packed.is_null() && offset.saturating_add(size) <= packed_len;
        require(is_packed || !arguments.is_null())?;
        // SAFETY: the parameter lies within the packed buffer, or has a pointer of its own.
        unsafe {
            let start = if is_packed { packed.byte_add(offset) } else { *arguments.add(index) };
            require(!start.is_null())?;
            Ok(slice::from_raw_parts(start.cast::<u8>(), size).to_vec())
        }
    };
    parameters.iter().enumerate().map(copy).collect()
}

impl Call<'_> {
    /// Checks a launch, copies its arguments, and submits it.
    ///
    /// # Safety
    /// As for [`copy_arguments`].
    unsafe fn launch(
        &mut self,
        function: CUfunction,
        shape: Shape,
        stream: CUstream,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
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
        let resident_blocks = self.resident_blocks(&function, volume(block), shared_bytes as usize);
        if shape.is_cooperative {
            let support = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH;
            self.require_feature(function.device, support)?;
            if volume(grid) > resident_blocks {
                return Err(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
            }
        }

        let name = function.signature.name.clone();
        // SAFETY: by the caller's promise.
        let arguments =
            unsafe { copy_arguments(&function.signature.parameters, arguments, extra) }?;
        let Some(kernel) = self.kernels.find(&name).or_else(|| function.interpreted()) else {
            let why = format!(
                "launches `{name}`, whose module has machine code and no PTX to interpret; build \
                 it as PTX, or give it a closure with `register_kernel`"
            );
            return Err(self.refuse(
                ViolationKind::BadKernel,
                &why,
                CUresult::CUDA_ERROR_NOT_FOUND,
            ));
        };
        let request = LaunchRequest {
            kernel,
            name,
            grid,
            block,
            shared_bytes,
            cluster,
            starts_early,
            is_cooperative: shape.is_cooperative,
            resident_blocks,
            device: function.device,
            module: function.module,
            contract: Contract::take(),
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
        let shape =
            Shape::plain([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes);
        // SAFETY: the caller gives a pointer for each parameter.
        unsafe { self.launch(function, shape, stream, arguments, extra) }
    }

    pub(crate) unsafe fn cuLaunchKernelEx(
        &mut self,
        config: In<CUlaunchConfig>,
        function: CUfunction,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let config = config.get()?;
        // SAFETY: the caller gives the attributes, and a pointer for each parameter.
        unsafe { self.launch(function, Shape::of(&config)?, config.hStream, arguments, extra) }
    }
}
