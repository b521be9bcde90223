//! Computes `y = a * x + y` on the GPU. Two streams share the buffers, and need no event.

use custrata_driver::{Device, Driver, Result};
use custrata_sim::Simulator;

const LEN: usize = 100_000;

fn main() -> Result<()> {
    let driver = Driver::load().unwrap_or_else(|why| {
        eprintln!("{why}\nrunning on the simulator instead\n");
        Simulator::new().driver()
    });
    let device = Device::new(&driver, 0)?;
    let context = device.primary_context()?;
    // SAFETY: it is PTX, compiled from `saxpy.cu`.
    let saxpy = unsafe { context.load_module(include_str!("saxpy.ptx")) }?.function("saxpy")?;
    let (copies, compute) = (context.new_stream()?, context.new_stream()?);

    let x = copies.upload(&(0..LEN).map(|i| i as f32).collect::<Vec<_>>())?;
    let mut y = copies.upload(&vec![1.0_f32; LEN])?;
    // SAFETY: the kernel reads `LEN` floats of `x` and `y`, and writes only those of `y`.
    unsafe { compute.launch(&saxpy, LEN, (2.0_f32, &x, &mut y, LEN)) }?;
    let y = copies.download(&y)?;

    assert!(y.iter().enumerate().all(|(i, &y)| y == 2.0 * i as f32 + 1.0));
    println!("{} computed {LEN} values: {:?}...", device.info()?.name, &y[..4]);
    Ok(())
}
