//! Some memory, beside what it should hold.

use std::sync::{Arc, Mutex};

use custrata::storage::Stored;
use custrata::{DeviceBuffer, PinnedBuffer, Result, Slice, SliceMut, Stream, View, ViewMut};
use fastrand::Rng;

use super::world::{TIMEOUT, World, weighted};

pub enum Memory {
    Device(DeviceBuffer<u32>),
    Pinned(PinnedBuffer<u32>),
    Stored(Stored<u32>),
}

/// What a cell should hold. A graph shares this, since the graph can outlive the cell.
pub type Values = Arc<Mutex<Vec<u32>>>;

pub struct Cell {
    pub memory: Memory,
    pub values: Values,
}

impl Cell {
    pub fn of(memory: Memory, values: Vec<u32>) -> Self {
        Self { memory, values: Arc::new(values.into()) }
    }

    pub fn new(world: &World, stream: &Stream, random: &mut Rng) -> Result<Self> {
        let (gpu, storage, longest) = (&world.gpu, world.gpu.storage(), world.shape.longest);
        let (len, first) = (random.usize(1..=2 * longest).min(longest), random.u32(..));
        let mut values = Vec::from_iter((0..len as u32).map(|i| first.wrapping_add(i * 65_537)));
        let pinned = |mut buffer: PinnedBuffer<u32>| -> Result<_> {
            buffer.write()?.copy_from_slice(&values);
            Ok(Memory::Pinned(buffer))
        };
        let memory = match weighted(random, &world.shape.memories) {
            0 => Memory::Stored(storage.insert(&values)?),
            1 => Memory::Stored(storage.adopt(gpu.stream().upload(&values)?)?),
            2 => {
                let values = values.clone();
                Memory::Stored(storage.lazy(len, move |elements| {
                    elements.copy_from_slice(&values);
                    Ok(())
                })?)
            }
            3 => {
                values.fill(0);
                Memory::Stored(storage.zeros(len)?)
            }
            4 => pinned(gpu.context().alloc_pinned(len)?)?,
            5 => pinned(gpu.pinned_pool().alloc_async(len).wait()?)?,
            6 => {
                let mut buffer = gpu.context().alloc(len)?;
                stream.copy_from_host(&values, &mut buffer)?;
                Memory::Device(buffer)
            }
            _ => Memory::Device(stream.upload(&values)?),
        };
        Ok(Self::of(memory, values))
    }

    pub fn len(&self) -> usize {
        self.values.lock().unwrap().len()
    }

    pub fn is_in_graph(&self) -> bool {
        Arc::strong_count(&self.values) > 1
    }

    pub fn stored(&self) -> Option<&Stored<u32>> {
        if let Memory::Stored(object) = &self.memory { Some(object) } else { None }
    }

    #[track_caller]
    pub fn assert_holds(&self, found: &[u32]) {
        assert_same(found, &self.values.lock().unwrap());
    }

    /// Reads the cell in the most direct way that its kind of memory allows.
    pub fn read_on_host(&self, world: &World, stream: &Stream) -> Result<Vec<u32>> {
        match &self.memory {
            Memory::Device(buffer) => stream.download(buffer),
            Memory::Pinned(buffer) => Ok(buffer.read()?.to_vec()),
            Memory::Stored(object) => Ok(world
                .gpu
                .storage()
                .acquire_on_host(object.shared())
                .wait_timeout(TIMEOUT)?
                .to_vec()),
        }
    }

    pub fn lend<R>(
        &self,
        world: &World,
        stream: &Stream,
        work: impl FnOnce(Slice<u32>) -> Result<R>,
    ) -> Result<R> {
        match &self.memory {
            Memory::Device(buffer) => work(buffer.as_slice()),
            Memory::Pinned(buffer) => work(buffer.as_slice()),
            Memory::Stored(object) => {
                let request = world.gpu.storage().acquire(object.shared(), stream);
                work(request.wait_timeout(TIMEOUT)?.as_slice())
            }
        }
    }

    pub fn lend_mut<R>(
        &mut self,
        world: &World,
        stream: &Stream,
        work: impl FnOnce(SliceMut<u32>) -> Result<R>,
    ) -> Result<R> {
        match &mut self.memory {
            Memory::Device(buffer) => work(buffer.as_slice_mut()),
            Memory::Pinned(buffer) => work(buffer.as_slice_mut()),
            Memory::Stored(object) => {
                let request = world.gpu.storage().acquire(object.unique(), stream);
                work(request.wait_timeout(TIMEOUT)?.as_slice_mut())
            }
        }
    }

    /// Two stored objects are one working set: threads that took them one by one could deadlock.
    pub fn lend_with<R>(
        &self,
        target: &mut Self,
        world: &World,
        stream: &Stream,
        work: impl FnOnce(Slice<u32>, SliceMut<u32>) -> Result<R>,
    ) -> Result<R> {
        if let Some((from, to)) = self.stored().zip(target.stored()) {
            let request = world.gpu.storage().acquire((from.shared(), to.unique()), stream);
            let (from, mut to) = request.wait_timeout(TIMEOUT)?;
            return work(from.as_slice(), to.as_slice_mut());
        }
        self.lend(world, stream, |from| target.lend_mut(world, stream, |to| work(from, to)))
    }
}

#[track_caller]
pub fn assert_same(found: &[u32], expected: &[u32]) {
    let wrong = || found.iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
    assert!(found == expected, "{:?} of {} and {}", wrong(), found.len(), expected.len());
}
