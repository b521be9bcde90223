//! What only the simulator can show of contexts: several devices, and misuse.

use std::{ptr, thread};

use custrata_driver::sys::{CUdevResource, CUdevResourceType, CUdevice_attribute, CallError};
use custrata_driver::{Device, Result};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::simulate;

const BUS: CUdevice_attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID;

fn code(outcome: Result<(), CallError>) -> u32 {
    outcome.err().map_or(0, |error| error.status().0)
}

#[test]
fn visible_devices_are_numbered_as_listed() -> Result<()> {
    let first_bus = Device::new(&Simulator::new().driver(), 0)?.raw_attribute(BUS)?;
    for (list, shown) in [
        ("2,0", vec![2, 0]),
        (" 1 , 2", vec![1, 2]),
        ("0,2,-1,1", vec![0, 2]),
        ("1,7,0", vec![1]),
        ("GPU-63757374-7261-7461-2D73-696d2d677002,0", vec![2, 0]),
        ("GPU-6375", vec![]),
        ("1,1", vec![]),
        ("", vec![]),
    ] {
        let driver = Simulator::builder().devices(3).visible_devices(list).build().driver();
        let installed_as = |n| Ok(Device::new(&driver, n)?.raw_attribute(BUS)? - first_bus);
        let found: Result<Vec<_>> = (0..Device::count(&driver)?).map(installed_as).collect();
        assert_eq!(found?, shown, "{list:?}");
    }
    Ok(())
}

#[test]
fn a_prohibited_device_gives_no_context() -> Result<()> {
    let mode = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE;
    let device = Device::new(&Simulator::builder().attribute(mode.0, 2).build().driver(), 0)?;
    assert_eq!(device.primary_context().unwrap_err().status().map(|status| status.0), Some(999));
    assert_eq!(device.primary_state()?.own_retains, 0);
    Ok(())
}

#[test]
fn the_driver_keeps_no_count_of_peer_access_and_limits_peers() {
    simulate(Simulator::builder().devices(10), |gpu| {
        let open = |ordinal| Device::new(gpu.driver(), ordinal)?.primary_context();
        let contexts = (0..10).map(open).collect::<Result<Vec<_>>>()?;
        let _current = gpu.context.make_current()?;
        // SAFETY: the contexts are alive.
        let on =
            |n: usize| code(unsafe { gpu.driver().cuCtxEnablePeerAccess(contexts[n].as_raw(), 0) });
        // SAFETY: as above.
        let off =
            |n: usize| code(unsafe { gpu.driver().cuCtxDisablePeerAccess(contexts[n].as_raw()) });
        assert_eq!([on(0), on(1), on(1), off(1), off(1)], [217, 0, 704, 0, 705]);
        assert_eq!((1..10).map(on).collect::<Vec<_>>(), [0, 0, 0, 0, 0, 0, 0, 0, 711]);
        Ok(())
    });
}

#[test]
fn misuse_of_a_green_context_is_reported() {
    simulate(Simulator::builder(), |gpu| {
        let (driver, mut all) = (gpu.driver(), CUdevResource::default());
        let (mut description, mut green) = (ptr::null_mut(), ptr::null_mut());
        let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: every pointer is to a live local, and the simulator checks the handles.
        unsafe {
            driver.cuDeviceGetDevResource(
                0,
                &raw mut all,
                CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM,
            )?;
            driver.cuDevResourceGenerateDesc(&raw mut description, &raw mut all, 1)?;
            driver.cuGreenCtxCreate(&raw mut green, description, 0, 1)?;
            driver.cuGreenCtxStreamCreate(&raw mut stream, green, 1, 0)?;

            driver.cuCtxFromGreenCtx(&raw mut context, green)?;
            driver.cuCtxPushCurrent(context)?;
            driver.cuCtxSynchronize()?;
            let address = context.addr();
            let enter = || driver.cuCtxPushCurrent(ptr::without_provenance_mut(address));
            thread::scope(|scope| scope.spawn(enter).join().unwrap())?;
            driver.cuGreenCtxDestroy(green)?;
        }
        let found = gpu.sim.as_ref().unwrap().take_violations();
        let kinds: Vec<_> = found.iter().map(|violation| violation.kind()).collect();
        assert_eq!(kinds, [ViolationKind::WrongContext, ViolationKind::Leak]);
        Ok(())
    });
}
