//! The simulated devices, which have an H100's attributes unless told otherwise.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use custrata_sys::CUdevice_attribute;

use crate::handles::Handle;

/// As the real driver reports them: id, name, value.
const H100: &str = include_str!("h100.tsv");

fn h100_rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    H100.lines().filter_map(|line| Some((line.split('\t').next()?, line.rsplit('\t').next()?)))
}

pub(crate) fn h100_attributes() -> HashMap<u32, i32> {
    h100_rows().filter_map(|(id, value)| Some((id.parse().ok()?, value.parse().ok()?))).collect()
}

pub(crate) fn h100_memory() -> usize {
    h100_rows().find(|(id, _)| *id == "-").and_then(|(_, bytes)| bytes.parse().ok()).unwrap_or(0)
}

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) attributes: HashMap<u32, i32>,
    pub(crate) total_memory: usize,
    /// Shared with allocations, which give their bytes back when the last reference goes.
    pub(crate) used_memory: Arc<AtomicUsize>,
    /// Held by an imaginary other process.
    pub(crate) foreign_memory: usize,
    /// The primary context keeps its handle for ever.
    pub(crate) primary: Handle,
    pub(crate) retains: usize,
}

impl Device {
    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> usize {
        self.attributes.get(&attribute.0).map_or(0, |&value| value.max(0) as usize)
    }

    pub(crate) fn free_memory(&self) -> usize {
        let used = self.used_memory.load(Ordering::Relaxed);
        self.total_memory.saturating_sub(used.saturating_add(self.foreign_memory))
    }
}
