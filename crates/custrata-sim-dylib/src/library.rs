//! The library's one simulator, and the way into it.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt};

use custrata_sim::plumbing::{number_in_environment, with_per_thread_stream};
use custrata_sim::{SettingError, Simulator};
use custrata_sys::{CUresult, CallError, Driver};

const BEFORE_INIT: [&str; 5] =
    ["cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString", "cuGetProcAddress"];

/// `None`, after a message, if a setting is malformed.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| Library::new().map_err(warn).ok());
static INITIALISED: AtomicBool = AtomicBool::new(false);

struct Library {
    driver: Driver,
    init_status: CUresult,
}

impl Library {
    fn new() -> Result<Self, SettingError> {
        let mut builder = Simulator::builder().on_violation(|it| warn(it)).with_environment()?;
        // This library replaces the real driver, so the variable can only mean simulated devices.
        if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
            builder = builder.visible_devices(&list);
        }
        let last = CUresult::CUDA_ERROR_UNKNOWN.0.into();
        let init_status = number_in_environment("CUSTRATA_SIM_INIT_STATUS", 0..=last)?.unwrap_or(0);
        Ok(Self { driver: builder.build().driver(), init_status: CUresult(init_status as u32) })
    }
}

pub(crate) fn driver() -> Option<&'static Driver> {
    LIBRARY.as_ref().map(|library| &library.driver)
}

/// Prints on standard error. Unlike `eprintln!`, this cannot panic.
fn warn(message: impl fmt::Display) {
    _ = writeln!(io::stderr(), "custrata-sim: {message}");
}

/// A status other than success.
pub(crate) struct Failure(pub(crate) CUresult);

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) const INVALID: Failure = Failure(CUresult::CUDA_ERROR_INVALID_VALUE);

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        Self(error.status())
    }
}

/// `CUDA_ERROR_INVALID_VALUE`, unless the condition holds.
pub(crate) fn require(condition: bool) -> Outcome {
    if condition { Ok(()) } else { Err(INVALID) }
}

/// Whether the null stream is the thread's own in the variant with this symbol.
pub(crate) const fn is_per_thread(symbol: &str) -> bool {
    matches!(symbol.as_bytes(), [.., b'_', b'p', b't', _, _])
}

/// Runs the body of the function `name`, exported as `symbol`.
pub(crate) fn forward(name: &str, symbol: &str, body: impl FnOnce(&Driver) -> Outcome) -> CUresult {
    let Some(library) = &*LIBRARY else { return INVALID.0 };
    if !INITIALISED.load(Ordering::Acquire) && !BEFORE_INIT.contains(&name) {
        return CUresult::CUDA_ERROR_NOT_INITIALIZED;
    }
    if name == "cuInit" && library.init_status != CUresult::CUDA_SUCCESS {
        return library.init_status;
    }
    let run = || body(&library.driver);
    let outcome = if is_per_thread(symbol) { with_per_thread_stream(run) } else { run() };
    if let Err(Failure(status)) = outcome {
        return status;
    }
    if name == "cuInit" {
        INITIALISED.store(true, Ordering::Release);
    }
    CUresult::CUDA_SUCCESS
}
