//! Tests of memory.

mod driver_pool;
mod foreign;
mod growable;
mod in_graphs;
mod interprocess;
mod managed;
mod misuse;
mod parts;
mod pinned;
mod plain;

use std::fmt::Debug;
use std::sync::mpsc;

use custrata_driver::sys::CUdevice_attribute;
use custrata_driver::{
    DriverPool, Error, ErrorKind, EventHandle, GrowableBuffer, ManagedBuffer, MemoryHandle,
    PhysicalMemory, Refused, Result,
};
use custrata_sim::{Builder, Simulator, ViolationKind};
use custrata_testkit::Gpu;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(ManagedBuffer<f32>, GrowableBuffer<f32>, PhysicalMemory, DriverPool)>();
    shareable::<(MemoryHandle, EventHandle, Refused<ManagedBuffer<f32>>)>();
};

#[track_caller]
fn kind_of<T: Debug>(outcome: Result<T, impl Into<Error>>) -> ErrorKind {
    outcome.map_err(Into::into).unwrap_err().kind()
}

/// A simulator whose devices lack a feature.
fn lacking(feature: CUdevice_attribute) -> Builder {
    Simulator::builder().attribute(feature.0, 0)
}

fn sim(gpu: &Gpu) -> &Simulator {
    gpu.sim.as_ref().expect("a simulator")
}

/// Takes the violations so far, which the test caused on purpose.
fn violations(gpu: &Gpu) -> Vec<ViolationKind> {
    let mut kinds: Vec<_> = sim(gpu).take_violations().iter().map(|v| v.kind()).collect();
    kinds.dedup();
    kinds
}

fn counting(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

fn is_dropped(watch: &mpsc::Receiver<()>) -> bool {
    watch.try_recv() == Err(mpsc::TryRecvError::Disconnected)
}
