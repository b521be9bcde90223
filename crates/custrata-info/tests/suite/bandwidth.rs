use std::time::Duration;

use custrata_info::{Bandwidth, Error};

#[test]
fn the_peak_follows_from_clock_and_bus() {
    assert_eq!(Bandwidth::theoretical(877_000, 4096).gb_s(), 898.048);
    assert_eq!(Bandwidth::theoretical(1_850_000, 384).gb_s(), 177.6);
}

#[test]
fn ecc_costs_gddr_a_fifth_and_hbm_nothing() {
    assert_eq!(Bandwidth::theoretical_with_ecc(1_850_000, 384).gb_s(), 142.08);
    assert_eq!(Bandwidth::theoretical_with_ecc(1_000_000, 512).gb_s(), 102.4);
    assert_eq!(Bandwidth::theoretical_with_ecc(1_000_000, 1024).gb_s(), 256.0);
    assert_eq!(Bandwidth::theoretical_with_ecc(877_000, 4096).gb_s(), 898.048);
}

#[test]
fn a_copy_counts_what_it_reads_and_what_it_writes() {
    let bytes = 2048 * 2048 * 4;
    let copy = Bandwidth::effective(bytes, bytes, Duration::from_millis(1)).unwrap();
    assert_eq!((copy.gb_s(), copy.gib_s()), (33.554432, 31.25));
    assert_eq!(format!("{copy}, {copy:.3}"), "33.6 GB/s, 33.554 GB/s");
}

#[test]
fn the_largest_inputs_do_not_overflow() {
    let most = Bandwidth::effective(u64::MAX, u64::MAX, Duration::from_secs(1)).unwrap();
    assert_eq!(most.gib_s(), 2_f64.powi(35));
    assert!(Bandwidth::effective(1, 0, Duration::MAX).unwrap().bytes_per_second() > 0.0);
    let peak = Bandwidth::theoretical(u32::MAX, u32::MAX).bytes_per_second();
    assert!((peak / (250.0 * 2_f64.powi(64)) - 1.0).abs() < 1e-9);
}

#[test]
fn no_time_gives_no_bandwidth() {
    assert!(matches!(Bandwidth::effective(1, 1, Duration::ZERO), Err(Error::NoTime)));
}
