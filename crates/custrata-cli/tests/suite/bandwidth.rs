use serde_json::{Value, json};

use crate::custrata;

/// Checks that every route was timed at every size.
fn assert_complete(report: &Value) {
    let routes = report["routes"].as_array().unwrap();
    let has = |labels: [&str; 3]| {
        routes.iter().any(|route| [&route["from"], &route["to"], &route["method"]] == labels)
    };
    for kind in ["pageable", "pinned", "write_combined", "registered", "managed", "device"] {
        assert!(has([kind, "device", "copy"]) && has(["device", kind, "copy"]), "{kind}");
    }
    assert!(has(["pinned", "pinned", "copy"]) && has(["pinned", "device", "both_ways"]));
    assert!(has(["managed", "device", "migrate"]) && has(["managed", "host", "migrate"]));
    for route in routes {
        let results = route["results"].as_array().unwrap();
        let sizes: Value = results.iter().map(|figure| figure["bytes"].clone()).collect();
        assert_eq!(sizes, report["sizes"], "{route}");
        assert!(results.iter().all(|figure| figure["gb_s"].as_f64() > Some(0.0)), "{route}");
    }
}

#[test]
fn every_route_is_timed_at_every_size() {
    let report =
        custrata(["bandwidth", "--driver", "sim", "--sizes", "70000,1,1", "--json"]).json();
    assert_eq!((&report["sizes"], &report["simulated"]), (&json!([1, 70_000]), &json!(true)));
    assert_eq!(report["theoretical_bandwidth_gb_s"], 3352.32);
    assert_complete(&report);
}

#[test]
fn simulated_figures_are_marked_as_simulated() {
    let text = custrata(["bandwidth", "--driver", "sim", "--sizes", "4KiB"]).stdout;
    assert!(text.lines().next().unwrap().contains("not a GPU's"), "{text}");
    assert!(text.contains("theoretical 3352.3 GB/s") && !text.contains('%'), "{text}");
}

#[test]
fn sizes_out_of_range_and_missing_devices_are_refused() {
    for size in ["0", "4097MiB"] {
        assert!(custrata(["bandwidth", "--sizes", size]).error().contains("1 byte to 4GiB"));
    }
    let run = custrata(["bandwidth", "--driver", "sim", "--device", "7"]);
    assert!(run.error().contains("no device 7"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_gpu_is_timed_on_every_route() {
    let report = custrata(["bandwidth", "--driver", "cuda", "--sizes", "1,4MiB", "--json"]).json();
    assert_eq!(report["simulated"], false);
    assert_complete(&report);
}
