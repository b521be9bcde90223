//! Lists the GPUs, and says how a kernel would best fill each.

use custrata_info::{Driver, KernelUsage, Version, attribute};

fn main() -> custrata_info::Result<()> {
    let driver = Driver::load().unwrap_or_else(|why| {
        eprintln!("{why}\nshowing the simulator's device instead\n");
        custrata_sim::Simulator::new().driver()
    });
    println!("driver: CUDA {}; bindings: CUDA {}", driver.version(), Version::BINDINGS);

    let kernel = KernelUsage::new().registers(48).shared_bytes(16 << 10);
    for device in custrata_info::devices(&driver)? {
        println!("{}: {} ({})", device.ordinal, device.name, device.compute_capability.sm_name());
        println!(
            "  {} MiB at up to {}",
            device.total_memory_bytes >> 20,
            device.theoretical_bandwidth
        );
        println!("  {} KiB of L2 cache", device.attribute(attribute::L2_CACHE_SIZE)? >> 10);
        if let Some(best) = device.architecture().ok().and_then(|sm| sm.best_block_size(kernel)) {
            println!(
                "  with 48 registers and 16 KiB shared, blocks of {} fill {:.0}% (limiter: {})",
                best.threads,
                best.fraction * 100.0,
                best.limiter
            );
        }
    }
    Ok(())
}
