//! Safe ways to launch the kernels of `kernels.cu`.

use std::ptr;
use std::time::Duration;

use custrata_driver::{
    ArgList, Context, Function, LaunchConfig, Module, Result, Stream, View, ViewMut,
};

/// The compiled kernels.
pub const PTX: &str = include_str!("kernels.ptx");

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

    /// Adds 1 to each value, through the driver itself, so that the library cannot order the work.
    ///
    /// # Safety
    /// The values and these kernels outlive the work, and the caller orders it against other uses.
    pub unsafe fn increase_untracked(
        &self,
        stream: &Stream,
        address: u64,
        len: usize,
    ) -> Result<()> {
        let (driver, kernel) = (stream.context().driver(), self.increase.as_raw());
        let mut words = [address, len as u64, 1];
        let mut arguments = words.each_mut().map(|word| ptr::from_mut(word).cast());
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: by the caller's promise; each pointer is to an argument.
        let launch = |raw| unsafe {
            driver.cuLaunchKernel(kernel, 4, 1, 1, 256, 1, 1, 0, raw, arguments, extra)
        };
        Ok(stream.with_raw(&ArgList::new(), launch)??)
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
