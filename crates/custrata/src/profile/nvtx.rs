//! NVTX ranges, through a library that is loaded on first use.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// The library's name in newer toolkits, and in older ones.
const NAMES: [&str; 2] = ["libnvtx3interop.so.1", "libnvToolsExt.so.1"];

pub(super) struct Nvtx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
    _library: Library,
}

/// An open NVTX range. It must be dropped on the thread that opened it.
pub(super) struct Range(&'static Nvtx);

impl Nvtx {
    pub(super) fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Option<Nvtx>> = OnceLock::new();
        LOADED.get_or_init(|| NAMES.into_iter().find_map(Self::open)).as_ref().ok_or_else(|| {
            let names = NAMES.join(" or ");
            let message = format!("NVTX ranges need {names}; add its folder to LD_LIBRARY_PATH");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    fn open(name: &str) -> Option<Self> {
        // SAFETY: the names are NVIDIA's, and the types are those of its header. The functions
        // are kept with their library.
        unsafe {
            let library = Library::new(name).ok()?;
            let push = *library.get(b"nvtxRangePushA\0").ok()?;
            let pop = *library.get(b"nvtxRangePop\0").ok()?;
            Some(Self { push, pop, _library: library })
        }
    }

    pub(super) fn range(&'static self, name: &str) -> Range {
        let name = CString::new(name.replace('\0', " ")).unwrap_or_default();
        // SAFETY: the name is a C string, which NVTX copies.
        unsafe { (self.push)(name.as_ptr()) };
        Range(self)
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: it takes no arguments.
        unsafe { (self.0.pop)() };
    }
}
