//! One compilation.

use std::ffi::{CStr, CString, c_int};
use std::ptr;

use super::CudaSource;
use super::library::{Functions, Library, ProgramHandle, Target, Text, advice};
use crate::kernel::jit::log_text;
use crate::{CompileError, Compiled, Error, ErrorKind, Result};

const OUT_OF_MEMORY: c_int = 1;
const BUILTINS_MISSING: c_int = 7;

/// C strings, and the list of pointers to them.
struct Texts {
    _owned: Vec<CString>,
    pointers: Vec<Text>,
}

impl Texts {
    fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        let convert = |text: &String| {
            CString::new(text.strip_prefix('\u{feff}').unwrap_or(text)).map_err(|error| {
                let at = error.nul_position();
                let message = format!("a source, name or option has a NUL at byte {at}; remove it");
                Error::new(ErrorKind::InvalidInput, message)
            })
        };
        let owned = texts.into_iter().map(convert).collect::<Result<Vec<_>>>()?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }
}

struct Program<'a> {
    functions: &'a Functions,
    raw: ProgramHandle,
    file_name: &'a str,
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours, or is null, which NVRTC refuses.
        unsafe { (self.functions.nvrtcDestroyProgram)(&raw mut self.raw) };
    }
}

impl Program<'_> {
    /// One of the outputs, which is empty if there is none.
    fn output(
        &self,
        get_size: unsafe extern "C" fn(ProgramHandle, *mut usize) -> c_int,
        get: unsafe extern "C" fn(ProgramHandle, *mut u8) -> c_int,
    ) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the program is alive or null, and the pointer is to a live local.
        unsafe { get_size(self.raw, &raw mut size) };
        let mut bytes = vec![0; size];
        // SAFETY: as above; it writes `size` bytes.
        let is_there = size > 0 && unsafe { get(self.raw, bytes.as_mut_ptr()) } == 0;
        if is_there { bytes } else { Vec::new() }
    }

    fn log(&self) -> String {
        let Functions { nvrtcGetProgramLogSize, nvrtcGetProgramLog, .. } = *self.functions;
        log_text(&self.output(nvrtcGetProgramLogSize, nvrtcGetProgramLog))
    }

    fn failure(&self, kind: ErrorKind, problem: &str) -> Error {
        let summary = format!("cannot compile {:?}: {problem}", self.file_name);
        Error::new(kind, CompileError { summary, log: self.log(), source: None })
    }

    fn check(&self, status: c_int) -> Result<()> {
        let (kind, problem) = match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => (ErrorKind::OutOfMemory, "the host is out of memory"),
            BUILTINS_MISSING => (ErrorKind::Unsupported, "put libnvrtc-builtins beside libnvrtc"),
            _ => (ErrorKind::InvalidInput, "correct the source or its options"),
        };
        Err(self.failure(kind, &format!("{problem} (NVRTC error {status})")))
    }
}

/// The `-arch` option for a device, unless the source has its own.
fn target_option(library: &Library, source: &CudaSource, device: Target) -> Result<Option<String>> {
    if source.names_target() {
        return Ok(None);
    }
    match library.architecture_for(device) {
        Ok(known) if known == device.capability => Ok(Some(format!("-arch=sm_{known}"))),
        Ok(older) => Ok(Some(format!("-arch=compute_{older}"))),
        Err(why) => {
            Err(Error::new(ErrorKind::Unsupported, format!("{why}; {}", advice(Some(device)))))
        }
    }
}

pub(super) fn compile(library: &Library, source: &CudaSource, device: Target) -> Result<Compiled> {
    let target = target_option(library, source, device)?;
    let options = Texts::new(source.options.iter().chain(&target))?;
    let main = Texts::new([&source.text, &source.file_name])?;
    let header_names = Texts::new(source.headers.iter().map(|(name, _)| name))?;
    let headers = Texts::new(source.headers.iter().map(|(_, text)| text))?;
    let exposed = Texts::new(&source.exposed)?;

    let nvrtc = &library.functions;
    let mut program =
        Program { functions: nvrtc, raw: ptr::null_mut(), file_name: &source.file_name };
    let mut symbols = Vec::new();
    // SAFETY: the texts outlive the program, each list has the length given with it, and the
    // outputs are live locals. A lowered name is a C string that lives as long as the program.
    unsafe {
        let created = (nvrtc.nvrtcCreateProgram)(
            &raw mut program.raw,
            main.pointers[0],
            main.pointers[1],
            source.headers.len() as c_int,
            headers.pointers.as_ptr(),
            header_names.pointers.as_ptr(),
        );
        program.check(created)?;
        for &name in &exposed.pointers {
            program.check((nvrtc.nvrtcAddNameExpression)(program.raw, name))?;
        }
        let (count, options) = (options.pointers.len() as c_int, options.pointers.as_ptr());
        program.check((nvrtc.nvrtcCompileProgram)(program.raw, count, options))?;
        for (name, &text) in source.exposed.iter().zip(&exposed.pointers) {
            let mut symbol = ptr::null();
            program.check((nvrtc.nvrtcGetLoweredName)(program.raw, text, &raw mut symbol))?;
            symbols.push((name.clone(), CStr::from_ptr(symbol).to_string_lossy().into_owned()));
        }
    }
    let mut image = program.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
    if image.is_empty() {
        image = program.output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX);
        image.pop_if(|last| *last == 0);
    }
    if image.is_empty() {
        let problem = "its options ask for neither a cubin nor PTX; leave out `-dlto`";
        return Err(program.failure(ErrorKind::InvalidInput, problem));
    }
    Ok(Compiled { image: image.into(), log: program.log().into(), symbols: symbols.into() })
}
