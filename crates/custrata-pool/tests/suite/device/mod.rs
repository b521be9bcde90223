//! The device pool.

mod basics;
mod failures;
mod fenced;
mod limits;
mod loans;
mod machines;
mod model;
mod process;
mod raw;
mod reuse;
mod reuse_first;
mod seeing;
mod stitching;
mod streams;
mod traces;

use std::time::Duration;

use custrata_driver::{DeviceBuffer, Result, Stream};
use custrata_pool::{DevicePool, RawAllocator};
use custrata_testkit::traces::Trace;
use custrata_testkit::{Gpu, MIB};

/// The `u32`s in one MiB.
const WORDS: usize = MIB / 4;

fn limited(gpu: &Gpu, mib: usize) -> Result<DevicePool> {
    DevicePool::builder(&gpu.context).limit(mib * MIB).build()
}

fn filled(stream: &Stream, len: usize, value: u32) -> Result<DeviceBuffer<u32>> {
    let mut buffer = stream.alloc(len)?;
    stream.fill(&mut buffer, value)?;
    Ok(buffer)
}

fn holds(stream: &Stream, buffer: &DeviceBuffer<u32>, value: u32) -> Result<bool> {
    Ok(stream.download(buffer)? == vec![value; buffer.len()])
}

fn address<T: custrata_driver::Pod>(buffer: &DeviceBuffer<T>) -> u64 {
    buffer.resource().block().address
}

/// Fills 12 MiB with blocks of 2 MiB that hold 1, and frees every other one. No free run is then
/// longer than 2 MiB.
fn checkerboard(stream: &Stream) -> Result<Vec<DeviceBuffer<u32>>> {
    let blocks: Result<Vec<_>> = (0..6).map(|_| filled(stream, 2 * WORDS, 1)).collect();
    Ok(blocks?.into_iter().skip(1).step_by(2).collect())
}

/// Times one pass through an untyped allocator for each stream.
fn replay(trace: &Trace, allocators: &[RawAllocator]) -> Result<Duration> {
    trace.replay(
        |stream, bytes| allocators[stream].allocate(bytes),
        // SAFETY: the block is this allocator's, and nothing uses it.
        |stream, block| unsafe { allocators[stream].free(block) },
    )
}
