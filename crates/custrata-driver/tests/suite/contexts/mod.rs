//! Contexts, their streams, peer access and green contexts.

/// As `on_both_drivers!`, for `fn NAME(device: &Device, sim: Option<&Simulator>)`, which starts
/// with no context on any device. The real one runs in a process of its own.
macro_rules! on_unused_devices {
    ($name:ident) => {
        mod $name {
            #[test]
            fn simulated() {
                crate::contexts::run_simulated(super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                crate::contexts::run_real(super::$name);
            }
        }
    };
}

mod foreign;
mod green;
mod peer;
mod primary;
mod process;
mod settings;
mod simulator;
mod streams;
mod threads;

use std::ptr;

use custrata_driver::sys::CUcontext;
use custrata_driver::{Device, Driver, Result};
use custrata_sim::Simulator;
use custrata_testkit::in_own_process;

type Body = fn(&Device, Option<&Simulator>) -> Result<()>;

fn run_simulated(body: Body) {
    let sim = Simulator::builder().devices(2).build();
    body(&Device::new(&sim.driver(), 0).unwrap(), Some(&sim)).unwrap();
    assert_eq!(sim.finish(), []);
}

fn run_real(body: Body) {
    in_own_process(|| body(&Device::new(&Driver::load().unwrap(), 0).unwrap(), None).unwrap());
}

/// Retains the primary context as another library would.
fn retain_raw(device: &Device) -> Result<CUcontext> {
    let mut raw = ptr::null_mut();
    // SAFETY: the pointer is to a live local.
    unsafe { device.driver().cuDevicePrimaryCtxRetain(&raw mut raw, device.as_raw()) }?;
    Ok(raw)
}

/// Releases the retain of [`retain_raw`].
fn release_raw(device: &Device) -> Result<()> {
    // SAFETY: the tests call this once for each retain.
    Ok(unsafe { device.driver().cuDevicePrimaryCtxRelease(device.as_raw()) }?)
}
