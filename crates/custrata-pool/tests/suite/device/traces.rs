//! How tightly whole programs are packed, and how often they call the driver. Neither depends on
//! timing, so the simulator's figures are those of a real device.

use custrata_driver::Result;
use custrata_pool::{DevicePool, Stats};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, simulate};

use super::workloads::{RECORDED, Random, Trace};

/// The figures after each pass.
fn replay(gpu: &Gpu, limit: Option<f64>, passes: &[Trace]) -> Result<Vec<Stats>> {
    let peak = passes.iter().map(Trace::peak_live).max().unwrap();
    let limit = limit.map(|ratio| (peak as f64 * ratio) as usize);
    let pool = DevicePool::builder(&gpu.context).limit(limit).build()?;
    let allocator = pool.raw_allocator(&gpu.stream()?)?;
    let stats: Result<Vec<_>> =
        passes.iter().map(|pass| pass.replay(&allocator).map(|_| pool.stats())).collect();
    assert_eq!(
        pool.stats().peak_requested_bytes,
        if stats.is_ok() { peak } else { pool.stats().peak_requested_bytes }
    );
    stats
}

#[test]
#[ignore]
fn explore() {
    let all = RECORDED
        .iter()
        .map(|(n, t)| (n.to_string(), Trace::parse(t)))
        .chain((0..5).map(|s| (format!("syn{s}"), Trace::synthetic(s))));
    for (name, trace) in all {
        for scale in [1.0, 0.3] {
            let trace = trace.resized(|s| (s as f64 * scale) as usize);
            simulate(Simulator::builder(), |gpu| {
                let show = |s: Result<Vec<Stats>>| match s {
                    Ok(s) => format!(
                        "{:.3} {} {:?}",
                        s.last().unwrap().peak_reserved_bytes as f64
                            / s.last().unwrap().peak_requested_bytes as f64,
                        s[0].driver_calls,
                        s.windows(2)
                            .map(|w| w[1].driver_calls - w[0].driver_calls)
                            .collect::<Vec<_>>()
                    ),
                    Err(_) => "OOM".into(),
                };
                let same = vec![trace.clone(); 3];
                let mut random = Random(1);
                let jit: Vec<_> = (0..6).map(|_| trace.jittered(&mut random)).collect();
                println!(
                    "{name} {}MiB: free {} | 1.02 {} | 1.03 {} | jit {}",
                    trace.peak_live() >> 20,
                    show(replay(gpu, None, &same)),
                    show(replay(gpu, Some(1.02), &same)),
                    show(replay(gpu, Some(1.03), &same)),
                    show(replay(gpu, Some(1.03), &jit))
                );
                Ok(())
            });
        }
    }
}
