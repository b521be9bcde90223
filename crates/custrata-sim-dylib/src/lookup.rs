//! The table's own functions, and finding any function by name and version.

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::ptr;

use custrata_sys::CUdriverProcAddressQueryResult as QueryResult;
use custrata_sys::*;

use crate::library::{Outcome, require};
use crate::{shorthands, variants};

const PER_THREAD: u64 =
    CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.0 as u64;

/// One variant of a function.
pub(crate) struct Export {
    pub(crate) name: &'static str,
    /// The CUDA version from which the name means this prototype.
    pub(crate) version: Version,
    pub(crate) is_per_thread: bool,
    pub(crate) address: fn() -> *mut c_void,
}

macro_rules! forwarded {
    ($($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        &[$(export!($name $symbol $version ($($argument: $type),*) |cu| {
            cu.$name($($argument),*)?
        })),*]
    };
}

static TABLE: &[Export] = with_functions!(forwarded);
static PER_THREAD_TABLE: &[Export] = with_per_thread_functions!(forwarded);
static LOOKUPS: &[Export] = adapters! { |cu|
    cuGetProcAddress 11030 [cuGetProcAddress]
    (name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64) {
        look_up(cu, name, out, version, flags, ptr::null_mut())?
    }
    cuGetProcAddress 12000 [cuGetProcAddress_v2]
    (name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64, why: *mut QueryResult) {
        look_up(cu, name, out, version, flags, why)?
    }
};

/// The newest variant that is no later than `version`.
fn find(
    cu: &Driver,
    name: &str,
    version: Version,
    per_thread: bool,
) -> Result<*mut c_void, QueryResult> {
    let is_left_out = Function::named(name).is_some() && !cu.has(name);
    let all = [TABLE, PER_THREAD_TABLE, LOOKUPS, variants::EXPORTS, shorthands::EXPORTS];
    let named = all.into_iter().flatten().filter(|export| export.name == name);
    let mut named = named.filter(|export| export.version <= cu.version()).peekable();
    if is_left_out || named.peek().is_none() {
        return Err(QueryResult::CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    }
    let fitting = named.filter(|it| it.version <= version && (per_thread || !it.is_per_thread));
    let newest = fitting.max_by_key(|export| (export.version, export.is_per_thread));
    newest.map(|it| (it.address)()).ok_or(QueryResult::CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
}

/// # Safety
/// `name` is null or a C string, and the outputs are null or writable.
unsafe fn look_up(
    cu: &Driver,
    name: *const c_char,
    out: *mut *mut c_void,
    version: c_int,
    flags: u64,
    why: *mut QueryResult,
) -> Outcome {
    let version = Version::from_raw(version as u32);
    require(version <= cu.version() && flags <= PER_THREAD && !name.is_null() && !out.is_null())?;
    // SAFETY: by the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = find(cu, &name, version, flags == PER_THREAD);
    // SAFETY: by the caller's promise.
    unsafe {
        out.write(found.unwrap_or(ptr::null_mut()));
        if let Some(why) = why.as_mut() {
            *why = found.err().unwrap_or(QueryResult::CU_GET_PROC_ADDRESS_SUCCESS);
        }
    }
    Ok(())
}
