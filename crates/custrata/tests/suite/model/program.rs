//! One thread's steps.

use std::pin::{Pin, pin};
use std::sync::{RwLockReadGuard, RwLockWriteGuard};
use std::task::{self, Waker};
use std::{array, mem};

use custrata::storage::{Priority, Stored};
use custrata::{ErrorKind, Result, Stream};
use fastrand::Rng;

use super::cell::{Cell, Memory, assert_same};
use super::effect::Effect;
use super::world::{TIERS, TIMEOUT, World, pick, some_stream, weighted};

type Download = Pin<Box<dyn Future<Output = Result<Vec<u32>>>>>;

pub struct Program<'a> {
    pub world: &'a World,
    pub random: Rng,
    pub executor: tokio::runtime::Runtime,
    /// Downloads in progress, each with what its cell held when the download began.
    downloads: Vec<(Download, Vec<u32>)>,
}

impl<'a> Program<'a> {
    pub fn new(world: &'a World, random: Rng) -> Self {
        let executor = tokio::runtime::Builder::new_current_thread().build().unwrap();
        Self { world, random, executor, downloads: Vec::new() }
    }

    pub fn run(mut self, steps: usize) -> Result<()> {
        let kinds: [fn(&mut Self) -> Result<()>; _] = [
            Self::submit,
            Self::replace_a_cell,
            Self::replace_a_stream,
            Self::read_on_host,
            Self::write_on_host,
            Self::start_a_download,
            Self::end_a_download,
            Self::use_a_graph,
            Self::use_a_graph,
            Self::hand_over,
            Self::split_or_store,
            Self::steer,
            Self::await_an_object,
            Self::scan,
            Self::churn_a_pool,
            Self::persist,
        ];
        let mut refused = 0;
        for step in 0..steps {
            let kind = weighted(&mut self.random, &self.world.shape.steps);
            match kinds[kind](&mut self) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && self.world.is_tight() => {
                    refused += 1;
                }
                outcome => outcome.inspect_err(|_| println!("at step {step}, of kind {kind}"))?,
            }
        }
        assert!(refused < steps / 2, "{refused} of {steps} steps found no room");
        (0..self.downloads.len()).try_for_each(|_| self.end_a_download())
    }

    pub fn stream(&mut self) -> Stream {
        self.random.choice(&self.world.streams).unwrap().lock().unwrap().clone()
    }

    pub fn two_places(&mut self) -> [usize; 2] {
        let (cells, first) = (self.world.cells.len(), self.random.usize(..self.world.cells.len()));
        [first, (first + self.random.usize(1..cells)) % cells]
    }

    fn share_one(&mut self) -> RwLockReadGuard<'a, Cell> {
        self.random.choice(&self.world.cells).unwrap().read().unwrap()
    }

    pub fn lock_one(&mut self) -> RwLockWriteGuard<'a, Cell> {
        self.random.choice(&self.world.cells).unwrap().write().unwrap()
    }

    /// Other threads may read the source meanwhile.
    pub fn submit(&mut self) -> Result<()> {
        let (world, [from, to]) = (self.world, self.two_places());
        let (read, write) =
            (|| world.cells[from].read().unwrap(), || world.cells[to].write().unwrap());
        let (source, mut target) = if from < to {
            (read(), write())
        } else {
            let target = write();
            (read(), target)
        };
        let effect = Effect::new(&mut self.random, source.len(), target.len());
        let streams: [_; 2] = array::from_fn(|_| self.stream());
        source.lend_with(&mut target, world, &streams[0], |from, to| {
            effect.submit(&world.kernels, streams.each_ref(), from, to)
        })?;
        effect.apply(&source.values, &target.values);
        Ok(())
    }

    fn replace_a_cell(&mut self) -> Result<()> {
        let stream = self.stream();
        let new = Cell::new(self.world, &stream, &mut self.random)?;
        let memory = mem::replace(&mut *self.lock_one(), new).memory;
        if self.random.u8(..4) == 0 {
            stream.host_function(move || drop(memory))?;
        }
        Ok(())
    }

    fn replace_a_stream(&mut self) -> Result<()> {
        let new = some_stream(&self.world.gpu, &mut self.random)?;
        *self.random.choice(&self.world.streams).unwrap().lock().unwrap() = new;
        Ok(())
    }

    fn read_on_host(&mut self) -> Result<()> {
        let (world, stream, cell) = (self.world, self.stream(), self.share_one());
        cell.assert_holds(&if self.random.bool() {
            cell.read_on_host(world, &stream)?
        } else {
            cell.lend(world, &stream, |values| stream.download(&values))?
        });
        Ok(())
    }

    fn write_on_host(&mut self) -> Result<()> {
        let (world, stream, mut cell) = (self.world, self.stream(), self.lock_one());
        let (old, is_in_graph) = (cell.values.lock().unwrap().clone(), cell.is_in_graph());
        let new = Vec::from_iter(old.iter().rev().copied());
        let exchange = |values: &mut [u32]| {
            assert_same(values, &old);
            values.copy_from_slice(&new);
        };
        match &mut cell.memory {
            Memory::Pinned(buffer) => {
                if self.random.bool() {
                    self.executor.block_on(buffer.writable())?;
                }
                exchange(&mut buffer.write()?);
            }
            Memory::Stored(object) if !is_in_graph => {
                let request = world.gpu.storage().acquire_on_host(object.unique());
                exchange(&mut request.wait_timeout(TIMEOUT)?);
            }
            _ => cell.lend_mut(world, &stream, |mut to| stream.copy_from_host(&new, &mut to))?,
        }
        *cell.values.lock().unwrap() = new;
        Ok(())
    }

    fn start_a_download(&mut self) -> Result<()> {
        let (world, stream, cell) = (self.world, self.stream(), self.share_one());
        let download = cell.lend(world, &stream, |values| -> Result<Download> {
            if self.random.bool() {
                return Ok(Box::pin(stream.download_async(&values)));
            }
            let mut landing = world.gpu.pinned_pool().alloc(values.len())?;
            stream.copy(&values, &mut landing)?;
            let read = stream.then(move || landing.read().map(|values| values.to_vec()))?;
            Ok(Box::pin(async { read.await? }))
        })?;
        self.downloads.push((download, cell.values.lock().unwrap().clone()));
        if self.downloads.len() > 2 { self.end_a_download() } else { Ok(()) }
    }

    fn end_a_download(&mut self) -> Result<()> {
        let Some((download, expected)) = self.downloads.pop() else { return Ok(()) };
        if self.random.u8(..4) > 0 {
            match self.executor.block_on(download) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && self.world.is_tight() => {}
                found => assert_same(&found?, &expected),
            }
        }
        Ok(())
    }

    fn split_or_store(&mut self) -> Result<()> {
        let (storage, mut cell) = (self.world.gpu.storage(), self.lock_one());
        if cell.is_in_graph() || cell.len() < 2 || cell.stored().is_some() {
            return Ok(());
        }
        let (middle, stand_in) = (self.random.usize(1..cell.len()), storage.zeros(0)?);
        let (first, second) = match mem::replace(&mut cell.memory, Memory::Stored(stand_in)) {
            Memory::Device(buffer) if self.random.bool() => {
                // Adoption is refused if there is no room, or if the buffer is not the pool's.
                let adopted = storage.adopt(buffer).map(Memory::Stored);
                cell.memory = adopted.unwrap_or_else(|it| Memory::Device(it.into_inner()));
                return Ok(());
            }
            Memory::Device(buffer) => {
                buffer.into_split(middle).map(|(a, b)| (Memory::Device(a), Memory::Device(b)))?
            }
            Memory::Pinned(buffer) => {
                buffer.into_split(middle).map(|(a, b)| (Memory::Pinned(a), Memory::Pinned(b)))?
            }
            Memory::Stored(_) => unreachable!(),
        };
        cell.memory = first;
        let second = Cell::of(second, cell.values.lock().unwrap().split_off(middle));
        drop(cell);
        *self.lock_one() = second;
        Ok(())
    }

    /// Hints and moves change no values, so other threads may be using the object.
    fn steer(&mut self) -> Result<()> {
        let (stream, cell) = (self.stream(), self.share_one());
        let (Some(object), is_in_graph) = (cell.stored().cloned(), cell.is_in_graph()) else {
            return Ok(());
        };
        drop(cell);
        let random = &mut self.random;
        match random.u8(..8) {
            0 => object.set_next_use(pick(random, &[0, 9, u64::MAX])),
            1 => object
                .set_priority(pick(random, &[Priority::Low, Priority::Normal, Priority::High])),
            2 => drop(object.pin(&stream)?),
            3 | 4 => object.prefetch(&stream)?,
            _ => {
                let (tier, stats) = (pick(random, &TIERS[1..]), self.world.gpu.storage().stats());
                let may_be_held = is_in_graph || self.world.shape.threads > 1;
                match object.evict_to(tier).map_err(|error| (error.kind(), error)) {
                    Err((ErrorKind::Busy, _)) if may_be_held => {}
                    Err((ErrorKind::OutOfMemory, _)) if stats.tier(tier).budget == 0 => {}
                    outcome => outcome.map_err(|(_, error)| error)?,
                }
            }
        }
        Ok(())
    }

    /// Awaits an object, or drops the future after one poll.
    fn await_an_object(&mut self) -> Result<()> {
        let (storage, stream, cell) = (self.world.gpu.storage(), self.stream(), self.share_one());
        let Some(object) = cell.stored() else { return Ok(()) };
        let on_device = storage.acquire(object.shared(), &stream).into_future();
        let on_host = storage.acquire_on_host(object.shared()).into_future();
        let once = &mut task::Context::from_waker(Waker::noop());
        match self.random.u8(..4) {
            0 => drop(pin!(on_device).poll(once)),
            1 => drop(pin!(on_host).poll(once)),
            2 => cell.assert_holds(&stream.download(&self.executor.block_on(on_device)?)?),
            _ => cell.assert_holds(&self.executor.block_on(on_host)?),
        }
        Ok(())
    }

    fn scan(&mut self) -> Result<()> {
        let (world, stream, passes) = (self.world, self.stream(), self.random.usize(1..3));
        let cells = world.cells.iter().filter(|_| self.random.bool()).map(|it| it.write().unwrap());
        let cells = Vec::from_iter(cells.filter(|cell| cell.stored().is_some()));
        let objects: Vec<&Stored<u32>> = cells.iter().filter_map(|cell| cell.stored()).collect();
        if self.random.bool() {
            let scan = world.gpu.storage().scan(objects, &stream).passes(passes);
            let start = |(guard, cell): (Result<_>, _)| Ok((stream.download_async(&guard?), cell));
            let downloads =
                scan.zip(cells.iter().cycle()).map(start).collect::<Result<Vec<_>>>()?;
            return downloads
                .into_iter()
                .try_for_each(|(it, cell)| it.wait().map(|it| cell.assert_holds(&it)));
        }
        let scan = world.gpu.storage().scan_mut(objects, &stream).passes(passes);
        for (guard, cell) in scan.zip(cells.iter().cycle()) {
            world.kernels.increase(&stream, &mut guard?, 1)?;
            cell.values.lock().unwrap().iter_mut().for_each(|value| *value = value.wrapping_add(1));
        }
        Ok(())
    }

    /// Leaves a pool a free block whose work is pending, or takes its free blocks away.
    fn churn_a_pool(&mut self) -> Result<()> {
        let (gpu, stream, shape) = (&self.world.gpu, self.stream(), &self.world.shape);
        let len = self.random.usize(1..=shape.pool_limit.map_or(shape.longest, |bytes| bytes / 8));
        match self.random.u8(..8) {
            0 => _ = gpu.device_pool().trim(),
            1 => _ = gpu.pinned_pool().trim(),
            2 => drop(gpu.device_pool().alloc_async::<u32>(&stream, len)),
            3 | 4 => stream.fill(&mut gpu.pinned_pool().alloc(len)?, u32::MAX)?,
            _ => self.stream().fill(&mut stream.alloc(len)?, u32::MAX)?,
        }
        Ok(())
    }

    /// Persists the cell's object, and replaces it with the object that its key opens.
    fn persist(&mut self) -> Result<()> {
        let (storage, mut cell) = (self.world.gpu.storage(), self.lock_one());
        let Some(object) = cell.stored() else { return Ok(()) };
        let key = self.random.u64(..).to_string();
        object.persist(&key)?;
        let values = cell.values.lock().unwrap().clone();
        *cell = Cell::of(Memory::Stored(storage.open(&key)?.expect("the key")), values);
        if self.random.bool() {
            assert!(storage.remove(&key)?);
        }
        Ok(())
    }
}
