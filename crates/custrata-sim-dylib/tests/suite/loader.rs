//! The loader, against real shared libraries.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, ptr};

use custrata_driver::{Device, ErrorKind, LaunchConfig};
use custrata_sys::{CUresult, Driver, LoadError, Problem, Version, load_from_candidates};
use custrata_testkit::{Kernels, MIB, child_role, in_own_environment};

use crate::{simulator_library, with_environment};

fn load_from(candidates: &[&Path]) -> Result<Driver, LoadError> {
    // SAFETY: the only libraries named are the simulator and the C library.
    unsafe { load_from_candidates(candidates) }
}

fn round_trip(driver: &Driver) -> custrata_driver::Result<()> {
    let stream = Device::new(driver, 0)?.primary_context()?.new_stream()?;
    let bytes: Vec<u8> = (0..MIB).map(|i| (i % 251) as u8).collect();
    assert!(stream.download(&stream.upload(&bytes)?)? == bytes);
    Ok(())
}

#[test]
fn custrata_driver_names_the_library_and_one_library_is_one_driver() {
    with_environment(&[("CUSTRATA_SIM_DEVICES", " 3 ")], || {
        let driver = Driver::load().unwrap();
        assert_eq!(Path::new(driver.origin()), simulator_library());
        assert_eq!((driver.version(), Device::count(&driver).unwrap()), (Version::BINDINGS, 3));
        assert_eq!(Driver::load().unwrap(), driver);
        round_trip(&driver).unwrap();
    });
}

#[test]
fn launches_run_their_ptx_keep_their_contract_and_explain_their_faults() {
    let launch = || -> custrata_driver::Result<()> {
        let stream = Device::new(&Driver::load()?, 0)?.new_stream()?;
        let (kernels, mut values) = (Kernels::load(stream.context())?, stream.upload(&[1_u32, 2])?);
        kernels.increase(&stream, &mut values, 5)?;
        assert_eq!(stream.download(&values)?, [6, 7]);
        // SAFETY: the simulator checks every access.
        unsafe {
            stream.launch(&kernels.module.function("increase")?, 2, (&values, 2_usize, 1))?;
            stream.launch(&kernels.module.function("spin")?, LaunchConfig::new(1, 1), u64::MAX)?;
        }
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains("`spin`") && error.contains("after 5000 steps"), "{error}");
        Ok(())
    };
    let library = simulator_library();
    let variables =
        [("CUSTRATA_DRIVER", library.to_str().unwrap()), ("CUSTRATA_SIM_STEP_LIMIT", "5000")];
    let text = in_own_environment(&variables, || launch().unwrap());
    assert!(
        child_role().is_some() || text.matches("BrokenContract: kernel `increase`").count() == 1,
        "{text}"
    );
}

#[test]
fn the_library_has_every_function_of_the_table() {
    with_environment(&[], || {
        let driver = Driver::load().unwrap();
        let names = custrata_sys::Function::ALL.iter().map(|function| function.name());
        assert_eq!(names.filter(|name| !driver.has(name)).collect::<Vec<_>>(), [""; 0]);
    });
}

#[test]
fn a_missing_function_fails_only_its_own_call() {
    let settings = [("CUSTRATA_SIM_VERSION", "12080"), ("CUSTRATA_SIM_WITHOUT", "cuCtxGetId")];
    with_environment(&settings, || {
        let driver = Driver::load().unwrap();
        round_trip(&driver).unwrap();
        // SAFETY: the call is refused before it looks at its arguments.
        let error = unsafe { driver.cuCtxGetId(ptr::null_mut(), &mut 0) }.unwrap_err();
        let message = error.to_string();
        assert!(["cuCtxGetId", "12.0", "12.8", "update"].iter().all(|part| message.contains(part)));
        assert_eq!(custrata_driver::Error::from(error).kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn a_driver_that_cannot_serve_is_refused_with_a_remedy() {
    let refused = |setting, check: fn(&Problem) -> bool, remedy| {
        with_environment(&[setting], || {
            let error = Driver::load().unwrap_err();
            assert!(matches!(error.attempts(), [only] if check(only.problem())), "{error}");
            assert!(error.to_string().contains(remedy), "{error}");
        });
    };
    let too_old = |problem: &Problem| *problem == Problem::TooOld(Version::new(11, 8));
    refused(("CUSTRATA_SIM_VERSION", "11080"), too_old, "only CUDA 11.8; update");
    let stub = |p: &Problem| matches!(p, Problem::CannotStart(e) if e.status() == CUresult(34));
    refused(("CUSTRATA_SIM_INIT_STATUS", "34"), stub, "`stubs` folder");
    refused(
        ("CUSTRATA_SIM_DEVICES", "0"),
        |p| matches!(p, Problem::CannotStart(_)),
        "CUDA_VISIBLE_DEVICES",
    );
    refused(("CUSTRATA_DRIVER", "libm.so.6"), |p| *p == Problem::NotADriver("cuInit"), "libm.so.6");
    refused(
        ("CUSTRATA_DRIVER", "/nowhere/libcuda.so"),
        |p| matches!(p, Problem::CannotOpen(_)),
        "/nowhere/",
    );
}

#[test]
fn a_driver_off_the_search_path_is_found_and_its_absence_lists_every_place() {
    with_environment(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let (by_name, in_folder) =
            (Path::new("libcuda-absent.so.1"), folder.path().join("libcuda.so.1"));
        let message = load_from(&[by_name, &in_folder]).unwrap_err().to_string();
        for part in ["libcuda-absent.so.1", in_folder.to_str().unwrap(), "CUSTRATA_DRIVER"] {
            assert!(message.contains(part), "{message}");
        }
        fs::write(&in_folder, "not a library").unwrap();
        assert_eq!(load_from(&[by_name, &in_folder]).unwrap_err().attempts().len(), 2);

        fs::remove_file(&in_folder).unwrap();
        symlink(simulator_library(), &in_folder).unwrap();
        round_trip(&load_from(&[by_name, &in_folder]).unwrap()).unwrap();
    });
}

#[test]
fn with_no_setting_the_search_covers_the_loader_path_and_wsl() {
    with_environment(&[("CUSTRATA_DRIVER", ""), ("CUDA_VISIBLE_DEVICES", "")], || {
        let error = Driver::load().unwrap_err();
        let tried: Vec<_> = error.attempts().iter().map(|attempt| attempt.path()).collect();
        assert_eq!(tried, ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"].map(Path::new));
    });
}
