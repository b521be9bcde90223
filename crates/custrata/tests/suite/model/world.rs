//! What the threads of a program share.

use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use custrata::storage::Tier;
use custrata::{Event, EventFlags, KIB, Result, Runtime, Stream, Temporaries};
use custrata_testkit::{Gpu, Kernels};
use fastrand::Rng;
use tempfile::TempDir;

use super::cell::Cell;
use super::graphs::RecordedGraph;

/// A wait that is longer than this counts as a hang.
pub const TIMEOUT: Duration = Duration::from_secs(30);
pub const TIERS: [Tier; 4] = [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk];

/// The parameters of a program. Each seed draws its own, since a program with fewer kinds of step
/// tests each kind more deeply.
#[derive(Debug)]
pub struct Parameters {
    pub threads: usize,
    pub cells: usize,
    pub graphs: usize,
    /// The most elements in a cell.
    pub longest: usize,
    /// The device pool's limit, low enough that blocks are reused while work on them is pending.
    pub pool_limit: Option<usize>,
    /// How likely each kind of memory is, and each kind of step.
    pub memories: [u8; 8],
    pub steps: [u8; 16],
}

pub struct World {
    pub shape: Parameters,
    pub gpu: Runtime,
    pub kernels: Kernels,
    pub streams: [Mutex<Stream>; 4],
    /// Lock order: a graph first, then cells by rising index.
    pub cells: Vec<RwLock<Cell>>,
    pub graphs: Vec<Mutex<Option<RecordedGraph>>>,
    pub temporaries: Temporaries,
    pub event: Mutex<Event>,
    _folder: TempDir,
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// A random index, with a probability in proportion to its weight.
pub fn weighted(random: &mut Rng, weights: &[u8]) -> usize {
    let mut left = random.u8(..weights.iter().sum::<u8>());
    weights
        .iter()
        .take_while(|&&weight| left.checked_sub(weight).map(|it| left = it).is_some())
        .count()
}

fn weights<const N: usize>(random: &mut Rng) -> [u8; N] {
    let mut weights = [0; N].map(|_| pick(random, &[0, 1, 1, 4]));
    weights[0] += 2;
    weights
}

pub fn some_stream(gpu: &Runtime, random: &mut Rng) -> Result<Stream> {
    match random.u8(..5) {
        0 => gpu.context().new_stream(),
        1 => gpu.device_pool().attach(&gpu.context().default_stream()),
        2 => gpu.device_pool().new_stream(),
        _ => Ok(gpu.stream()),
    }
}

impl World {
    pub fn new(gpu: &Gpu, threads: usize, random: &mut Rng) -> Result<Self> {
        let (cells, graphs) = (pick(random, &[3, 8, 20]), random.usize(..3));
        let longest = pick(random, &[8, 300, 1024, 1024, 5000]);
        let largest = longest * size_of::<u32>();
        // Two objects at a time, beside those that graphs keep there.
        let device = (2 + 2 * graphs + random.usize(..3)) * largest;
        let pool_limit = random.bool().then(|| 4 * cells * largest + 2 * device + 16 * KIB);
        let (memories, steps) = (weights(random), weights(random));
        let shape = Parameters { threads, cells, graphs, longest, pool_limit, memories, steps };

        let (folder, share) = (TempDir::new()?, pick(random, &[1, 1, 2]));
        let [pinned, host] = pick(random, &[[1, 1], [0, 2], [2, 0], [4, 2]]).map(|it| it * largest);
        let builder = Runtime::builder().context(&gpu.context).cache_dir(folder.path());
        let builder = builder.device_budget(device).pinned_budget(pinned).host_budget(host);
        let builder = builder.device_soft_limit(device / share).pinned_soft_limit(pinned / share);
        let runtime = pool_limit.into_iter().fold(builder, |it, limit| it.device_pool_limit(limit));
        let runtime = runtime.build()?;
        let mut stream = || some_stream(&runtime, random).map(Mutex::new);
        let streams = [stream()?, stream()?, stream()?, stream()?];
        let mut world = Self {
            streams,
            cells: Vec::new(),
            graphs: (0..shape.graphs).map(|_| Mutex::default()).collect(),
            temporaries: Temporaries::new(&runtime.stream()),
            event: Mutex::new(gpu.context.new_event(EventFlags::DISABLE_TIMING)?),
            kernels: gpu.kernels()?,
            gpu: runtime,
            shape,
            _folder: folder,
        };
        for _ in 0..world.shape.cells {
            world.cells.push(Cell::new(&world, &world.gpu.stream(), random)?.into());
        }
        Ok(world)
    }

    /// Whether room may run out: other threads' guards may hold it, or the pool is fragmented.
    pub fn is_tight(&self) -> bool {
        self.shape.threads > 1 || self.shape.pool_limit.is_some()
    }

    /// Checks every cell, and that dropping them all gives everything back.
    pub fn finish(mut self) -> Result<()> {
        self.graphs.clear();
        self.gpu.device_pool().set_limit(None);
        for cell in &self.cells {
            let cell = cell.read().unwrap();
            cell.assert_holds(&cell.read_on_host(&self, &self.gpu.stream())?);
        }
        let (gpu, start) = (self.gpu.clone(), Instant::now());
        drop(self);
        loop {
            let stats = gpu.storage().stats();
            assert!(TIERS.map(|it| stats.tier(it)).iter().all(|it| it.peak_bytes <= it.budget));
            let pools =
                [gpu.device_pool().stats(), gpu.pinned_pool().stats(), gpu.host_pool().stats()];
            let bytes = stats.device.bytes + stats.pinned.bytes + stats.host.bytes;
            // The storage keeps its staging buffers, which are pinned.
            if stats.objects + bytes + pools[0].live_blocks + pools[2].live_blocks == 0 {
                return gpu.shutdown();
            }
            assert!(start.elapsed() < TIMEOUT, "something is left: {stats:#?} {pools:#?}");
            gpu.context().synchronize()?;
            thread::sleep(Duration::from_micros(200));
        }
    }
}
