//! The built-in kernels as closures, for the simulator.

use std::ops::Add;

use custrata_sim::{Fault, Launch, Simulator};

use super::builtins::Number;

/// Gives a simulator the built-in kernels of [`Instance`](crate::Instance).
/// [`DriverChoice::open`](crate::sim::DriverChoice::open) does this itself.
pub fn register_builtins(simulator: &Simulator) {
    register::<u32>(simulator, u32::wrapping_add, |values| {
        let total = values.iter().copied().fold(0, u32::wrapping_add);
        (total, total)
    });
    register::<f32>(simulator, f32::add, |values| sum_of_floats(values, |total| total as f32));
    register::<f64>(simulator, f64::add, |values| sum_of_floats(values, |total| total));
    #[cfg(feature = "half")]
    {
        use half::{bf16, f16};
        register(simulator, f16::add, |values| sum_of_floats(values, |t| f16::from_f32(t as f32)));
        register(simulator, bf16::add, |values| {
            sum_of_floats(values, |t| bf16::from_f32(t as f32))
        });
    }
}

fn sum_of_floats<T: Copy + Into<f64>>(values: &[T], round: fn(f64) -> T) -> (f64, T) {
    let total = values.iter().copied().map(T::into).fold(0.0, f64::add);
    (total, round(total))
}

type Sum<T> = fn(&[T]) -> (<T as super::builtins::Kernels>::Total, T);

fn register<T: Number>(simulator: &Simulator, add: fn(T, T) -> T, sum: Sum<T>) {
    give(simulator, T::FILL, |k| {
        let (out, len, value) = (k.arg(0)?, k.arg(1)?, k.arg::<T>(2)?);
        k.write(out, &vec![value; len])
    });
    give(simulator, T::ADD, move |k| {
        let (a, b, out, len) = (k.arg(0)?, k.arg(1)?, k.arg(2)?, k.arg(3)?);
        let pairs = k.read(a, len)?.into_iter().zip(k.read(b, len)?);
        k.write(out, &pairs.map(|(a, b)| add(a, b)).collect::<Vec<_>>())
    });
    give(simulator, T::SUM, move |k| {
        let (values, len, totals, finished) = (k.arg(0)?, k.arg(1)?, k.arg(2)?, k.arg(3)?);
        let ((total, result), out) = (sum(&k.read(values, len)?), k.arg(4)?);
        // On a GPU, no block could tell that it is the last.
        if k.read::<u32>(finished, 1)? != [0] {
            return Err(Fault::TRAP);
        }
        // The scratch is written as on a GPU, so that races on it are reported.
        k.write(totals, &vec![total; k.grid()[0] as usize])?;
        k.write(finished, &[0_u32])?;
        k.write(out, &[result])
    });
}

fn give(
    simulator: &Simulator,
    name: &str,
    twin: impl Fn(&mut Launch<'_>) -> Result<(), Fault> + Send + Sync + 'static,
) {
    // SAFETY: each twin touches only what its kernel does.
    unsafe { simulator.register_reserved_kernel(name, twin) }
}
