//! Runs a launch: blocks and warps take turns in a seeded order.
//!
//! Blocks start in the order of their indices, a few at a time, so memory does not grow with the
//! grid. More blocks start only while every running block is waiting for memory to change, up to
//! what the device holds. A *site* is an instruction's number, counted through all the functions
//! that the launch has called.

mod access;
mod barrier;
mod call;
mod collective;
mod matrix;
mod memory;
mod print;
mod report;
mod step;
mod warp;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use self::barrier::Barriers;
use self::memory::{Mapped, SharedMemory, SharedVariable};
use self::warp::{Turn, Warp};
use crate::check::{BlockOrder, Conflict, Releases};
use crate::ir::{Code, Constant, Lanes, Space, WARP};
use crate::syntax::Function;
use crate::{Finding, FindingKind, Host, Kernel, Launch, lower};

type Outcome<T = ()> = Result<T, Finding>;

/// How many blocks run at once, until all of them wait for memory to change.
const FIRST_BLOCKS: usize = 2;
/// The bytes of the widest access that a lane can make.
const WIDEST_ACCESS: usize = 32;
const MAX_THREADS: u64 = 1024;

/// A function with this launch's addresses.
struct BoundFunction<'a> {
    function: &'a Function,
    code: &'a Code,
    constants: Vec<Lanes>,
    /// The site of its first instruction.
    first_site: u32,
}

/// All that the blocks share.
struct Grid<'a> {
    kernel: Kernel<'a>,
    launch: &'a Launch<'a>,
    host: &'a mut dyn Host,
    /// The functions called so far, sorted by site.
    functions: Vec<Rc<BoundFunction<'a>>>,
    /// Maps a function's index in the module to its index in `functions`.
    bound: HashMap<usize, usize>,
    parameters: Vec<u8>,
    /// A bit for each word of the parameters that may be a pointer, and one for other pointers.
    pointers: u64,
    /// For each word of the parameters that points to the start of a buffer, the range that
    /// addresses computed from the word must stay in.
    bounds: Vec<Option<Range<u64>>>,
    shared: Vec<SharedVariable>,
    /// Each shared variable's address, by its index in the module.
    shared_addresses: HashMap<usize, u64>,
    /// The global memory touched so far, sorted by address.
    regions: Vec<Mapped>,
    last_region: usize,
    releases: Releases,
    has_partial_sync: bool,
    conflicts: Vec<Conflict>,
    reported: HashSet<(FindingKind, u32, u32)>,
    /// The instructions run since a block last finished.
    steps: u64,
    threads_per_block: u32,
    /// Each thread's index in x, y and z, for each warp of a block.
    thread_indices: Vec<[Lanes; 3]>,
    random: u64,
}

/// All that the warps of a block share.
#[derive(Default)]
struct Block {
    index: [u32; 3],
    shared: SharedMemory,
    order: BlockOrder,
    releases: Releases,
    barriers: Barriers,
    /// Threads that have not exited.
    live: u32,
}

/// Buffers for an instruction's values, which are not cleared between instructions.
struct Scratch {
    values: Box<Lanes>,
    addresses: Lanes,
    bytes: [u8; WIDEST_ACCESS * WARP],
}

/// A warp while it has its turn.
struct Machine<'m, 'a> {
    grid: &'m mut Grid<'a>,
    block: &'m mut Block,
    warp: &'m mut Warp<'a>,
}

fn volume(extents: [u32; 3]) -> u64 {
    extents.into_iter().fold(1, |product: u64, extent| product.saturating_mul(extent.into()))
}

/// The x, y and z of a linear index.
fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}

pub(crate) fn run<'a>(
    kernel: Kernel<'a>,
    launch: &'a Launch<'a>,
    host: &'a mut dyn Host,
) -> Outcome {
    let (threads, blocks) = (volume(launch.block), volume(launch.grid));
    let warps = threads.div_ceil(WARP as u64);
    if !(1..=MAX_THREADS).contains(&threads) || blocks.saturating_mul(warps) > u32::MAX.into() {
        let message = "has no thread, more than 1,024 in a block, or more than 2^32 warps; use a smaller launch";
        return Err(Finding::new(FindingKind::Unsupported, message));
    }
    let indices = |warp: u32| {
        [0, 1, 2].map(|axis| {
            std::array::from_fn(|lane| {
                coordinates(warp * 32 + lane as u32, launch.block)[axis].into()
            })
        })
    };
    let mut grid = Grid {
        kernel,
        launch,
        host,
        functions: Vec::new(),
        bound: HashMap::new(),
        parameters: Vec::new(),
        pointers: 0,
        bounds: Vec::new(),
        shared: Vec::new(),
        shared_addresses: HashMap::new(),
        regions: Vec::new(),
        last_region: 0,
        releases: Releases::default(),
        has_partial_sync: kernel.footprint().has_partial_sync,
        conflicts: Vec::new(),
        reported: HashSet::new(),
        steps: 0,
        threads_per_block: threads as u32,
        thread_indices: (0..warps as u32).map(indices).collect(),
        random: launch.seed,
    };
    grid.lay_out_parameters();
    grid.lay_out_shared_memory()?;
    let outcome = grid.run(blocks as u32);
    grid.commit();
    outcome
}

impl<'a> Grid<'a> {
    /// A number below `bound`, by SplitMix64.
    fn random(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((z >> 32) * bound as u64) >> 32) as usize
    }

    fn bind(&mut self, index: usize) -> Outcome<Rc<BoundFunction<'a>>> {
        if let Some(&position) = self.bound.get(&index) {
            return Ok(self.functions[position].clone());
        }
        let module = self.kernel.module;
        let function = &module.functions[index];
        let code = function.code.get_or_init(|| Box::new(lower::lower(module, function)));
        let value = |constant: &Constant| match *constant {
            Constant::Value(value) => Ok([value; WARP]),
            Constant::Variable(index) => match &module.variables[index] {
                variable if variable.space == Space::Shared => {
                    Ok(self.shared_addresses.get(&index).copied().unwrap_or(0))
                }
                variable if variable.is_extern => {
                    let message =
                        format!("uses the variable `{}`, which nothing defines", variable.name);
                    Err(Finding::new(FindingKind::Unsupported, message))
                }
                _ => self.host.variable(index),
            }
            .map(|address| [address; WARP]),
        };
        let constants = code.constants.iter().map(value).collect::<Outcome<_>>()?;
        let first_site = self
            .functions
            .last()
            .map_or(0, |last| last.first_site + last.code.instructions.len() as u32);
        let bound = Rc::new(BoundFunction { function, code, constants, first_site });
        self.bound.insert(index, self.functions.len());
        self.functions.push(bound.clone());
        Ok(bound)
    }

    fn run(&mut self, blocks: u32) -> Outcome {
        let entry = self.bind(self.kernel.index())?;
        let most = self.launch.resident_blocks.max(1);
        let (mut running, mut spare) = (Vec::new(), Vec::new());
        let mut scratch = Scratch { values: Box::default(), addresses: [0; WARP], bytes: [0; _] };
        let (mut started, mut max_running) = (0, FIRST_BLOCKS.min(most));
        loop {
            while started < blocks && running.len() < max_running {
                let (mut block, mut warps) = spare.pop().unwrap_or_default();
                self.start(started, &entry, &mut block, &mut warps)?;
                running.push((block, warps));
                started += 1;
            }
            if running.is_empty() {
                return Ok(());
            }
            let (first, count) = (self.random(running.len()), running.len());
            let mut are_all_waiting = true;
            for index in (first..count).chain(0..first) {
                let (block, warps) = &mut running[index];
                are_all_waiting &= self.run_block_turn(block, warps, &mut scratch)? == Turn::Polled;
            }
            spare.extend(running.extract_if(.., |(block, _)| block.live == 0));
            if running.len() < count {
                self.steps = 0;
            } else if are_all_waiting {
                max_running = (2 * max_running).min(most);
            }
        }
    }

    fn start(
        &mut self,
        number: u32,
        entry: &Rc<BoundFunction<'a>>,
        block: &mut Box<Block>,
        warps: &mut Vec<Warp<'a>>,
    ) -> Outcome {
        let count = self.thread_indices.len() as u32;
        block.index = coordinates(number, self.launch.grid);
        block.shared.reset(&self.shared);
        block.order = BlockOrder::new(number * count, count);
        (block.releases, block.barriers, block.live) =
            (Releases::default(), Barriers::default(), self.threads_per_block);
        warps.resize_with(count as usize, Warp::default);
        for (index, warp) in (0..).zip(warps) {
            let live = u32::MAX >> (32 * (index + 1_u32)).saturating_sub(self.threads_per_block);
            warp.reset(index, number * count + index, live);
            Machine { grid: self, block, warp }.start(entry)?;
        }
        Ok(())
    }

    /// Gives each warp of a block a turn.
    fn run_block_turn(
        &mut self,
        block: &mut Block,
        warps: &mut [Warp<'a>],
        scratch: &mut Scratch,
    ) -> Outcome<Turn> {
        let (first, count) = (self.random(warps.len()), warps.len());
        let (goes_down, mut best) = (self.random(2) == 1, Turn::Blocked);
        for index in (first..count).chain(0..first) {
            let warp = &mut warps[if goes_down { count - 1 - index } else { index }];
            best = best.max(Machine { grid: self, block, warp }.take_turn(scratch)?);
            self.release_barriers(block, warps);
        }
        match best {
            Turn::Blocked => Err(self.deadlock(warps)),
            turn => Ok(turn),
        }
    }
}
