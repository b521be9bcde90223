//! How tightly whole programs are packed, and how often they call the driver. Neither depends on
//! timing, so the simulator's figures are those of a real device.

use custrata_pool::{DevicePool, Stats};
use custrata_sim::Simulator;
use custrata_testkit::simulate;
use custrata_testkit::traces::{RECORDED, Random, Trace};

/// The figures after each pass, under a limit of `limit` times the peak of live bytes.
fn replay(passes: &[Trace], limit: Option<f64>) -> Vec<Stats> {
    let peak = passes.iter().map(Trace::peak_live).max().unwrap();
    let mut stats = Vec::new();
    simulate(Simulator::builder(), |gpu| {
        let limit = limit.map(|ratio| (peak as f64 * ratio) as usize);
        let pool = DevicePool::builder(&gpu.context).limit(limit).build()?;
        let allocator = pool.raw_allocator(&gpu.stream()?)?;
        for pass in passes {
            super::replay(pass, std::slice::from_ref(&allocator))?;
            // The simulator's count, which also has any call that the pool failed to count.
            let mut figures = pool.stats();
            figures.driver_calls = gpu.sim.as_ref().unwrap().calls();
            stats.push(figures);
        }
        assert_eq!(pool.stats().peak_requested_bytes, peak);
        Ok(())
    });
    stats
}

/// Checks a trace with no limit, under the tightest one, and with sizes that keep changing.
fn check(trace: &Trace, most_reserved: f64) {
    let passes = [trace.clone(), trace.clone(), trace.clone()];
    let unlimited = replay(&passes[..2], None);
    assert_eq!(unlimited[0].driver_calls, unlimited[1].driver_calls);
    let ratio = unlimited[1].peak_reserved_bytes as f64 / unlimited[1].peak_requested_bytes as f64;
    assert!(ratio <= most_reserved, "it reserved {ratio} times the live bytes");

    let tight = replay(&passes, Some(1.02));
    assert_eq!(tight[1].driver_calls, tight[2].driver_calls);

    let random = &mut Random(7);
    replay(&[trace.jittered(random), trace.jittered(random)], Some(1.03));
}

#[test]
fn gpt2_training_is_packed_tightly() {
    check(&Trace::parse(RECORDED[0].1), 1.08);
}

#[test]
fn llama_generation_is_packed_tightly() {
    check(&Trace::parse(RECORDED[1].1), 1.08);
}

#[test]
fn resnet_training_is_packed_tightly() {
    check(&Trace::parse(RECORDED[2].1), 1.01);
}

#[test]
fn checkpointed_training_with_a_large_vocabulary_is_packed_tightly() {
    check(&Trace::parse(RECORDED[3].1), 1.18);
}

#[test]
fn other_programs_are_packed_tightly() {
    for seed in 0..4 {
        check(&Trace::synthetic(seed).resized(|size| size >> (seed % 2)), 1.08);
    }
}

#[test]
fn recorded_programs_fit_a_limit_of_a_hundredth_above_their_peak() {
    for (_, text) in RECORDED {
        replay(&vec![Trace::parse(text); 2], Some(1.01));
    }
}

#[test]
fn a_growing_kv_cache_fits_a_limit_of_a_fiftieth_above_its_peak() {
    for seed in [0, 2, 5] {
        replay(&vec![Trace::kv_cache(seed); 2], Some(1.02));
    }
}
