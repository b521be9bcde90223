//! Allocation traces, recorded and synthetic, and a replayer, for the pool's tests and benchmarks.

use std::num::NonZero;
use std::time::{Duration, Instant};

use custrata_driver::Result;

/// The recorded traces, by name.
pub const RECORDED: [(&str, &str); 4] = [
    ("gpt2-train", include_str!("../../../benches/traces/gpt2-train.trace")),
    ("llama-generate", include_str!("../../../benches/traces/llama-generate.trace")),
    ("resnet50-train", include_str!("../../../benches/traces/resnet50-train.trace")),
    ("qwen-checkpointed", include_str!("../../../benches/traces/qwen-checkpointed.trace")),
];

/// SplitMix64, which `benches/peers/allocators.cpp` has too.
#[derive(Debug)]
pub struct Random(pub u64);

impl Random {
    /// Uniform, from 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (bits >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Uniform, from 0 up to `end`.
    pub fn below(&mut self, end: usize) -> usize {
        (self.fraction() * end as f64) as usize
    }
}

/// A program's allocations and frees, which end with nothing live.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// In the order in which they are replayed.
    pub events: Vec<Event>,
    /// An entry for each block number: while the trace is built, the block's stream.
    streams: Vec<u16>,
}

/// An allocation or a free.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    block: u32,
    stream: u16,
    /// `None` for a free.
    size: Option<NonZero<usize>>,
}

impl Trace {
    /// Reads lines of `+BYTES` and `-NUMBER`.
    pub fn parse(text: &str) -> Self {
        let mut trace = Self::default();
        for line in text.lines() {
            let number = line[1..].parse().expect("a number");
            if line.starts_with('+') {
                _ = trace.allocate(number)
            } else {
                trace.free(number as u32)
            }
        }
        trace.finished()
    }

    /// Training steps with sizes of their own: lasting weights, activations that are freed in
    /// reverse, short-lived scratch blocks, and a batch size that changes from step to step.
    pub fn synthetic(seed: u64) -> Self {
        let (mut trace, mut random) = (Self::default(), Random(seed));
        let mut size = |most_bits: f64| (10.0 + random.fraction() * (most_bits - 10.0)).exp2();
        let layers: Vec<_> = (0..200).map(|_| [size(26.0), size(28.0), size(29.0)]).collect();
        layers.iter().for_each(|[weights, ..]| _ = trace.allocate(*weights as usize));
        for _ in 0..12 {
            let batch = 0.5 + random.fraction() / 2.0;
            let mut kept = Vec::new();
            for [_, activations, scratch] in &layers {
                let scratch = trace.allocate((scratch * batch) as usize);
                kept.push(trace.allocate((activations * batch) as usize));
                trace.free(scratch);
            }
            let mut gradients = Vec::new();
            for ([weights, ..], activations) in layers.iter().zip(kept).rev() {
                gradients.push(trace.allocate(*weights as usize));
                trace.free(activations);
            }
            gradients.into_iter().for_each(|gradient| trace.free(gradient));
        }
        trace.finished()
    }

    /// Batched decoding with a cache that grows by concatenation. Requests come and go, and each
    /// step replaces every layer's keys and values of every request with longer tensors.
    pub fn kv_cache(seed: u64) -> Self {
        const TOKEN_BYTES: usize = 8 << 10;
        const TENSORS: usize = 32;
        let (mut trace, mut random) = (Self::default(), Random(seed));
        (0..TENSORS).for_each(|_| _ = trace.allocate(96 << 20));
        let mut requests = Vec::new();
        for _ in 0..100 {
            while requests.len() < 16 {
                let tokens = 32 + random.below(2000);
                let cache = [(); TENSORS].map(|()| trace.allocate(tokens * TOKEN_BYTES));
                requests.push((tokens, tokens + 16 * (1 + random.below(40)), cache));
            }
            for (tokens, _, cache) in &mut requests {
                *tokens += 16;
                for tensor in cache {
                    let longer = trace.allocate(*tokens * TOKEN_BYTES);
                    trace.free(std::mem::replace(tensor, longer));
                }
            }
            let ended = requests.extract_if(.., |(tokens, end, _)| tokens >= end);
            ended.flat_map(|(.., cache)| cache).for_each(|tensor| trace.free(tensor));
        }
        trace.finished()
    }

    /// Blocks of 256 B to 1 MiB on random streams, 1,000 of them live, freed in random order.
    /// `benches/peers/allocators.cpp` makes the same trace.
    pub fn random(streams: usize) -> Self {
        let (mut trace, mut random, mut live) = (Self::default(), Random(1), Vec::new());
        for _ in 0..20_000 {
            if live.len() == 1000 {
                trace.free(live.swap_remove(random.below(1000)));
            }
            let bytes = (8.0 + 12.0 * random.fraction()).exp2() as usize;
            live.push(trace.allocate_on(random.below(streams), bytes));
        }
        trace.finished()
    }

    /// A copy of the trace on each stream, at a share of its sizes, interleaved at random.
    /// `benches/peers/allocators.cpp` makes the same trace.
    pub fn interleaved(&self, streams: usize) -> Self {
        let (mut trace, mut random) = (Self::default(), Random(1));
        let mut turns: Vec<_> = (0..streams * self.events.len()).map(|at| at % streams).collect();
        (1..turns.len()).rev().for_each(|last| turns.swap(last, random.below(last + 1)));
        let mut copies = vec![(self.events.iter(), Vec::new()); streams];
        for stream in turns {
            let (events, blocks) = &mut copies[stream];
            let event = events.next().expect("an event for each turn");
            match event.size {
                Some(size) => blocks.push(trace.allocate_on(stream, size.get() / streams)),
                None => trace.free(blocks[event.block as usize]),
            }
        }
        trace.with_numbers_reused()
    }

    /// Gives each new block the number of the last freed block. A table of millions of blocks would
    /// miss the cache at every free, and the replayer would be timed instead of the allocator.
    fn with_numbers_reused(mut self) -> Self {
        let (mut numbers, mut vacant, mut count) = (Vec::new(), Vec::new(), 0);
        for Event { block, size, .. } in &mut self.events {
            if size.is_some() {
                *block = vacant.pop().unwrap_or(count);
                count = count.max(*block + 1);
                numbers.push(*block);
            } else {
                *block = numbers[*block as usize];
                vacant.push(*block);
            }
        }
        self.streams.truncate(count as usize);
        self
    }

    fn allocate(&mut self, bytes: usize) -> u32 {
        self.allocate_on(0, bytes)
    }

    fn allocate_on(&mut self, stream: usize, bytes: usize) -> u32 {
        let (block, stream) = (self.streams.len() as u32, stream as u16);
        self.events.push(Event { block, stream, size: NonZero::new(bytes.max(1)) });
        self.streams.push(stream);
        block
    }

    fn free(&mut self, block: u32) {
        self.events.push(Event { block, stream: self.streams[block as usize], size: None });
    }

    fn finished(mut self) -> Self {
        let mut live = vec![false; self.streams.len()];
        self.events.iter().for_each(|event| live[event.block as usize] = event.size.is_some());
        (0..).zip(live).filter(|(_, is_live)| *is_live).for_each(|(block, _)| self.free(block));
        self
    }

    /// The same trace with `change` applied to each size.
    pub fn resized(&self, mut change: impl FnMut(usize) -> usize) -> Self {
        let mut trace = self.clone();
        for Event { size, .. } in &mut trace.events {
            *size = size.and_then(|size| change(size.get()).max(1).try_into().ok());
        }
        trace
    }

    /// The same trace with each size changed by up to 1%.
    pub fn jittered(&self, random: &mut Random) -> Self {
        self.resized(|size| (size as f64 * (0.99 + 0.02 * random.fraction())) as usize)
    }

    /// The most bytes that are live at once.
    pub fn peak_live(&self) -> usize {
        let (mut sizes, mut live, mut peak) = (vec![0; self.streams.len()], 0, 0);
        for &Event { block, size, .. } in &self.events {
            let size = size.map_or(0, usize::from);
            live = live + size - std::mem::replace(&mut sizes[block as usize], size);
            peak = peak.max(live);
        }
        peak
    }

    /// Times one pass. Both functions are given the number of the stream.
    #[inline]
    pub fn replay<B>(
        &self,
        allocate: impl Fn(usize, usize) -> Result<B>,
        free: impl Fn(usize, B),
    ) -> Result<Duration> {
        let mut blocks: Vec<_> = self.streams.iter().map(|_| None).collect();
        let start = Instant::now();
        for &Event { block, stream, size } in &self.events {
            let block = &mut blocks[block as usize];
            match size {
                Some(size) => *block = Some(allocate(stream.into(), size.get())?),
                None => free(stream.into(), block.take().expect("a live block")),
            }
        }
        Ok(start.elapsed())
    }
}
