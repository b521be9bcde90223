//! What the process holds, and whether that is flat.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::process::{self, Command};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use custrata::{Context, Error, ErrorKind, KIB, MIB, Result, format_size};

/// Counts the heap, where a small leak would be lost beside the pools' gigabytes.
struct Counted(AtomicUsize);

#[global_allocator]
static HEAP: Counted = Counted(AtomicUsize::new(0));

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counted {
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

/// In some containers `nvidia-smi` lists no process, or the ids of another namespace.
fn own_device_bytes() -> Option<usize> {
    let query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"];
    let table = String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout);
    let us = format!("{},", process::id());
    let mib = table.ok()?.lines().find_map(|line| line.strip_prefix(&us)?.trim().parse().ok());
    mib.map(|mib: usize| mib * MIB)
}

pub struct Gauge {
    pub name: &'static str,
    read: Box<dyn Fn() -> Option<usize>>,
    /// The growth that still counts as flat.
    pub slack: usize,
    pub show: fn(usize) -> String,
    pub samples: Vec<usize>,
}

impl Gauge {
    /// A pool keeps its highest mark, which a rare mix of sizes raises by a chunk now and then.
    pub fn all(context: &Context, is_real: bool, budget: usize) -> [Self; 4] {
        let chunk = budget.clamp(4 * MIB, 32 * MIB).max(budget / 32);
        let context = context.clone();
        let whole_device =
            move || context.memory_info().ok().map(|it| it.total_bytes - it.free_bytes);
        [
            Self::new("host memory", resident_bytes, 2 * chunk, format_size),
            Self::new("heap", || Some(HEAP.0.load(Relaxed)), 2 * MIB, format_size),
            if is_real && own_device_bytes().is_some() {
                Self::new("device memory", own_device_bytes, chunk, format_size)
            } else {
                Self::new("device memory (all)", whole_device, chunk, format_size)
            },
            Self::new("descriptors", descriptors, 0, |count| count.to_string()),
        ]
    }

    fn new(
        name: &'static str,
        read: impl Fn() -> Option<usize> + 'static,
        slack: usize,
        show: fn(usize) -> String,
    ) -> Self {
        Self { name, read: Box::new(read), slack, show, samples: Vec::new() }
    }

    pub fn sample(&mut self) -> Result<()> {
        let unread = || Error::new(ErrorKind::Unsupported, format!("cannot read {}", self.name));
        self.samples.push((self.read)().ok_or_else(unread)?);
        Ok(())
    }

    /// The first third of the samples is warm-up. This is the level just after it, and that at the
    /// end. A leak raises the floor and work in the background does not, so each is the least
    /// of a few.
    pub fn levels(&self) -> [usize; 2] {
        let (warm, few) = (self.samples.len() / 3, self.samples.len() / 6);
        let least = |from: usize| self.samples[from..][..few].iter().copied().min().unwrap_or(0);
        [least(warm), least(self.samples.len() - few)]
    }

    pub fn is_flat(&self) -> bool {
        let [warm, end] = self.levels();
        end <= warm + self.slack
    }
}
