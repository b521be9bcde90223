//! Settings from the environment. Each case has a process of its own.

use custrata_sim::{Driver, SettingError, Simulator, Version};
use custrata_testkit::in_own_environment;

fn configured() -> Result<Driver, SettingError> {
    Ok(Simulator::builder().with_environment()?.build().driver())
}

fn devices(driver: &Driver) -> i32 {
    let mut count = 0;
    unsafe { driver.cuDeviceGetCount(&mut count) }.map(|()| count).unwrap()
}

#[test]
fn the_variables_configure_the_simulator() {
    let variables = [
        ("CUSTRATA_SIM_DEVICES", " 3 "),
        ("CUDA_VISIBLE_DEVICES", "2,0"),
        ("CUSTRATA_SIM_MEMORY", "4KiB"),
        ("CUSTRATA_SIM_SEED", ""),
        ("CUSTRATA_SIM_VERSION", "12080"),
        ("CUSTRATA_SIM_WITHOUT", "cuMemCreate, cuMemMap,"),
    ];
    in_own_environment(&variables, || {
        let (driver, mut bytes) = (configured().unwrap(), 0);
        unsafe { driver.cuDeviceTotalMem(&mut bytes, 1) }.unwrap();
        assert_eq!((devices(&driver), bytes, driver.version()), (2, 4096, Version::new(12, 8)));
        let has = ["cuMemCreate", "cuMemMap", "cuMemAlloc"].map(|name| driver.has(name));
        assert_eq!(has, [false, false, true]);
    });
}

#[test]
fn hiding_the_real_gpus_leaves_the_default_device() {
    in_own_environment(&[("CUDA_VISIBLE_DEVICES", "")], || {
        assert_eq!(devices(&configured().unwrap()), 1);
    });
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (name, value) in [
        ("CUSTRATA_SIM_DEVICES", "65"),
        ("CUSTRATA_SIM_MEMORY", "0.5"),
        ("CUSTRATA_SIM_SEED", "-1"),
        ("CUSTRATA_SIM_VERSION", "12"),
        ("CUSTRATA_SIM_WITHOUT", "cuMemAlloc_v2"),
    ] {
        in_own_environment(&[(name, value)], || {
            let message = configured().unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(value), "{message}");
        });
    }
}
