//! The compiler's options and logs, and the linker.

use std::ffi::{c_char, c_uint, c_void};
use std::{ptr, slice};

use custrata_sys::{CUjit_option, CUjitInputType, CUlinkState, CUresult};

use crate::entry::Out;
use crate::handles::{Table, opaque};
use crate::image::{self, Code, LoadFailure};
use crate::state::{Call, Status, Subsystem, require};

/// The program's buffer for a log: its address and size.
#[derive(Clone, Copy, Debug, Default)]
struct Log(usize, usize);

impl Log {
    fn write(self, text: &str) {
        let Self(address @ 1.., size @ 1..) = self else { return };
        let text = [&text.as_bytes()[..text.len().min(size - 1)], &[0]].concat();
        let buffer = ptr::with_exposed_provenance_mut::<u8>(address);
        // SAFETY: `Jit::new`'s caller promised a buffer of this size.
        unsafe { buffer.copy_from(text.as_ptr(), text.len()) };
    }
}

/// The options of one load or link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Jit {
    errors: Log,
    information: Log,
    verbose: bool,
    pub(super) max_registers: Option<usize>,
}

impl Jit {
    /// # Safety
    /// Both lists have `count` entries, and the logs' buffers outlive the result.
    pub(super) unsafe fn new(
        count: c_uint,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> Status<Self> {
        use CUjit_option as O;
        require(count == 0 || !(keys.is_null() || values.is_null()))?;
        let mut jit = Self::default();
        for index in 0..count as usize {
            // SAFETY: by the caller's promise.
            let (key, value) = unsafe { (keys.add(index).read(), values.add(index).read()) };
            let number = value.addr() as u32 as usize;
            match key {
                O::CU_JIT_ERROR_LOG_BUFFER => jit.errors.0 = value.expose_provenance(),
                O::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES => jit.errors.1 = number,
                O::CU_JIT_INFO_LOG_BUFFER => jit.information.0 = value.expose_provenance(),
                O::CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES => jit.information.1 = number,
                O::CU_JIT_LOG_VERBOSE => jit.verbose = number != 0,
                O::CU_JIT_MAX_REGISTERS => jit.max_registers = Some(number),
                _ => require(key.0 < O::CU_JIT_NUM_OPTIONS.0)?,
            }
        }
        Ok(jit)
    }

    /// Writes what came of reading an image to the logs.
    pub(super) fn log(&self, outcome: Result<Code, LoadFailure>) -> Status<Code> {
        let code = outcome.map_err(|(status, text)| {
            self.errors.write(&text);
            status
        })?;
        let kernels = code.kernel_names().filter(|_| self.verbose);
        let lines = kernels.map(|name| format!("read the entry function '{name}'\n"));
        self.information.write(&lines.collect::<String>());
        Ok(code)
    }
}

struct Link {
    /// The id of the context.
    context: u64,
    /// The device's compute capability.
    target: usize,
    jit: Jit,
    inputs: Vec<Vec<u8>>,
    output: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Links(Table<Link, 7>);

impl Subsystem for Links {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        self.0.iter().map(|(_, link)| (Some(link.context), "a linker".into())).collect()
    }

    fn destroy_context(&mut self, context: u64) {
        self.0.extract(|link| link.context == context);
    }
}

impl Call<'_> {
    fn link(&mut self, handle: CUlinkState) -> Status<&mut Link> {
        if self.links.0.get(handle.addr()).is_none() {
            return Err(self.stale("a linker"));
        }
        self.links.0.get_mut(handle.addr()).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)
    }

    pub(crate) unsafe fn cuLinkCreate(
        &mut self,
        count: c_uint,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
        out: Out<CUlinkState>,
    ) -> Status {
        let (context, device) = self.current().map(|context| (context.id, context.device))?;
        // SAFETY: the caller keeps the options valid while the linker lives.
        let jit = unsafe { Jit::new(count, keys, values) }?;
        let target = self.compute_capability(device);
        out.set(opaque(0))?;
        let link = Link { context, target, jit, inputs: Vec::new(), output: Vec::new() };
        out.set(opaque(self.links.0.insert(link)))
    }

    pub(crate) unsafe fn cuLinkAddData(
        &mut self,
        handle: CUlinkState,
        kind: CUjitInputType,
        start: *mut c_void,
        len: usize,
        _name: *const c_char,
        _count: c_uint,
        _keys: *mut CUjit_option,
        _values: *mut *mut c_void,
    ) -> Status {
        let link = self.link(handle)?;
        require(!start.is_null() && kind.0 < CUjitInputType::CU_JIT_NUM_INPUT_TYPES.0)?;
        if kind.0 > CUjitInputType::CU_JIT_INPUT_FATBINARY.0 {
            let why = "the simulator links only PTX, cubins and fatbins".into();
            return link.jit.log(Err((CUresult::CUDA_ERROR_INVALID_IMAGE, why))).map(drop);
        }
        // SAFETY: the caller gives that many bytes.
        let input = unsafe { slice::from_raw_parts(start.cast::<u8>(), len) };
        require(kind != CUjitInputType::CU_JIT_INPUT_PTX || input.last() == Some(&0))?;
        link.jit.log(image::read(input, link.target))?;
        link.inputs.push(input.into());
        Ok(())
    }

    pub(crate) fn cuLinkComplete(
        &mut self,
        handle: CUlinkState,
        start: Out<*mut c_void>,
        len: Out<usize>,
    ) -> Status {
        let link = self.link(handle)?;
        link.output = image::pack(&link.inputs, link.target);
        let code = image::read(&link.output, link.target);
        link.jit.log(code.and_then(|code| code.resolved(CUresult::CUDA_ERROR_UNKNOWN)))?;
        len.set_if_wanted(link.output.len());
        start.set(link.output.as_mut_ptr().cast())
    }

    pub(crate) fn cuLinkDestroy(&mut self, handle: CUlinkState) -> Status {
        self.links.0.remove(handle.addr()).map(drop).ok_or_else(|| self.stale("a linker"))
    }
}
