//! Safe launches of the kernels in `builtins.cuh`.

use std::sync::OnceLock;

use super::Instance;
use crate::{Function, Indirect, LaunchConfig, LengthMismatch, Module, Pod, Result, View, ViewMut};

const MODULES: &[&str] = &[
    include_str!("builtins.ptx"),
    #[cfg(feature = "half")]
    include_str!("builtins_half.ptx"),
];
/// The block size, and the width of a vector load or store. Both must match `builtins.cuh`.
const THREADS: u32 = 512;
const PACK_BYTES: usize = 16;

/// A runtime's built-in kernels, which are loaded on first use.
pub(crate) type LazyModules = [OnceLock<Module>; MODULES.len()];

/// The element types of the built-in kernels: `i32`, `u32`, `f32` and `f64`. Integers wrap. The
/// `half` feature adds `f16` and `bf16`. The trait is sealed.
///
/// The kernels take any alignment and length. On 16-bit floats `add` rounds as `half` does, and a
/// sum is rounded at the end, to `f32` and then to 16 bits. A runtime loads the kernels at the
/// first call, which therefore waits for running kernels.
pub trait Number: Pod + Kernels {}

pub trait Kernels {
    /// What a sum is accumulated in.
    type Total: Pod;
    /// The index in `MODULES` of the module with this type's kernels.
    const MODULE: usize;
    const FILL: &str;
    const ADD: &str;
    const SUM: &str;
}

macro_rules! numbers {
    (in module $module:literal: $($number:ty: $kernels:literal, $total:ty;)*) => {$(
        impl Number for $number {}

        impl Kernels for $number {
            type Total = $total;
            const MODULE: usize = $module;
            const FILL: &str = concat!("custrata_fill_", $kernels);
            const ADD: &str = concat!("custrata_add_", $kernels);
            const SUM: &str = concat!("custrata_sum_", $kernels);
        }
    )*};
}

numbers! {
    in module 0:
    i32: "u32", u32;
    u32: "u32", u32;
    f32: "f32", f64;
    f64: "f64", f64;
}

#[cfg(feature = "half")]
numbers! {
    in module 1:
    half::f16: "f16", f64;
    half::bf16: "bf16", f64;
}

/// The built-in kernels. A runtime's first call loads their module, and loading waits for all
/// running kernels.
impl Instance {
    /// Sets every element to `value`.
    pub fn fill<T: Number>(&self, out: &mut impl ViewMut<Element = T>, value: T) -> Result<()> {
        let (kernel, out) = (self.builtin::<T>(T::FILL)?, out.as_slice_mut());
        let len = out.len();
        // SAFETY: the kernel writes `len` elements of `out`.
        unsafe { self.stream().launch(&kernel, self.config_for::<T>(len), (out, len, value)) }
    }

    /// Sets `out[i]` to `a[i] + b[i]`. All three must be equally long.
    pub fn add<T: Number>(
        &self,
        a: &impl View<Element = T>,
        b: &impl View<Element = T>,
        out: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let (a, b, out) = (a.as_slice(), b.as_slice(), out.as_slice_mut());
        let len = out.len();
        [a, b].iter().try_for_each(|input| LengthMismatch::check(input.len(), len))?;
        let kernel = self.builtin::<T>(T::ADD)?;
        // SAFETY: the kernel touches `len` elements of each, and writes only `out`.
        unsafe { self.stream().launch(&kernel, self.config_for::<T>(len), (a, b, out, len)) }
    }

    /// Adds `b[i]` to `a[i]`. Both must be equally long.
    pub fn add_assign<T: Number>(
        &self,
        a: &mut impl ViewMut<Element = T>,
        b: &impl View<Element = T>,
    ) -> Result<()> {
        let (a, b) = (a.as_slice_mut(), b.as_slice());
        let (address, len) = (a.address(), a.len());
        LengthMismatch::check(b.len(), len)?;
        let (kernel, arguments) =
            (self.builtin::<T>(T::ADD)?, (address, b, address, len, Indirect(a)));
        // SAFETY: as in `add`; one thread reads and then writes each element.
        unsafe { self.stream().launch(&kernel, self.config_for::<T>(len), arguments) }
    }

    /// The sum of the elements, blocking until it is known.
    ///
    /// Floats are accumulated in `f64`, in an order that depends only on the length, the alignment
    /// and the instance's concurrency.
    pub fn sum<T: Number>(&self, values: &impl View<Element = T>) -> Result<T> {
        self.stream().forbid_in_capture("a sum that the host waits for", "use `sum_into`")?;
        let mut result = self.pinned_scratch(1)?;
        self.sum_into(values, &mut result)?;
        Ok(result.read()?[0])
    }

    /// As [`sum`](Self::sum), but into `out`, which has one element, and without blocking.
    pub fn sum_into<T: Number>(
        &self,
        values: &impl View<Element = T>,
        out: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let (values, out) = (values.as_slice(), out.as_slice_mut());
        LengthMismatch::check(1, out.len())?;
        let (kernel, len) = (self.builtin::<T>(T::SUM)?, values.len());
        let blocks = blocks_for::<T>(len).min(self.limits().resident_blocks(THREADS)).max(1);
        let mut totals = self.scratch::<T::Total>(blocks)?;
        let mut finished = self.0.sum_flag.lend_zeros(self.stream(), 1)?;
        let shape = LaunchConfig::new(blocks as u32, THREADS);
        // SAFETY: the kernel reads `len` values, and writes one total for each block, a flag and `out[0]`.
        unsafe {
            self.stream().launch(&kernel, shape, (values, len, &mut totals, &mut finished, out))
        }?;
        finished.left_zeroed();
        Ok(())
    }

    fn builtin<T: Number>(&self, name: &str) -> Result<Function> {
        let slot = &self.runtime().builtins()[T::MODULE];
        if let Some(module) = slot.get() {
            return module.function(name);
        }
        // Load outside `get_or_init`: loading waits for host functions, which may call this method.
        // SAFETY: it is PTX.
        let module = unsafe { self.runtime().context().load_module(MODULES[T::MODULE]) }?;
        slot.get_or_init(|| module).function(name)
    }

    /// A launch with a thread for each 16 bytes. The kernels loop if the grid cannot be that large.
    fn config_for<T>(&self, len: usize) -> LaunchConfig {
        let blocks = blocks_for::<T>(len).min(self.limits().max_grid[0] as usize);
        LaunchConfig::new(blocks as u32, THREADS)
    }
}

fn blocks_for<T>(len: usize) -> usize {
    len.div_ceil(PACK_BYTES / size_of::<T>() * THREADS as usize)
}
