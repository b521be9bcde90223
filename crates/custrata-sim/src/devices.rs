//! The simulated devices, which have an H100's attributes unless told otherwise.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use custrata_sys::{CUdevice_attribute, CUresult};

use crate::handles::RawHandle;

/// An H100's attributes as the real driver reports them: id, name, value.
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

pub(crate) fn uuid(physical_index: usize) -> [u8; 16] {
    let mut bytes = *b"custrata-sim-gpu";
    bytes[15] = physical_index as u8;
    bytes
}

/// Which of the installed devices a value of `CUDA_VISIBLE_DEVICES` shows, in its order.
pub(crate) fn visible(list: &str, installed: usize) -> Vec<usize> {
    let by_uuid = |prefix: &str| {
        let prefix = prefix.replace('-', "").to_ascii_lowercase();
        let text = |device| format!("{:032x}", u128::from_be_bytes(uuid(device)));
        let mut matches = (0..installed).filter(|&device| text(device).starts_with(&prefix));
        matches.next().filter(|_| matches.next().is_none())
    };
    let find = |entry: &str| match entry.strip_prefix("GPU-") {
        Some(prefix) => by_uuid(prefix),
        None => entry.parse().ok().filter(|&device| device < installed),
    };
    let mut shown = Vec::new();
    for device in list.split(',').map(str::trim).map_while(find) {
        if shown.contains(&device) {
            return Vec::new();
        }
        shown.push(device);
    }
    shown
}

#[derive(Debug)]
pub(crate) struct Device {
    /// Its number among all devices, the hidden ones included.
    pub(crate) physical_index: usize,
    /// The devices, by `physical_index`, whose memory it cannot be given access to.
    pub(crate) unreachable_peers: Vec<usize>,
    pub(crate) is_wsl: bool,
    pub(crate) attributes: HashMap<u32, i32>,
    pub(crate) total_memory: usize,
    /// Shared with allocations, which give their bytes back when the last reference goes.
    pub(crate) used_memory: Arc<AtomicUsize>,
    /// Bytes that an imaginary other process holds.
    pub(crate) foreign_memory: usize,
    /// The primary context keeps its handle for ever.
    pub(crate) primary: RawHandle,
    pub(crate) retains: usize,
    /// The first fault of any of its contexts. After it, no new context can be made.
    pub(crate) fault: Option<CUresult>,
    /// The first work that faulted, and what it did.
    pub(crate) fault_cause: Option<(CUresult, String)>,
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
