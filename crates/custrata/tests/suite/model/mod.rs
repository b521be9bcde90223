//! Random programs over the whole runtime, checked against plain vectors. The simulator also
//! reports any race, use after free or leak.
//!
//! Threads share a table of [cells](cell), some streams and some graphs. They lock cells as a
//! program would to satisfy the borrow checker, and leave all other ordering to the runtime. A seed
//! fixes each thread's random choices, but not how threads interleave, so a seed
//! that failed with several threads may need repeating.

mod cell;
mod effect;
mod graphs;
mod handover;
mod program;
mod world;

use std::thread;

use custrata::Result;
use custrata_testkit::{Gpu, seeded_on_both_drivers};
use fastrand::Rng;

use self::program::Program;
use self::world::World;

const STEPS: usize = 300;

fn run(gpu: &Gpu, seed: u64, threads: usize) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let world = World::new(gpu, threads, &mut random)?;
    println!("seed {seed}: {:?}", world.shape);
    thread::scope(|scope| {
        let start = |_| {
            let (world, random) = (&world, random.fork());
            scope.spawn(move || Program::new(world, random).run(STEPS / threads))
        };
        Vec::from_iter((0..threads).map(start)).into_iter().try_for_each(|it| it.join().unwrap())
    })?;
    world.finish()
}

seeded_on_both_drivers!(a_random_program_matches_the_model, 24);
fn a_random_program_matches_the_model(gpu: &Gpu, seed: u64) -> Result<()> {
    run(gpu, seed, 1)
}

seeded_on_both_drivers!(random_programs_that_share_everything_match_the_model, 24);
fn random_programs_that_share_everything_match_the_model(gpu: &Gpu, seed: u64) -> Result<()> {
    run(gpu, seed, 2 + seed as usize % 3)
}
