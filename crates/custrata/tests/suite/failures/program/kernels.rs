//! The twins of the kernels of `kernels.cu`.

use custrata::sim::Simulator;

pub const PTX: &str = include_str!("kernels.ptx");

pub fn register(sim: &Simulator) {
    custrata::sim::register_builtins(sim);
    custrata_testkit::kernels::register(sim);
    sim.register_kernel("count", |k| {
        let counter = k.global("counter")?;
        k.update::<u32>(counter, 1, |counter| counter[0] += 1)
    });
    sim.register_kernel("double_texel", |k| {
        let (from, to) = (k.arg(0)?, k.arg(1)?);
        let [texel, ..] = k.sample::<u32>(from, &[0.5, 0.5])?;
        k.surface_write(to, &[0, 0], 2 * texel)
    });
    for route in ["argument", "constant", "global"] {
        sim.register_kernel(&format!("first_word_{route}"), move |k| {
            let state = match route {
                "argument" => k.arg::<[u32; 128]>(0)?.to_vec(),
                "constant" => k.global("custrata_state").and_then(|at| k.read(at, 1))?,
                _ => k.arg(0).and_then(|at| k.read(at, 1))?,
            };
            let out = k.arg(k.arg_count() - 1)?;
            k.write(out, &state[..1])
        });
    }
}
