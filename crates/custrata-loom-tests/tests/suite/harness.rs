//! Runs a *model*, which is loom's word for a small concurrent test, on a fresh simulator for each
//! schedule.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;
use std::{env, panic, process, ptr};

use corosensei::stack::DefaultStack;
use custrata_driver::plumbing::sync::thread::{self, Thread};
use custrata_driver::plumbing::sync::{AtomicU64, Condvar, Mutex, Ordering, loom};
use custrata_driver::sys::*;
use custrata_driver::{Context, Device, Result};
use custrata_sim::Simulator;

/// The variable that raises every model's bound on preemptions.
const DEEPER: &str = "CUSTRATA_LOOM_DEEPER";
/// A schedule with more steps than this counts as a hang.
const MAX_STEPS: usize = 20_000;
/// Longer than any idle background thread stays alive, in modelled time.
const SETTLE_TIME: Duration = Duration::from_secs(60);

pub struct Gpu {
    pub context: Context,
    pub sim: Simulator,
}

/// Runs `body` under the schedules with at most this many preemptions, in a process of its own.
pub fn model(preemptions: usize, body: fn(&Gpu) -> Result<()>) {
    custrata_testkit::in_own_process(|| {
        // The library would contain a panic, and loom cannot unwind through its `Drop`s.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            process::abort();
        }));
        let mut builder = loom::model::Builder::new();
        let deeper = env::var(DEEPER).map_or(0, |more| more.parse().expect("a number"));
        builder.preemption_bound = Some(preemptions + deeper);
        builder.max_branches = MAX_STEPS;
        builder.expect_explicit_explore = true;
        let schedules = Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let counted = schedules.clone();
        builder.check(move || {
            counted.fetch_add(1, Ordering::Relaxed);
            // loom gives its first thread a small stack, and no way to change that.
            corosensei::on_stack(DefaultStack::default(), || thread::run_main(|| execute(body)));
        });
        let schedules = schedules.load(Ordering::Relaxed);
        println!("{schedules} schedules");
        assert!(schedules > 1, "nothing in the model ran concurrently");
    });
}

fn execute(body: fn(&Gpu) -> Result<()>) {
    let sim = Simulator::new();
    let (direct, mut raw) = (sim.driver(), ptr::null_mut());
    // loom runs all its threads on a single OS thread, so they share the simulator's context stack.
    // An extra push keeps a thread's pop from leaving the others with no context.
    // SAFETY: the pointer is to a live local, and the context is then retained.
    unsafe {
        direct.cuDevicePrimaryCtxRetain(&raw mut raw, 0).unwrap();
        direct.cuCtxPushCurrent(raw).unwrap();
    }
    SIMULATOR.set(Some(Rc::new((sim.driver(), AtomicU64::new(0)))));
    // SAFETY: each entry passes its call on to the simulator.
    let driver =
        unsafe { Driver::from_prototypes(prototypes(), Version::BINDINGS, "model".into(), None) };
    let context = Device::new(&driver, 0).and_then(|device| device.primary_context()).unwrap();
    body(&Gpu { context, sim: sim.clone() }).unwrap();

    thread::sleep(SETTLE_TIME);
    // SAFETY: these undo the two calls above.
    unsafe {
        direct.cuCtxPopCurrent(ptr::null_mut()).unwrap();
        direct.cuDevicePrimaryCtxRelease(0).unwrap();
    }
    assert_eq!(sim.finish(), []);
}

/// Runs `code` under every schedule. The code before and after it runs under a single schedule.
pub fn explore<R>(code: impl FnOnce() -> R) -> R {
    loom::explore();
    let outcome = code();
    loom::stop_exploring();
    outcome
}

/// Explores `first` on this thread, against `second` on another.
pub fn race<A, B: Send + 'static>(
    first: impl FnOnce() -> Result<A>,
    second: impl FnOnce() -> Result<B> + Send + 'static,
) -> Result<(A, B)> {
    let shared = Arc::new((Mutex::new(None), Condvar::new()));
    let (outcome, given) = &*shared.clone();
    explore(|| {
        thread::Builder::new().spawn(move || {
            let outcome = second();
            *shared.0.lock() = Some(outcome);
            shared.1.notify_one();
        })?;
        let first = first()?;
        let mut outcome = outcome.lock();
        given.wait_while(&mut outcome, |outcome| outcome.is_none());
        Ok((first, outcome.take().unwrap()?))
    })
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls only when woken, so a lost wake-up is a deadlock.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let (mut future, waker) = (pin!(future.into_future()), Arc::new(Unpark(thread::current())));
    let waker = Waker::from(waker);
    loop {
        match future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park_timeout(Duration::MAX),
        }
    }
}

/// Polls with a waker that wakes nothing.
pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    pin!(future).poll(&mut task::Context::from_waker(Waker::noop()))
}

thread_local! {
    /// The simulator, and an atomic that stands for its state.
    static SIMULATOR: RefCell<Option<Rc<(Driver, AtomicU64)>>> = const { RefCell::new(None) };
}

/// loom cannot see into the simulator. So each call whose order matters first changes an atomic,
/// which lets loom try other threads before it, and orders no memory.
fn forward(function: &str, call: impl FnOnce(&Driver) -> Result<(), CallError>) -> CUresult {
    let (simulator, state) = &*SIMULATOR.with_borrow(Clone::clone).unwrap();
    let is_the_threads_own = function.ends_with("Current") || function.starts_with("cuThread");
    if !is_the_threads_own {
        state.fetch_add(1, Ordering::Relaxed);
    }
    call(simulator).map_or_else(|error| error.status(), |()| CUresult::CUDA_SUCCESS)
}

macro_rules! forwarders {
    ($($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        #[allow(nonstandard_style)]
        fn prototypes() -> Prototypes {
            $(unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                // SAFETY: the caller keeps the function's contract.
                forward(stringify!($name), |driver| unsafe { driver.$name($($argument),*) })
            })*
            Prototypes { $($name: Some($name)),* }
        }
    };
}

with_functions!(forwarders);
