//! Allocation traces, recorded and synthetic, and a replayer. The benchmarks use this file too.

use std::time::{Duration, Instant};

use super::{RawAllocator, Result};

/// The recorded traces, by name.
pub const RECORDED: [(&str, &str); 3] = [
    ("gpt2-train", include_str!("../../../../../benches/traces/gpt2-train.trace")),
    ("llama-generate", include_str!("../../../../../benches/traces/llama-generate.trace")),
    ("resnet50-train", include_str!("../../../../../benches/traces/resnet50-train.trace")),
];

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    /// Uniform, from 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (bits >> 11) as f64 / (1_u64 << 53) as f64
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.fraction() * end as f64) as usize
    }
}

/// A program's allocations and frees, which end with nothing live.
#[derive(Clone, Default)]
pub struct Trace {
    /// The number of a block, and its size if it is allocated rather than freed.
    pub events: Vec<(u32, Option<std::num::NonZero<usize>>)>,
    blocks: u32,
}

impl Trace {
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

    fn allocate(&mut self, bytes: usize) -> u32 {
        self.events.push((self.blocks, bytes.max(1).try_into().ok()));
        self.blocks += 1;
        self.blocks - 1
    }

    fn free(&mut self, block: u32) {
        self.events.push((block, None));
    }

    fn finished(mut self) -> Self {
        let mut live = vec![false; self.blocks as usize];
        self.events.iter().for_each(|&(block, size)| live[block as usize] = size.is_some());
        (0..self.blocks).filter(|&block| live[block as usize]).for_each(|block| self.free(block));
        self
    }

    /// The same trace with `change` applied to each size.
    pub fn resized(&self, mut change: impl FnMut(usize) -> usize) -> Self {
        let mut trace = self.clone();
        for (_, size) in &mut trace.events {
            *size = size.and_then(|size| change(size.get()).max(1).try_into().ok());
        }
        trace
    }

    /// The same trace with each size changed by up to 1%.
    pub fn jittered(&self, random: &mut Random) -> Self {
        self.resized(|size| (size as f64 * (0.99 + 0.02 * random.fraction())) as usize)
    }

    pub fn peak_live(&self) -> usize {
        let (mut sizes, mut live, mut peak) = (vec![0; self.blocks as usize], 0, 0);
        for &(block, size) in &self.events {
            let size = size.map_or(0, usize::from);
            live = live + size - std::mem::replace(&mut sizes[block as usize], size);
            peak = peak.max(live);
        }
        peak
    }

    /// Times one pass.
    #[inline]
    pub fn replay_with<B>(
        &self,
        allocate: impl Fn(usize) -> Result<B>,
        free: impl Fn(B),
    ) -> Result<Duration> {
        let mut blocks: Vec<_> = (0..self.blocks).map(|_| None).collect();
        let start = Instant::now();
        for &(block, size) in &self.events {
            let block = &mut blocks[block as usize];
            match size {
                Some(size) => *block = Some(allocate(size.get())?),
                None => free(block.take().expect("a live block")),
            }
        }
        Ok(start.elapsed())
    }

    /// Times one pass through the untyped allocator.
    pub fn replay(&self, allocator: &RawAllocator) -> Result<Duration> {
        // SAFETY: the block is this allocator's, and nothing uses it.
        self.replay_with(
            |bytes| allocator.allocate(bytes),
            |block| unsafe { allocator.free(block) },
        )
    }
}
