//! What `serde` writes. A key may be added, but never removed or renamed.

use custrata::info::{Architecture, KernelUsage};
use custrata::profile::{Profiler, Track};
use custrata::sim::Simulator;
use custrata::storage::{Tier, inspect};
use custrata::{Device, Result, Runtime};
use custrata_testkit::{Gpu, simulate};
use serde_json::{Value, json};

const POOL: &str = "requested_bytes reserved_bytes peak_requested_bytes peak_reserved_bytes \
                    cached_bytes pending_bytes largest_free_bytes live_blocks driver_calls";

#[track_caller]
fn assert_keys(value: &Value, keys: &str) {
    let mut wanted: Vec<_> = keys.split_whitespace().collect();
    let mut found: Vec<_> = value.as_object().expect("an object").keys().collect();
    wanted.sort();
    found.sort();
    assert_eq!(found, wanted);
}

fn on_simulator(body: impl FnOnce(&Gpu) -> Result<()>) {
    simulate(Simulator::builder().devices(2), body);
}

#[test]
fn of_information() {
    on_simulator(|gpu| {
        let info = gpu.device().info()?;
        let device = "ordinal name uuid pci_bus_id total_memory_bytes compute_capability sm_name \
                      sm_count cores warp_size theoretical_bandwidth_gb_s \
                      theoretical_bandwidth_gib_s attributes";
        assert_keys(&json!(info), device);
        let architecture = Architecture::of(info.compute_capability)?;
        let limits = "compute_capability warps_per_sm blocks_per_sm shared_bytes_per_sm";
        assert_keys(&json!(architecture), limits);
        let occupancy = json!(architecture.occupancy(KernelUsage::new(), 256)?);
        assert_keys(&occupancy, "threads blocks_per_sm warps_per_sm fraction limiter bounds");
        assert_keys(&occupancy["bounds"], "warps blocks registers shared_memory");

        assert_keys(&json!(gpu.context.memory_info()?), "free_bytes total_bytes");
        let link = gpu.device().link_to(&Device::new(gpu.driver(), 1)?)?;
        assert_keys(&json!(link), "access native_atomics array_access performance_rank");
        let kernel = "max_threads_per_block registers static_shared_bytes constant_bytes \
                      local_bytes ptx_target binary_target cluster";
        assert_keys(&json!(gpu.kernels()?.module.function("add")?.attributes()), kernel);
        let buffer = gpu.context.alloc::<u8>(1)?;
        let pointer = json!(gpu.context.pointer_info(buffer.address())?);
        let facts = "kind device allocation allocation_id device_address host_address exportable";
        assert_keys(&pointer, facts);
        assert_keys(&pointer["allocation"], "start end");
        assert_eq!(pointer["kind"], "device");
        Ok(())
    });
}

#[test]
fn of_a_runtime_its_pools_and_its_storage() {
    on_simulator(|gpu| {
        let folder = tempfile::tempdir()?;
        let runtime = Runtime::builder().context(&gpu.context).cache_dir(folder.path()).build()?;
        let (_buffer, stored) =
            (runtime.stream().alloc::<u8>(1000)?, runtime.storage().insert(&[1])?);
        stored.persist("a \"key\"")?;

        let stats = json!(runtime.stats());
        let pools = "device_pool pinned_pool host_pool array_pool";
        assert_keys(&stats, &format!("{pools} storage"));
        pools.split(' ').for_each(|pool| assert_keys(&stats[pool], POOL));
        assert_eq!(stats["device_pool"]["requested_bytes"], 1000);
        assert_eq!(stats["storage"]["objects"], 1);
        assert_keys(&stats["storage"], "device pinned host disk uploaded_bytes objects");
        for tier in [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk] {
            let keys = "bytes logical_bytes peak_bytes budget hits misses waits evictions bytes_in \
                        bytes_out";
            assert_keys(&stats["storage"][json!(tier).as_str().unwrap()], keys);
        }

        assert_keys(&json!(runtime.device_pool().labels())[0], "label bytes blocks");
        let layout = json!(runtime.device_pool().layout());
        assert_keys(&layout[0], "address bytes state label");
        assert!(layout.as_array().unwrap().iter().any(|segment| segment["state"] == "live"));
        let usage = json!(gpu.context.driver_pool()?.stats()?);
        assert_keys(&usage, "used_bytes reserved_bytes peak_used_bytes peak_reserved_bytes");

        let contents = json!(inspect::list(&folder)?);
        assert_keys(&contents, "objects in_use garbage unproven");
        assert_keys(&contents["in_use"], "sessions files bytes");
        assert_keys(
            &contents["objects"][0],
            "key bytes element_size tag written_unix_s file error",
        );
        assert_eq!(contents["objects"][0]["key"], "a \"key\"");

        let instance = runtime.instance()?;
        let limits = "sm_count concurrency warp_size max_threads_per_block max_block max_grid \
                      max_shared_bytes";
        assert_keys(&json!(instance.limits()), limits);
        assert_keys(&json!(instance.scratch_sizes()), "device flags pinned team");
        Ok(())
    });
}

#[test]
fn of_a_profile() {
    on_simulator(|gpu| {
        let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
        let mut values = stream.zeros(4)?;
        let profiler = Profiler::start(&gpu.context)?;
        kernels.increase(&stream, &mut values, 1)?;
        stream.synchronize()?;
        let report = profiler.finish();

        let found = json!(report);
        let (row, record) = (&found["rows"][0], &found["records"][0]);
        assert_keys(&found, "rows records lost");
        let keys = "name category count timed total_seconds min_seconds mean_seconds max_seconds \
                    share bytes";
        assert_keys(row, keys);
        assert_eq!([&row["name"], &row["category"]], ["increase", "launch"]);
        assert_eq!(row["total_seconds"], report.rows()[0].total.as_secs_f64());
        assert_keys(
            record,
            "name category track start_seconds duration_seconds timed bytes launch",
        );
        assert_keys(&record["launch"], "kernel grid block registers shared_bytes blocks_per_sm");
        assert_eq!(record["track"], json!({ "stream": stream.id() }));
        assert_eq!(json!(Track::Thread(1)), json!({ "thread": 1 }));
        Ok(())
    });
}
