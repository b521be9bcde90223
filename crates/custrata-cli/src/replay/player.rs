//! Plays a trace on a pool's untyped allocators, one for each of its streams.

use std::path::Path;
use std::time::{Duration, Instant};

use custrata::pool::{DevicePool, RawAllocator, RawBlock};
use custrata::{Context, Result};

use super::trace::{Trace, at_line};

pub struct Player<'a> {
    pub pool: DevicePool,
    allocators: Vec<RawAllocator>,
    live: Vec<Option<RawBlock>>,
    trace: &'a Trace,
    path: &'a Path,
}

impl<'a> Player<'a> {
    pub fn new(
        context: &Context,
        limit: Option<usize>,
        trace: &'a Trace,
        path: &'a Path,
    ) -> Result<Self> {
        let pool = DevicePool::builder(context).limit(limit).build()?;
        let allocators =
            trace.streams.texts.iter().map(|_| pool.raw_allocator(&context.new_stream()?));
        let allocators = allocators.collect::<Result<_>>()?;
        Ok(Self {
            pool,
            allocators,
            live: trace.blocks.iter().map(|_| None).collect(),
            trace,
            path,
        })
    }

    /// Plays every event, calling `after` with its number, and returns the time that took. Then it
    /// frees what the trace never does.
    pub fn pass(&mut self, mut after: impl FnMut(usize, &DevicePool)) -> Result<Duration> {
        let trace = self.trace;
        let start = Instant::now();
        for (number, event) in trace.events.iter().enumerate() {
            let block = event.block as usize;
            if event.allocates {
                let allocated =
                    self.allocators[usize::from(event.stream)].allocate(trace.blocks[block].bytes);
                let located = |error: custrata::Error| {
                    at_line(self.path, event.line as usize, error.kind(), error)
                };
                self.live[block] = Some(allocated.map_err(located)?);
            } else {
                self.free(block, event.stream);
            }
            after(number, &self.pool);
        }
        let time = start.elapsed();
        for (number, block) in trace.blocks.iter().enumerate() {
            self.free(number, trace.events[block.allocated_at as usize].stream);
        }
        Ok(time)
    }

    #[inline]
    fn free(&mut self, block: usize, stream: u16) {
        if let Some(block) = self.live[block].take() {
            // SAFETY: the block is this pool's, and no work ever uses it.
            unsafe { self.allocators[usize::from(stream)].free(block) };
        }
    }
}
