//! Each kernel of `mistakes.cu` is caught, in every order, with a message that says where.

use custrata_driver::{Device, Error, ErrorKind, LaunchConfig};
use custrata_sim::ViolationKind::{
    BadKernel, DivergentBarrier, IllegalAddress, Race, UnwrittenRead,
};
use custrata_sim::{Builder, CUresult, Simulator, Violation};
use custrata_testkit::Gpu;

use crate::run;

pub const PTX: &str = include_str!("mistakes.ptx");

pub fn gpu(builder: Builder) -> (Gpu, Simulator) {
    let sim = builder.step_limit(100_000).build();
    let context = Device::new(&sim.driver(), 0).unwrap().primary_context().unwrap();
    (Gpu { context, sim: Some(sim.clone()) }, sim)
}

fn outcome(name: &str, seed: u64, first_word: u32) -> (Option<Error>, Vec<Violation>) {
    let (gpu, sim) = gpu(Simulator::builder().seed(seed));
    let mut words = [0; 256];
    words[0] = first_word;
    (run(&gpu, (PTX, name), LaunchConfig::new(2, 64), &words).err(), sim.take_violations())
}

#[test]
fn what_a_gpu_would_run_is_reported_whichever_order_ran() {
    let cases = [
        ("missing_barrier", Race, "shared address"),
        ("missing_warp_barrier", Race, "nothing orders"),
        ("wrong_half_of_warp", Race, "nothing orders"),
        ("barrier_across_blocks", Race, "block (1, 0, 0)"),
        ("different_values", Race, "against the write"),
        ("one_writer_among_readers", Race, "thread (63, 0, 0) of block (1, 0, 0)"),
        ("byte_in_a_word", Race, "against the write"),
        ("plain_beside_atomic", Race, "thread (0, 0, 0) of block (1, 0, 0)"),
        ("narrow_atomic", Race, "against the write"),
        ("missing_release", Race, "reads 4 bytes"),
        ("missing_acquire", Race, "reads 4 bytes"),
        ("narrow_fence", Race, "reads 4 bytes"),
        ("unwritten_shared", UnwrittenRead, "thread (58, 0, 0) of block (1, 0, 0)"),
        ("missing_copy_wait", UnwrittenRead, "shared address"),
        ("skipped_barrier", DivergentBarrier, "went past"),
        ("two_barriers", DivergentBarrier, "waits at another"),
    ];
    for (name, kind, words) in cases {
        for seed in 0..8 {
            let (error, found) = outcome(name, seed, 0);
            let is_right = |it: &Violation| {
                let text = it.to_string();
                it.kind() == kind
                    && [name, words, "PTX line ", "mistakes.cu:"].iter().all(|it| text.contains(it))
            };
            assert!(
                error.is_none() && !found.is_empty() && found.iter().all(is_right),
                "{name}: {error:?} {found:#?}"
            );
        }
    }
}

#[test]
fn a_race_names_both_source_lines() {
    let source = include_str!("mistakes.cu");
    let line =
        source.lines().position(|line| line.contains("tile[threadIdx.x] = INDEX;")).unwrap() + 1;
    let text = outcome("missing_barrier", 0, 0).1[0].to_string();
    assert!(
        [line, line + 1].iter().all(|line| text.contains(&format!("mistakes.cu:{line})"))),
        "{text}"
    );
}

#[test]
fn what_stops_a_kernel_is_in_the_launchs_own_error() {
    let illegal = CUresult::CUDA_ERROR_ILLEGAL_ADDRESS;
    let cases = [
        ("global_overrun", Some(IllegalAddress), illegal, "thread (63, 0, 0) of block (1, 0, 0)"),
        ("shared_overrun", Some(IllegalAddress), illegal, "offset 256 from"),
        ("dynamic_overrun", Some(IllegalAddress), illegal, "the dynamic memory, of 0 bytes"),
        ("local_overrun", Some(IllegalAddress), illegal, "outside its stack"),
        ("constant_overrun", Some(IllegalAddress), illegal, "is not allocated"),
        (
            "misaligned",
            Some(IllegalAddress),
            CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
            "multiple of 8",
        ),
        ("bottomless", Some(IllegalAddress), illegal, "overflows its stack"),
        (
            "shuffle_against_barrier",
            Some(DivergentBarrier),
            CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
            "never come",
        ),
        (
            "endless",
            Some(BadKernel),
            CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
            "CUSTRATA_SIM_STEP_LIMIT",
        ),
        (
            "unimplemented",
            Some(BadKernel),
            CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "`discard.global.L2`",
        ),
        (
            "failed_assertion",
            None,
            CUresult::CUDA_ERROR_ASSERT,
            "thread (6, 0, 0) of block (1, 0, 0)",
        ),
    ];
    for (name, kind, status, words) in cases {
        let (error, found) = outcome(name, 0, 0);
        let (error, kinds) =
            (error.expect(name), Vec::from_iter(found.iter().map(Violation::kind)));
        assert_eq!(
            (error.kind(), error.status(), kinds),
            (ErrorKind::DeviceFault, Some(status), Vec::from_iter(kind)),
            "{error}"
        );
        assert!(
            [name, words, "PTX line "].iter().all(|it| error.to_string().contains(it)),
            "{error}"
        );
    }
}

#[test]
fn an_unimplemented_instruction_is_harmless_until_it_is_reached() {
    assert!(matches!(outcome("unimplemented", 0, 1), (None, found) if found.is_empty()));
}
