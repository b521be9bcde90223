//! The memory and descriptors that the process holds, and whether they have stopped growing.
//!
//! A pool keeps the most that it has ever reserved, so a rare mix of sizes raises its level now and
//! then without any leak. Each pool therefore has a gauge of its own, and is subtracted from the
//! process's resident and device memory. What is left there belongs to the driver, the C library's
//! allocator and the program. On the simulator it also holds the race checker's records, which
//! grow for minutes, until they cover the pools' memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::process::{self, Command};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use custrata::{Error, ErrorKind, KIB, MIB, Result, Runtime, format_size};

/// Growth is measured over this many of the latest samples.
pub const WINDOW: usize = 10;
/// A leak raises a gauge's floor, and background work only its peaks. So the level at each end of
/// the window is the least of this many samples.
const SMOOTHING: usize = 3;

/// Counts the heap, where a small leak would be lost beside the pools' gigabytes.
struct CountingAllocator(AtomicUsize);

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator(AtomicUsize::new(0));

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller makes the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller makes the same promises.
        unsafe { System.dealloc(block, layout) }
    }
}

fn resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? * KIB)
}

fn descriptors() -> Option<usize> {
    Some(fs::read_dir("/proc/self/fd").ok()?.count())
}

/// The device memory of this process. In some containers `nvidia-smi` lists no process, or the ids
/// of another namespace.
fn own_device_bytes() -> Option<usize> {
    let query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"];
    let table = String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout);
    let our_pid = format!("{},", process::id());
    let mib = table.ok()?.lines().find_map(|line| line.strip_prefix(&our_pid)?.trim().parse().ok());
    mib.map(|mib: usize| mib * MIB)
}

pub struct Gauge {
    pub name: &'static str,
    /// Growth over the window up to this much counts as flat.
    pub noise: i64,
    /// Growth over the window above this much counts as a leak.
    pub limit: i64,
    is_bytes: bool,
    /// One for each round. A difference can be negative, as a pool's untouched pages are not resident.
    pub samples: Vec<i64>,
}

impl Gauge {
    /// The levels at the start and at the end of the window.
    pub fn levels(&self) -> [i64; 2] {
        let floor = |end: usize| {
            let samples = &self.samples[end.saturating_sub(SMOOTHING)..end];
            samples.iter().copied().min().unwrap_or(0)
        };
        [floor(self.samples.len().saturating_sub(WINDOW)), floor(self.samples.len())]
    }

    fn growth(&self) -> i64 {
        let [start, end] = self.levels();
        end - start
    }

    pub fn is_flat(&self) -> bool {
        self.growth() <= self.noise
    }

    pub fn is_leaking(&self) -> bool {
        self.growth() > self.limit
    }

    pub fn format(&self, level: i64) -> String {
        if !self.is_bytes {
            return level.to_string();
        }
        let sign = if level < 0 { "-" } else { "" };
        format!("{sign}{}", format_size(level.unsigned_abs() as usize))
    }
}

pub struct Gauges {
    pub all: [Gauge; 7],
    /// The time of each sample, in seconds since the first round began.
    pub times: Vec<f64>,
    is_simulated: bool,
    /// Whether device memory is that of this process alone, and not of the whole device.
    is_per_process: bool,
}

impl Gauges {
    pub fn new(is_simulated: bool, budget: usize) -> Self {
        let is_per_process = !is_simulated && own_device_bytes().is_some();
        let device =
            if is_per_process { "other device memory" } else { "other device memory (all)" };
        // About the step by which a pool grows.
        let chunk = budget.clamp(4 * MIB, 32 * MIB).max(budget / 32);
        let gauge = |name, noise: usize, limit: usize| Gauge {
            name,
            noise: noise as i64,
            limit: limit as i64,
            is_bytes: true,
            samples: Vec::new(),
        };
        let all = [
            gauge("device pool", 0, chunk),
            gauge("pinned pool", 0, chunk),
            gauge("host pool", 0, chunk),
            gauge(device, 0, 4 * MIB),
            gauge("other host memory", MIB, 2 * chunk),
            gauge("heap", 128 * KIB, 2 * MIB),
            Gauge { is_bytes: false, ..gauge("descriptors", 0, 0) },
        ];
        Self { all, times: Vec::new(), is_simulated, is_per_process }
    }

    pub fn sample(&mut self, gpu: &Runtime, seconds: f64) -> Result<()> {
        let unreadable = |what| Error::new(ErrorKind::Unsupported, format!("cannot read {what}"));
        let stats = gpu.stats();
        let [device_pool, pinned_pool, host_pool] =
            [stats.device_pool, stats.pinned_pool, stats.host_pool].map(|it| it.reserved_bytes);
        let resident = resident_bytes().ok_or_else(|| unreadable("/proc/self/status"))?;
        let heap = HEAP.0.load(Relaxed);
        let on_device = if self.is_per_process {
            own_device_bytes().ok_or_else(|| unreadable("nvidia-smi's list of processes"))?
        } else {
            let info = gpu.context().memory_info()?;
            info.total_bytes - info.free_bytes
        };
        // A simulated device's memory is the host's too.
        let resident_pools =
            pinned_pool + host_pool + if self.is_simulated { device_pool } else { 0 };
        let levels = [
            device_pool as i64,
            pinned_pool as i64,
            host_pool as i64,
            on_device as i64 - device_pool as i64,
            resident as i64 - resident_pools as i64,
            heap as i64,
            descriptors().ok_or_else(|| unreadable("/proc/self/fd"))? as i64,
        ];
        self.all.iter_mut().zip(levels).for_each(|(gauge, level)| gauge.samples.push(level));
        self.times.push(seconds);
        Ok(())
    }

    /// Whether there has been a whole window in which no gauge has risen.
    pub fn are_flat(&self) -> bool {
        self.times.len() >= WINDOW + SMOOTHING && self.all.iter().all(Gauge::is_flat)
    }

    /// The times of the window's start and end.
    pub fn window(&self) -> [f64; 2] {
        [WINDOW, 0].map(|back| self.times[self.times.len() - 1 - back])
    }
}
