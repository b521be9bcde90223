//! What a rule's body works with: a driver, a tally of wrong answers, and things to ask about.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::panic::Location;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, thread};

use custrata_sim::Simulator;
use custrata_testkit::{in_own_process, kernels};

use super::differences::Difference;
use super::*;

/// What a driver says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Status(CUresult),
    Number(i128),
    /// Used only as an expected answer.
    Either(&'static Difference),
}

macro_rules! answers {
    ($($type:ty => $make:expr;)*) => {$(
        impl From<$type> for Answer {
            fn from(value: $type) -> Self {
                $make(value)
            }
        }
    )*};
}

answers! {
    CUresult => Self::Status;
    &'static Difference => Self::Either;
    bool => |value| Self::Number(value as _);
    i32 => |value| Self::Number(value as _);
    u32 => |value| Self::Number(value as _);
    u64 => |value| Self::Number(value as _);
    usize => |value| Self::Number(value as _);
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => {
                let name = status.name().unwrap_or("?");
                write!(f, "`{}`", name.trim_start_matches("CUDA_").trim_start_matches("ERROR_"))
            }
            Self::Number(number) => write!(f, "{number}"),
            Self::Either(difference) => write!(f, "{difference}"),
        }
    }
}

pub struct Harness {
    pub cu: Driver,
    pub primary: CUcontext,
    is_real: bool,
    mismatches: Cell<usize>,
}

impl Harness {
    pub fn simulated(body: fn(&Self)) {
        for seed in 0..3 {
            let sim = Simulator::builder().seed(seed).build();
            Self::run(sim.driver(), false, body);
        }
    }

    pub fn real(body: fn(&Self)) {
        in_own_process(|| Self::run(Driver::load().expect("a GPU"), true, body));
    }

    fn run(cu: Driver, is_real: bool, body: fn(&Self)) {
        let mut harness = Self { cu, primary: null_mut(), is_real, mismatches: Cell::new(0) };
        rules! { harness;
            cuDevicePrimaryCtxRetain(&mut harness.primary, 0);
            cuCtxSetCurrent(harness.primary);
        }
        body(&harness);
        assert_eq!(harness.mismatches.get(), 0, "answers were not as expected");
    }

    /// A wrong answer is counted and printed at once, in case a later call crashes; the test goes
    /// on.
    #[track_caller]
    pub fn check(&self, what: &str, found: impl Into<Answer>, expected: impl Into<Answer>) {
        let expected = match expected.into() {
            Answer::Either(difference) if self.is_real => difference.real,
            Answer::Either(difference) => difference.simulated,
            same => same,
        };
        let found = found.into();
        if found != expected {
            eprintln!("{}: {what} gives {found}, not {expected}", Location::caller());
            self.mismatches.update(|count| count + 1);
        } else {
            println!("ok: {what}");
        }
    }

    /// Runs `calls` on a new thread, which has no current context.
    pub fn elsewhere(&self, calls: impl FnOnce()) {
        struct Lent<F>(F);
        // SAFETY: the lender does nothing until the borrower has ended.
        unsafe impl<F> Send for Lent<F> {}
        let lent = Lent(calls);
        thread::scope(|scope| _ = scope.spawn(|| ({ lent }.0)()));
    }

    /// Holds the stream's later work back until the result is dropped.
    pub fn stall(&self, stream: CUstream) -> mpsc::Sender<()> {
        unsafe extern "C" fn wait(released: *mut c_void) {
            let released = unsafe { Box::<mpsc::Receiver<()>>::from_raw(released.cast()) };
            _ = released.recv_timeout(Duration::from_secs(5));
        }
        let (release, released) = mpsc::channel();
        let released = Box::into_raw(Box::new(released)).cast();
        rules!(self; cuLaunchHostFunc(stream, Some(wait), released););
        release
    }

    /// A stream that does not synchronize with the legacy stream.
    pub fn stream(&self) -> CUstream {
        let mut stream = null_mut();
        rules!(self; cuStreamCreate(&mut stream, 1););
        stream
    }

    pub fn event(&self, flags: u32) -> CUevent {
        let mut event = null_mut();
        rules!(self; cuEventCreate(&mut event, flags););
        event
    }

    /// Device memory, full of zeros.
    pub fn zeros(&self, bytes: usize) -> CUdeviceptr {
        let mut address = 0;
        rules! { self;
            cuMemAlloc(&mut address, bytes);
            cuMemsetD8(address, 0, bytes);
            cuStreamSynchronize(LEGACY);
        }
        address
    }

    pub fn pinned(&self, bytes: usize) -> *mut c_void {
        let mut start = null_mut();
        rules!(self; cuMemHostAlloc(&mut start, bytes, 0););
        start
    }

    pub fn managed(&self, bytes: usize) -> CUdeviceptr {
        let mut address = 0;
        rules!(self; cuMemAllocManaged(&mut address, bytes, 1););
        address
    }

    /// Whole pages of pageable memory, which are never freed, and so may stay registered.
    pub fn pages(&self, count: usize) -> *mut c_void {
        let start = vec![0_u8; (count + 1) * PAGE].leak().as_mut_ptr();
        start.wrapping_add(start.align_offset(PAGE)).cast()
    }

    /// The word at `address`, once all work is done.
    pub fn word(&self, address: CUdeviceptr) -> u32 {
        let mut word = 0_u32;
        rules! { self;
            cuCtxSynchronize();
            cuMemcpyDtoH((&raw mut word).cast(), address, 4);
        }
        word
    }

    /// The test kernels.
    pub fn module(&self) -> CUmodule {
        let (mut module, text) = (null_mut(), CString::new(kernels::PTX).unwrap());
        rules!(self; cuModuleLoadData(&mut module, text.as_ptr().cast()););
        module
    }

    pub fn function(&self, module: CUmodule, name: &CStr) -> CUfunction {
        let mut function = null_mut();
        rules!(self; cuModuleGetFunction(&mut function, module, name.as_ptr()););
        function
    }

    /// Launches one thread. Each argument has at most eight bytes.
    pub fn launch(&self, function: CUfunction, stream: CUstream, arguments: &[u64]) -> CUresult {
        let mut pointers = pointers_to(arguments);
        let pointers = pointers.as_mut_ptr();
        status!(self; cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, pointers, null_mut()))
    }
}

pub fn pointers_to(arguments: &[u64]) -> Vec<*mut c_void> {
    arguments.iter().map(|argument| (&raw const *argument).cast_mut().cast()).collect()
}
