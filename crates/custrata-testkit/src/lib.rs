//! Runs one test body on both drivers.
//!
//! [`on_both_drivers!`] makes two tests of a function: `::simulated`, under several seeds, and
//! `::real`, which is ignored unless asked for and fails without a GPU.

pub mod kernels;
pub mod seeds;
pub mod traces;
pub mod waits;

use std::cell::RefCell;
use std::process::Command;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use custrata_driver::{Context, Device, Driver, Result, Stream};
use custrata_sim::{Builder, Simulator};

pub use crate::kernels::Kernels;

/// 1,024 bytes.
pub const KIB: usize = 1 << 10;
/// 1,024 KiB.
pub const MIB: usize = 1 << 20;
/// Long enough on a real GPU for the host to get ahead.
pub const LATE: Duration = Duration::from_millis(20);

const SEEDS: std::ops::Range<u64> = 0..3;
const CHILD: &str = "CUSTRATA_TEST_CHILD";

/// What a test body gets.
#[derive(Debug)]
pub struct Gpu {
    /// The primary context of device 0.
    pub context: Context,
    /// The simulator, with two devices, or `None` on a GPU. Use it only for what hardware cannot
    /// show, such as call counts.
    pub sim: Option<Simulator>,
}

impl Gpu {
    /// The driver.
    pub fn driver(&self) -> &Driver {
        self.context.driver()
    }

    /// Device 0.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// A new stream.
    pub fn stream(&self) -> Result<Stream> {
        self.context.new_stream()
    }

    /// The test kernels.
    pub fn kernels(&self) -> Result<Kernels> {
        Kernels::load(&self.context)
    }

    /// The primary context of device 1; where there is none, it says that the test is skipped.
    pub fn second_context(&self) -> Result<Option<Context>> {
        if Device::count(self.driver())? < 2 {
            eprintln!("skipped: {} needs two GPUs", test_name());
            return Ok(None);
        }
        Device::new(self.driver(), 1)?.primary_context().map(Some)
    }
}

/// Holds a stream's later work back until it is dropped. On a real GPU, host functions of other
/// streams may be held back too, and freeing plain memory or loading a module blocks.
#[derive(Debug)]
pub struct Stall {
    _release: Arc<mpsc::Sender<()>>,
}

impl Stall {
    /// Stalls `stream`.
    pub fn new(stream: &Stream) -> Result<Self> {
        thread_local!(static STALLS: RefCell<Vec<Weak<mpsc::Sender<()>>>> = RefCell::default());
        let (release, released) = mpsc::channel();
        let _release = Arc::new(release);
        STALLS.with_borrow_mut(|stalls| {
            stalls.retain(|stall| stall.strong_count() > 0);
            // A free that is still queued would wait for the stall inside the driver, and hold up
            // the test's own calls. So finish the frees first, unless an earlier stall would block
            // them.
            if stalls.is_empty() {
                stream.context().device().wait_for_cleanup();
            }
            stalls.push(Arc::downgrade(&_release));
        });
        // With the timeout, a test fails where it would otherwise hang.
        stream.host_function(move || _ = released.recv_timeout(Duration::from_secs(10)))?;
        Ok(Self { _release })
    }
}

fn test_name() -> String {
    thread::current().name().unwrap_or_default().to_owned()
}

/// Runs `body` on one simulator, which must then report no violation and no leak.
pub fn simulate(builder: Builder, body: impl FnOnce(&Gpu) -> Result<()>) {
    let sim = builder.build();
    let context = Device::new(&sim.driver(), 0).and_then(|device| device.primary_context());
    let outcome = body(&Gpu { context: context.expect("a context"), sim: Some(sim.clone()) });
    let violations: Vec<_> = sim.finish().iter().map(ToString::to_string).collect();
    assert!(outcome.is_ok() && violations.is_empty(), "{outcome:?}, with {violations:#?}");
}

#[doc(hidden)]
pub fn run_simulated(body: impl Fn(&Gpu) -> Result<()>) {
    for seed in SEEDS {
        println!("seed {seed}");
        simulate(Simulator::builder().devices(2).seed(seed), &body);
    }
}

#[doc(hidden)]
pub fn run_real(body: impl Fn(&Gpu) -> Result<()>) {
    // Kept, because making a context takes longer than most tests.
    static CONTEXT: OnceLock<Result<Context>> = OnceLock::new();
    let open = || Device::new(&Driver::load()?, 0)?.primary_context();
    let context = CONTEXT.get_or_init(open).clone().expect("a GPU");
    body(&Gpu { context: context.clone(), sim: None }).unwrap();
    // A body that met a fault and still succeeded has caused it on purpose.
    if context.fault().is_none() {
        context.synchronize().unwrap();
    }
    context.device().wait_for_cleanup();
}

/// Whether compute-sanitizer is watching. It runs a context's streams one at a time, and slowly.
pub fn is_sanitized() -> bool {
    fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("libsanitizer-collection"))
}

/// The part that this process plays, if [`child_process`] started it.
pub fn child_role() -> Option<String> {
    env::var(CHILD).ok()
}

/// A command that runs the calling test alone in a new process, where [`child_role`] is `role`.
pub fn child_process(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().expect("the test's path"));
    command.args([&test_name(), "--exact", "--include-ignored", "--nocapture"]).env(CHILD, role);
    command
}

/// Runs `body` in a process of its own, for tests that fault or reset a real GPU's context.
pub fn in_own_process(body: impl FnOnce()) {
    if child_role().is_some() {
        return body();
    }
    passing_output(&mut child_process("alone"));
}

/// Runs `body` in a process of its own with these variables, and gives what that printed. A test
/// may do so several times, with different variables.
pub fn in_own_environment(variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    let role = format!("{variables:?}");
    match child_role() {
        None => return passing_output(child_process(&role).envs(variables.iter().copied())),
        Some(given) if given == role => body(),
        Some(_) => {}
    }
    String::new()
}

fn passing_output(child: &mut Command) -> String {
    let output = child.output().expect("a child process");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
    text
}

/// Makes `NAME::simulated` and `NAME::real` of `fn NAME(gpu: &Gpu) -> Result<()>`. After
/// `isolated`, the real one runs in a process of its own.
#[macro_export]
macro_rules! on_both_drivers {
    (isolated $name:ident) => {
        $crate::on_both_drivers!($name, $crate::in_own_process(|| $crate::run_real(super::$name)));
    };
    ($name:ident) => {
        $crate::on_both_drivers!($name, $crate::run_real(super::$name));
    };
    ($name:ident, $real:expr) => {
        mod $name {
            #[test]
            fn simulated() {
                $crate::run_simulated(super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                $real;
            }
        }
    };
}
