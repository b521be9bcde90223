//! Strided arrays on the device, and the kernel that packs them.

use std::ops::Range;

use custrata::{Function, Indirect, Result, Slice, SliceMut, Stream};

use crate::gpu::Gpu;
use crate::layout::{Layout, MAX_DIMENSIONS};

const KERNEL: &str = "custrata_gather";
const WIDEST_WORD: u64 = 16;
const MAX_THREADS: usize = 1 << 24;

/// A length, and a stride in bytes.
type Axis = [i64; 2];
/// Every axis but the first has a length of 2 or more, so any array that fits memory fits this.
type Axes = [Axis; MAX_DIMENSIONS];

/// An array's axes, innermost first, with contiguous ones merged. The first axis is a run of
/// adjacent bytes.
#[derive(Clone, Debug)]
pub(crate) struct Strides(Vec<Axis>);

impl Strides {
    /// `strides` is in bytes, and `None` for C order.
    pub(crate) fn new(layout: &Layout, strides: Option<&[i64]>) -> Self {
        let Some(strides) = strides.filter(|_| layout.nbytes > 0) else {
            return Self(vec![[layout.nbytes as i64, 1]]);
        };
        let mut axes = vec![[layout.dtype.size as i64, 1]];
        for (&len, &stride) in layout.shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            match axes.last_mut() {
                Some([inner, step]) if inner.checked_mul(*step) == Some(stride) => {
                    *inner *= len as i64;
                }
                _ => axes.push([len as i64, stride]),
            }
        }
        Self(axes)
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.0.len() == 1
    }

    /// The address range of an array whose first element is at `address`. `None` on overflow.
    pub(crate) fn span(&self, address: u64) -> Option<Range<u64>> {
        let mut span = address..address.checked_add(self.0[0][0] as u64)?;
        for &[len, stride] in &self.0[1..] {
            let end = if stride < 0 { &mut span.start } else { &mut span.end };
            *end = end.checked_add_signed(stride.checked_mul(len - 1)?)?;
        }
        Some(span)
    }

    /// Packs the array whose [`span`](Self::span) is `from`.
    pub(crate) fn pack(
        &self,
        gpu: &Gpu,
        stream: &Stream,
        from: Slice<'_, u8>,
        mut to: SliceMut<'_, u8>,
    ) -> Result<()> {
        if self.is_packed() {
            return stream.copy(&from, &mut to);
        }
        let (run, outer) = (self.0[0][0], &self.0[1..]);
        let before_first: i64 = outer.iter().map(|[len, stride]| stride.min(&0) * (1 - len)).sum();
        let (span, from) = (from, from.slice(before_first as usize..)?);
        let offsets = outer.iter().fold(run, |bits, [_, stride]| bits | stride) as u64;
        let width =
            1_i64 << (offsets | from.address() | to.address() | WIDEST_WORD).trailing_zeros();
        let mut axes: Axes = [[run / width, width]; _];
        axes[1..self.0.len()].copy_from_slice(outer);
        let words = to.len() / width as usize;
        let arguments = (&from, &mut to, words, width, self.0.len(), axes, Indirect(span));
        // SAFETY: the kernel reads aligned words within the span, and writes all of `to`.
        unsafe { stream.launch(&kernel(gpu)?, words.min(MAX_THREADS), arguments) }
    }
}

fn kernel(gpu: &Gpu) -> Result<Function> {
    match &mut *gpu.gather.lock() {
        Some(known) => Ok(known.clone()),
        vacant => {
            // SAFETY: the PTX is ours.
            let module = unsafe { gpu.context().load_module(include_str!("gather.ptx")) }?;
            Ok(vacant.insert(module.function(KERNEL)?).clone())
        }
    }
}
