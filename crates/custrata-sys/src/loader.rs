//! Finds a driver library and fills the table from it.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use libloading::Library;

use crate::setting::{Variable, warn_of_unknown_variables};
use crate::table::{Function, Prototypes};
use crate::{
    Attempt, CUdevice, CUresult, CallError, Declared, Driver, LoadError, Problem, Provider,
    Version, process,
};

// The unversioned `libcuda.so` is often the toolkit's stub.
const SEARCHED: [&str; 2] = ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"];
/// Asks for the variants in which the null stream is the legacy default stream.
const LEGACY_STREAM: u64 = 1;

type Init = unsafe extern "C" fn(c_uint) -> CUresult;
type GetVersion = unsafe extern "C" fn(*mut c_int) -> CUresult;
type GetProcAddress =
    unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut c_uint) -> CUresult;

/// Drivers by the address of their `cuInit`, so that one library is one [`Driver`].
static LOADED: Mutex<Vec<(usize, Driver)>> = Mutex::new(Vec::new());

pub(crate) fn load_installed() -> Result<Driver, LoadError> {
    warn_of_unknown_variables();
    let chosen = Variable::get("CUSTRATA_DRIVER").library();
    let candidates = match &chosen {
        Some(path) => vec![Path::new(path)],
        None => SEARCHED.map(Path::new).to_vec(),
    };
    // SAFETY: whoever set up the machine and the environment vouches for the library, as they do
    // for everything else on the loader's path.
    unsafe { load_from_candidates(&candidates) }
}

/// Loads the first of `candidates` that works.
///
/// # Safety
/// As for [`Driver::load_from`], for each path.
pub unsafe fn load_from_candidates(candidates: &[&Path]) -> Result<Driver, LoadError> {
    let mut attempts = Vec::new();
    for &path in candidates {
        // SAFETY: by the caller's promise.
        match unsafe { load(path) } {
            Ok(driver) => return Ok(driver),
            Err(problem) => attempts.push(Attempt { path: path.to_owned(), problem }),
        }
    }
    Err(LoadError { attempts })
}

/// # Safety
/// As for [`Driver::load_from`].
unsafe fn load(path: &Path) -> Result<Driver, Problem> {
    // SAFETY: by the caller's promise.
    let library = unsafe { Library::new(path) };
    // A driver starts threads and registers exit handlers, so it is never unloaded.
    let library = ManuallyDrop::new(library.map_err(|e| Problem::CannotOpen(e.to_string()))?);
    // SAFETY: these two have kept their prototypes since CUDA 2.
    let (init, get_version) = unsafe {
        (symbol::<Init>(&library, "cuInit")?, symbol::<GetVersion>(&library, "cuDriverGetVersion")?)
    };
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, driver)) = loaded.iter().find(|(known, _)| *known == init as usize) {
        return Ok(driver.clone());
    }

    let mut raw_version = 0;
    // SAFETY: the pointer is to a live local.
    check_start(Function::cuDriverGetVersion, unsafe { get_version(&raw mut raw_version) })?;
    let version = Version::from_raw(raw_version.try_into().unwrap_or(0));
    if version < Version::OLDEST {
        return Err(Problem::TooOld(version));
    }
    // SAFETY: the flags must be 0.
    check_start(Function::cuInit, unsafe { init(0) })?;
    process::watch_exit();

    // SAFETY: this is the prototype of the `_v2` export.
    let get_address = unsafe { symbol::<GetProcAddress>(&library, "cuGetProcAddress_v2") }?;
    let resolve = |function: Function| {
        let name = CString::new(function.name()).unwrap_or_default();
        let wanted = function.version().to_raw() as c_int;
        let (mut address, mut why) = (ptr::null_mut(), 0);
        // SAFETY: the name ends in NUL, and the outputs are live locals.
        let status = unsafe {
            get_address(name.as_ptr(), &raw mut address, wanted, LEGACY_STREAM, &raw mut why)
        };
        if status == CUresult::CUDA_SUCCESS { address.cast_const() } else { ptr::null() }
    };
    // SAFETY: each function is asked for at the version of the prototype in the table, and the
    // library stays loaded.
    let driver = unsafe {
        let prototypes = Prototypes::resolve(resolve);
        Driver::from_prototypes(
            prototypes,
            version,
            path.display().to_string(),
            SimulatorLibrary::of(&library),
        )
    };
    loaded.push((init as usize, driver.clone()));
    Ok(driver)
}

/// # Safety
/// `F` is the symbol's type.
unsafe fn symbol<F: Copy>(library: &Library, name: &'static str) -> Result<F, Problem> {
    // SAFETY: by the caller's promise.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(|_| Problem::NotADriver(name))
}

/// What the simulator's shared library exports beside the driver's functions.
struct SimulatorLibrary {
    declare: unsafe extern "C" fn(*const Declared, usize),
    explain: unsafe extern "C" fn(*const c_char, CUresult, CUdevice, *mut u8, usize) -> usize,
}

impl SimulatorLibrary {
    /// # Safety
    /// The library stays loaded, and these names, if it has them, are the simulator's.
    unsafe fn of(library: &Library) -> Option<Box<dyn Provider>> {
        // SAFETY: by the caller's promise.
        let (declare, explain) = unsafe {
            (symbol(library, "custrata_sim_declare"), symbol(library, "custrata_sim_explain"))
        };
        Some(Box::new(Self { declare: declare.ok()?, explain: explain.ok()? }))
    }
}

impl Provider for SimulatorLibrary {
    fn select(&self) {}

    fn declare(&self, buffers: Option<&[Declared]>) {
        let (start, count) =
            buffers.map_or((ptr::null(), 0), |buffers| (buffers.as_ptr(), buffers.len()));
        // SAFETY: the simulator copies `count` buffers, unless the pointer is null.
        unsafe { (self.declare)(start, count) }
    }

    fn explain(&self, function: &str, status: CUresult, device: CUdevice) -> Option<String> {
        let (function, mut text) = (CString::new(function).ok()?, [0; 4096]);
        // SAFETY: the name ends in NUL, and the simulator writes at most `text.len()` bytes.
        let len = unsafe {
            (self.explain)(function.as_ptr(), status, device, text.as_mut_ptr(), text.len())
        };
        text.get(..len)
            .filter(|text| !text.is_empty())
            .map(|text| String::from_utf8_lossy(text).into())
    }
}

fn check_start(function: Function, status: CUresult) -> Result<(), Problem> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Problem::CannotStart(CallError::failed(function, status))),
    }
}
