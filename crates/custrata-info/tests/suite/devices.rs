use std::sync::mpsc;

use custrata_driver::sys::{CUdevice_attribute as Raw, CUresult};
use custrata_driver::{Device, ErrorKind, Result};
use custrata_info::attribute::{self, ComputeMode};
use custrata_info::{DeviceInfo, Error, devices, is_available, peer_matrix};
use custrata_sim::{Builder, Simulator};
use custrata_testkit::{Gpu, child_process, child_role, on_both_drivers};
use serde_json::json;

/// An H100's attributes as its driver reports them: id, name, value.
const H100: &str = include_str!("../../../custrata-sim/src/h100.tsv");

fn first_device(builder: Builder) -> DeviceInfo {
    DeviceInfo::query(&builder.build().driver(), 0).unwrap()
}

on_both_drivers!(a_device_describes_itself);
fn a_device_describes_itself(gpu: &Gpu) -> Result<()> {
    let info = gpu.device().info()?;
    let all = devices(gpu.driver())?;
    assert_eq!((all.len(), &all[0]), (Device::count(gpu.driver())?, &info));
    assert!(!info.name.is_empty() && !info.name.contains('\0'));
    assert_eq!(info.total_memory_bytes, gpu.context.memory_info()?.total_bytes);
    assert_eq!(info.warp_size, 32);
    assert!(info.cores >= Some(64 * info.sm_count as u32) && info.sm_count > 0);
    assert!(info.theoretical_bandwidth.gb_s() > 10.0);
    let groups: Vec<_> = info.uuid.to_string().split('-').map(str::len).collect();
    assert_eq!(groups, [3, 8, 4, 4, 4, 12]);
    let [bus, device] =
        [attribute::PCI_BUS_ID, attribute::PCI_DEVICE_ID].map(|a| info.attribute(a));
    let address = format!(":{:02X}:{:02X}.", bus?, device?);
    assert!(info.pci_bus_id.to_uppercase().contains(&address), "{}", info.pci_bus_id);
    Ok(())
}

on_both_drivers!(the_peer_matrix_agrees_with_the_devices);
fn the_peer_matrix_agrees_with_the_devices(gpu: &Gpu) -> Result<()> {
    let matrix = peer_matrix(gpu.driver())?;
    let device = |ordinal| Device::new(gpu.driver(), ordinal);
    assert_eq!(matrix.len(), Device::count(gpu.driver())?);
    for (from, row) in matrix.iter().enumerate() {
        assert!(row.len() == matrix.len() && !row[from]);
        for (to, &can) in row.iter().enumerate() {
            assert_eq!(can, device(from)?.can_access(&device(to)?)?);
        }
    }
    Ok(())
}

on_both_drivers!(a_missing_device_is_a_typed_error);
fn a_missing_device_is_a_typed_error(gpu: &Gpu) -> Result<()> {
    let visible = Device::count(gpu.driver())?;
    for ordinal in [visible, 1 << 32, usize::MAX] {
        let error = DeviceInfo::query(gpu.driver(), ordinal).unwrap_err();
        assert!(matches!(error, Error::NoSuchDevice { count, .. } if count == visible));
        let error = custrata_driver::Error::from(error);
        assert!(error.kind() == ErrorKind::NotFound && error.detail::<Error>().is_some());
    }
    Ok(())
}

on_both_drivers!(a_host_function_may_not_ask);
fn a_host_function_may_not_ask(gpu: &Gpu) -> Result<()> {
    let (stream, device, (send, answer)) = (gpu.stream()?, gpu.device().clone(), mpsc::channel());
    stream.host_function(move || _ = send.send(device.info().map_err(|error| error.kind())))?;
    stream.synchronize()?;
    assert_eq!(answer.recv().unwrap(), Err(ErrorKind::NotAllowed));
    Ok(())
}

#[test]
fn an_h100_has_its_known_figures_and_asking_creates_no_context() {
    let sim = Simulator::new();
    let info = DeviceInfo::query(&sim.driver(), 0).unwrap();
    assert_eq!((info.compute_capability.sm_name().as_str(), info.cores), ("sm_90", Some(16_896)));
    assert_eq!(info.theoretical_bandwidth.gb_s(), 3352.32);
    assert_eq!(sim.calls_to("cuDevicePrimaryCtxRetain") + sim.calls_to("cuCtxCreate"), 0);
}

#[test]
fn every_attribute_is_in_the_map_under_its_own_name() {
    let numbered = (1..Raw::CU_DEVICE_ATTRIBUTE_MAX.0)
        .fold(Simulator::builder(), |builder, id| builder.attribute(id, id as i32));
    let attributes = first_device(numbered).attributes;
    let rows = H100.lines().filter_map(|line| {
        let mut cells = line.split('\t');
        // The recording has an older name for this attribute.
        Some((cells.next()?.parse().ok()?, cells.next()?.replace("_ADDRESS_", "_MEMORY_")))
    });
    let expected: Vec<(i32, String)> = rows.collect();
    assert_eq!(attributes.len(), expected.len());
    for (id, name) in expected {
        assert_eq!(attributes.get(name.as_str()), Some(&id), "{name}");
    }
}

#[test]
fn attributes_have_their_own_types() -> custrata_info::Result<()> {
    let builder = Simulator::builder()
        .attribute(Raw::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE.0, 3)
        .attribute(Raw::CU_DEVICE_ATTRIBUTE_GPU_PCI_SUBSYSTEM_ID.0, -1);
    let info = first_device(builder);
    assert_eq!(info.attribute(attribute::COMPUTE_MODE)?, ComputeMode::ExclusiveProcess);
    assert_eq!(info.attribute(attribute::GPU_PCI_SUBSYSTEM_ID)?, u32::MAX);
    assert_eq!(info.attribute(attribute::NUMA_ID)?, -1);
    assert!(info.attribute(attribute::ECC_ENABLED)? && !info.attribute(attribute::INTEGRATED)?);
    Ok(())
}

#[test]
fn an_attribute_that_the_driver_lacks_is_unsupported() {
    let sim = Simulator::new();
    let earlier = Raw::CU_DEVICE_ATTRIBUTE_NUMA_ID.0 - 1;
    sim.fail_function("cuDeviceGetAttribute", earlier.into(), CUresult::CUDA_ERROR_INVALID_VALUE);
    let info = DeviceInfo::query(&sim.driver(), 0).unwrap();
    assert!(!info.attributes.contains_key("NUMA_ID"));
    let error = custrata_driver::Error::from(info.attribute(attribute::NUMA_ID).unwrap_err());
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("NUMA_ID"));
}

#[test]
fn any_failing_call_fails_the_query() {
    let sim = Simulator::new();
    let before = sim.calls();
    devices(&sim.driver()).unwrap();
    for skip in 0..sim.calls() - before {
        sim.fail_call(skip, CUresult::CUDA_ERROR_UNKNOWN);
        let error = custrata_driver::Error::from(devices(&sim.driver()).unwrap_err());
        assert_eq!(error.status(), Some(CUresult::CUDA_ERROR_UNKNOWN));
    }
}

#[test]
fn a_gddr_device_loses_bandwidth_only_with_ecc_on() {
    let with_ecc = |on| {
        let builder = Simulator::builder()
            .attribute(Raw::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE.0, 1_850_000)
            .attribute(Raw::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH.0, 384)
            .attribute(Raw::CU_DEVICE_ATTRIBUTE_ECC_ENABLED.0, on);
        first_device(builder).theoretical_bandwidth.gb_s()
    };
    assert_eq!([0, 1].map(with_ecc), [177.6, 142.08]);
}

#[test]
fn a_device_of_the_future_is_described_without_guesses() {
    let major = Raw::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR.0;
    let info = first_device(Simulator::builder().attribute(major, 17));
    assert_eq!((info.compute_capability.sm_name().as_str(), info.cores), ("sm_170", None));
    assert!(matches!(info.architecture(), Err(Error::UnknownArchitecture(_))));
}

#[test]
fn hidden_devices_are_left_out_and_the_rest_renumbered() {
    let machine = || Simulator::builder().devices(3).without_peer_access(2, 0);
    let all = devices(&machine().build().driver()).unwrap();
    let driver = machine().visible_devices(&format!("{},0", all[2].uuid)).build().driver();
    let seen: Vec<_> = devices(&driver).unwrap().iter().map(|it| (it.ordinal, it.uuid)).collect();
    assert_eq!(seen, [(0, all[2].uuid), (1, all[0].uuid)]);
    assert_eq!(peer_matrix(&driver).unwrap(), [[false, false], [true, false]]);
}

/// Runs the calling test again with one more variable, and there checks that CUDA is absent.
fn unavailable_with(variable: &str, value: &str) {
    if child_role().is_some() {
        return assert!(!is_available());
    }
    let output = child_process("ask").env(variable, value).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
fn without_a_driver_cuda_is_just_unavailable() {
    unavailable_with("CUSTRATA_DRIVER", "/no/such/libcuda.so.1");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_is_available_until_every_device_is_hidden() {
    assert!(is_available() || child_role().is_some());
    // Unlike an empty value, this reaches a child under compute-sanitizer.
    unavailable_with("CUDA_VISIBLE_DEVICES", "-1");
}

#[test]
fn a_device_serializes() {
    let info = first_device(Simulator::builder());
    let value = serde_json::to_value(&info).unwrap();
    assert_eq!(value["compute_capability"], "9.0");
    assert_eq!(value["uuid"], info.uuid.to_string());
    assert_eq!(value["theoretical_bandwidth_gb_s"], 3352.32);
    assert_eq!(json!(info.theoretical_bandwidth), json!({ "bytes_per_second": 3352.32e9 }));
    assert_eq!(value["attributes"]["WARP_SIZE"], 32);
}
