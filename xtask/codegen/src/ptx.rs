//! Compiles every `.cu` file under `crates/` and `benches/` to a `.ptx` file beside it.
//!
//! A line `// nvrtc: OPTIONS` in a source replaces the default target.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use libloading::Library;

use crate::Result;
use crate::toolkit::Toolkit;

const DEFAULT_OPTIONS: &str = "--gpu-architecture=compute_60";

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetText = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub fn generate(root: &Path, toolkit: &Toolkit) -> Result<Vec<(PathBuf, String)>> {
    // NVRTC opens its builtins by name, which only finds them once they are loaded.
    let _builtins = open(&toolkit.libraries, "libnvrtc-builtins.so")?;
    let nvrtc = open(&toolkit.libraries, "libnvrtc.so")?;
    let mut sources = Vec::new();
    for folder in ["crates", "benches"] {
        find_sources(&root.join(folder), &mut sources)?;
    }
    sources.iter().map(|path| Ok((path.with_extension("ptx"), compile(&nvrtc, path)?))).collect()
}

fn open(folder: &Path, prefix: &str) -> Result<Library> {
    let found = fs::read_dir(folder)?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .ok_or(format!("{} has no {prefix}", folder.display()))?;
    // SAFETY: NVIDIA's libraries have no initialisers with preconditions.
    Ok(unsafe { Library::new(found.path()) }?)
}

fn find_sources(folder: &Path, sources: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_sources(&path, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "cu") {
            sources.push(path);
        }
    }
    Ok(())
}

fn compile(nvrtc: &Library, path: &Path) -> Result<String> {
    let source = fs::read_to_string(path)?;
    let chosen = source.lines().find_map(|line| line.strip_prefix("// nvrtc: "));
    let include = format!("-I{}", path.parent().unwrap_or(path).display());
    let words =
        chosen.unwrap_or(DEFAULT_OPTIONS).split_whitespace().chain(["-std=c++17", &include]);
    let options = words.map(CString::new).collect::<std::result::Result<Vec<_>, _>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let name = CString::new(path.file_name().unwrap_or_default().as_encoded_bytes())?;
    let source = CString::new(source)?;

    let mut program = ptr::null_mut();
    // SAFETY: the prototypes are nvrtc.h's, and the strings outlive the calls. The program is
    // left for process exit to free.
    let compiled = unsafe {
        let create = nvrtc.get::<Create>(b"nvrtcCreateProgram")?;
        let compile = nvrtc.get::<Compile>(b"nvrtcCompileProgram")?;
        create(&raw mut program, source.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null()) == 0
            && compile(program, options.len() as c_int, options.as_ptr()) == 0
    };
    let read = |getter: &str| -> Result<String> {
        let mut size = 0;
        // SAFETY: as above; NVRTC refuses a null program, and writes exactly `size` bytes.
        let bytes = unsafe {
            nvrtc.get::<GetSize>(format!("{getter}Size").as_bytes())?(program, &raw mut size);
            let mut bytes = vec![0; size];
            nvrtc.get::<GetText>(getter.as_bytes())?(program, bytes.as_mut_ptr());
            bytes
        };
        Ok(String::from_utf8(bytes)?.trim_end_matches('\0').to_owned())
    };
    if !compiled {
        let log = read("nvrtcGetProgramLog")?;
        return Err(format!("{} does not compile:\n{log}", path.display()).into());
    }
    read("nvrtcGetPTX")
}
