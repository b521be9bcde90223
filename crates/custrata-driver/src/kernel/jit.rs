//! The options and logs of compiling and linking.

use std::ffi::{c_uint, c_void};
use std::ptr;

use custrata_sys::{CUjit_option, CUresult};

use crate::{Error, ErrorKind, Result};

const LOG_BYTES: usize = 64 << 10;

/// How the driver compiles PTX and links.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct JitOptions {
    max_registers: Option<u32>,
    optimization_level: Option<u32>,
    line_info: bool,
    debug_info: bool,
    verbose: bool,
}

impl JitOptions {
    /// The driver's defaults: full optimization, and no debugging information.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the registers of a thread to this many, from 1 to 255.
    pub fn max_registers(self, count: u32) -> Self {
        Self { max_registers: Some(count), ..self }
    }

    /// From 0 to 4, the default.
    pub fn optimization_level(self, level: u32) -> Self {
        Self { optimization_level: Some(level), ..self }
    }

    /// Keeps source lines for profilers.
    pub fn line_info(self) -> Self {
        Self { line_info: true, ..self }
    }

    /// Keeps what a debugger needs.
    pub fn debug_info(self) -> Self {
        Self { debug_info: true, ..self }
    }

    /// Adds each kernel's registers and memory to the log.
    pub fn verbose(self) -> Self {
        Self { verbose: true, ..self }
    }
}

/// The detail of an error in loading, linking or compiling GPU code.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{summary}{}{log}", if .log.is_empty() { "" } else { "\n" })]
#[non_exhaustive]
pub struct CompileError {
    pub(super) summary: String,
    /// What the compiler or the linker said.
    pub log: String,
    pub(super) source: Option<Error>,
}

/// The options and the log buffers of one load or link, at addresses that the driver may keep.
pub(super) struct JitArguments {
    keys: Vec<CUjit_option>,
    values: Vec<*mut c_void>,
    /// Errors, then information.
    logs: [Vec<u8>; 2],
}

impl JitArguments {
    pub(super) fn new(options: &JitOptions) -> Result<Self> {
        use CUjit_option as O;
        let JitOptions { max_registers, optimization_level, .. } = *options;
        if max_registers.is_some_and(|count| !(1..=255).contains(&count))
            || optimization_level > Some(4)
        {
            let message = format!("{options:?} must have 1 to 255 registers and a level of 0 to 4");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let numbers = [
            (O::CU_JIT_MAX_REGISTERS, max_registers),
            (O::CU_JIT_OPTIMIZATION_LEVEL, optimization_level),
            (O::CU_JIT_GENERATE_LINE_INFO, options.line_info.then_some(1)),
            (O::CU_JIT_GENERATE_DEBUG_INFO, options.debug_info.then_some(1)),
            (O::CU_JIT_LOG_VERBOSE, options.verbose.then_some(1)),
            (O::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, Some(LOG_BYTES as u32)),
            (O::CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, Some(LOG_BYTES as u32)),
        ];
        let numbers = numbers
            .into_iter()
            .filter_map(|(key, value)| Some((key, ptr::without_provenance_mut(value? as usize))));
        let mut logs = [vec![0_u8; LOG_BYTES], vec![0; LOG_BYTES]];
        let buffers = [O::CU_JIT_ERROR_LOG_BUFFER, O::CU_JIT_INFO_LOG_BUFFER].into_iter();
        let buffers = buffers.zip(logs.iter_mut().map(|log| log.as_mut_ptr().cast::<c_void>()));
        let (keys, values) = numbers.chain(buffers).unzip();
        Ok(Self { keys, values, logs })
    }

    /// The count, the keys and the values, which are valid while `self` lives.
    pub(super) fn as_raw(&mut self) -> (c_uint, *mut CUjit_option, *mut *mut c_void) {
        (self.keys.len() as c_uint, self.keys.as_mut_ptr(), self.values.as_mut_ptr())
    }

    pub(super) fn log(&self) -> String {
        self.logs.each_ref().map(|log| log_text(log)).join("\n").trim().to_owned()
    }

    /// Adds the log and the remedy to an error that is the code's fault.
    pub(super) fn explain(&self, action: &str, error: Error) -> Error {
        let (kind, remedy) = match error.status() {
            Some(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU) => {
                (ErrorKind::Unsupported, "build it for this GPU, or give PTX")
            }
            Some(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION) => {
                (ErrorKind::Unsupported, "update the driver, or build it with an older toolkit")
            }
            Some(
                CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND
                | CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED,
            ) => (ErrorKind::Unsupported, "this driver compiles no PTX, so give a cubin"),
            Some(CUresult::CUDA_ERROR_INVALID_IMAGE) => {
                (ErrorKind::InvalidInput, "give the contents of a PTX, cubin or fatbin file")
            }
            Some(status)
                if status == CUresult::CUDA_ERROR_INVALID_PTX
                    || (error.kind() == ErrorKind::Driver && self.logs[0][0] != 0) =>
            {
                (ErrorKind::InvalidInput, "correct the code, or its target")
            }
            _ => return error,
        };
        let summary = format!("cannot {action}; {remedy} ({error})");
        Error::new(kind, CompileError { summary, log: self.log(), source: Some(error) })
    }
}

/// The text before the first NUL.
pub(super) fn log_text(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}
