//! The kernels of `kernels.cu`: their twins for the simulator, and safe ways to launch them.

use std::time::Duration;

use custrata_driver::{Context, Function, LaunchConfig, Module, Result, Stream, View, ViewMut};
use custrata_sim::{Fault, Simulator};

/// The compiled kernels.
pub const PTX: &str = include_str!("kernels.ptx");

/// Gives a simulator a closure for each kernel.
pub fn register(sim: &Simulator) {
    sim.register_kernel("empty", |_| Ok(()));
    sim.register_kernel("spin", |_| Ok(()));
    sim.register_kernel("trap", |_| Err(Fault::TRAP));
    sim.register_kernel("add", |k| {
        let (a, b, sum, len) = (k.arg(0)?, k.arg(1)?, k.arg(2)?, k.arg(3)?);
        let pairs = k.read::<u32>(a, len)?.into_iter().zip(k.read::<u32>(b, len)?);
        k.write(sum, &pairs.map(|(a, b)| a.wrapping_add(b)).collect::<Vec<_>>())
    });
    sim.register_kernel("increase", |k| {
        let (values, len, by) = (k.arg(0)?, k.arg(1)?, k.arg(2)?);
        k.update::<u32>(values, len, |values| {
            values.iter_mut().for_each(|v| *v = v.wrapping_add(by))
        })
    });
    sim.register_kernel("gather", |k| {
        let (pointer, to, len) = (k.arg(0)?, k.arg(1)?, k.arg(2)?);
        let from = k.read::<u64>(pointer, 1)?[0];
        let values = k.read::<u32>(from, len)?;
        k.write(to, &values)
    });
    sim.register_kernel("shape", |k| {
        let out = k.arg(0)?;
        k.write(out, &[k.grid(), k.block()])
    });
    sim.register_kernel("through_shared", |k| {
        let (out, words) = (k.arg(0)?, k.arg::<u32>(1)?);
        if words as usize * size_of::<u32>() > k.shared_bytes() {
            return Err(Fault::TRAP);
        }
        k.write(out, &[words])
    });
}

/// The kernels, loaded into a context.
#[derive(Clone, Debug)]
pub struct Kernels {
    /// For the kernels that have no method here.
    pub module: Module,
    increase: Function,
    spin: Function,
}

impl Kernels {
    /// Loads them. Do it before stalling a stream, as loading waits for running work.
    pub fn load(context: &Context) -> Result<Self> {
        // SAFETY: it is PTX.
        let module = unsafe { context.load_module(PTX) }?;
        Ok(Self { increase: module.function("increase")?, spin: module.function("spin")?, module })
    }

    /// Adds `by` to each value.
    pub fn increase(
        &self,
        stream: &Stream,
        values: &mut impl ViewMut<Element = u32>,
        by: u32,
    ) -> Result<()> {
        let values = values.as_slice_mut();
        let len = values.len();
        // SAFETY: the kernel touches `len` values.
        unsafe { stream.launch(&self.increase, len, (values, len, by)) }
    }

    /// Adds two buffers into a third, up to the length of the shortest.
    pub fn add(
        &self,
        stream: &Stream,
        a: &impl View<Element = u32>,
        b: &impl View<Element = u32>,
        sum: &mut impl ViewMut<Element = u32>,
    ) -> Result<()> {
        let (a, b, sum) = (a.as_slice(), b.as_slice(), sum.as_slice_mut());
        let len = a.len().min(b.len()).min(sum.len());
        // SAFETY: the kernel touches `len` values of each, and writes only `sum`.
        unsafe { stream.launch(&self.module.function("add")?, len, (a, b, sum, len)) }
    }

    /// Keeps a real GPU's stream busy, so that what follows runs late, as it always does on the
    /// simulator.
    pub fn delay(&self, stream: &Stream, time: Duration) -> Result<()> {
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&self.spin, LaunchConfig::new(1, 1), time.as_nanos() as u64) }
    }
}
