use serde_json::json;

use crate::{Run, command, custrata, run};

fn without_a_driver(arguments: &[&str]) -> Run {
    run(command().args(arguments).env("CUSTRATA_DRIVER", "/no/such/libcuda.so.1"))
}

#[test]
fn info_reports_each_device_and_the_peer_matrix() {
    let report = custrata(["info", "--driver", "sim", "--json"]).json();
    assert_eq!((&report["driver"], &report["peer_matrix"]), (&json!("sim"), &json!([[false]])));
    let device = &report["devices"][0];
    assert_eq!(device["name"], "Simulated NVIDIA H100 80GB HBM3");
    assert_eq!([&device["compute_capability"], &device["sm_name"]], ["9.0", "sm_90"]);
    assert_eq!(device["theoretical_bandwidth_gb_s"], 3352.32);
    assert_eq!(device["attributes"]["MULTIPROCESSOR_COUNT"], 132);
}

#[test]
fn the_text_has_the_same_facts() {
    let text = custrata(["info", "--driver", "sim"]).stdout;
    for fact in
        ["(simulator)", "9.0 (sm_90)", "3352.3 GB/s", "79.18 GiB", "peer access", "L2_CACHE"]
    {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
}

#[test]
fn asking_for_cuda_without_a_driver_gives_the_cause_and_the_remedy() {
    for name in ["info", "bandwidth"] {
        let run = without_a_driver(&[name, "--driver", "cuda", "--json"]);
        assert!(run.error().contains("tried /no/such/libcuda.so.1") && run.stdout.is_empty());
        assert!(run.error().contains("install an NVIDIA driver"));
    }
}

#[test]
fn falling_back_to_the_simulator_is_announced() {
    let run = without_a_driver(&["info", "--json"]);
    assert!(run.json()["driver"] == "sim" && run.stderr.contains("simulator"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_device_is_listed_unless_it_is_hidden() {
    let arguments = ["info", "--driver", "cuda", "--json"];
    let seeing =
        |visible: &str| run(command().args(arguments).env("CUDA_VISIBLE_DEVICES", visible));
    let report = custrata(arguments).json();
    assert!(report["devices"][0]["theoretical_bandwidth_gb_s"].as_f64() > Some(10.0));
    let uuid = report["devices"][0]["uuid"].as_str().unwrap();
    let alone = seeing(uuid).json();
    assert_eq!(
        (&alone["devices"][0]["uuid"], &alone["peer_matrix"]),
        (&json!(uuid), &json!([[false]]))
    );
    assert!(seeing("-1").error().contains("CUDA_VISIBLE_DEVICES"));
}

#[test]
fn a_full_standard_error_does_not_change_the_exit_code() {
    let mut command = crate::command();
    command.args(["info", "--driver=cuda"]).env("CUSTRATA_DRIVER", "/nowhere/libcuda.so.1");
    command.stderr(std::fs::File::options().write(true).open("/dev/full").unwrap());
    assert_eq!(command.status().unwrap().code(), Some(1));
}
