//! Modules, linking and launches.

use custrata::{
    CachePreference, Function, Indirect, JitOptions, KIB, LaunchConfig, Result, TensorElement,
    TensorLayout, TensorMap,
};

use super::{Fixture, kernels};

pub fn modules(fixture: &Fixture) -> Result<()> {
    let (context, stream) = (&fixture.context, ok!(fixture.stream()));
    // SAFETY: it is PTX.
    let linked = ok!(unsafe { context.link([("kernels.ptx", kernels::PTX)], &JitOptions::new()) });
    let module = ok!(linked.load(context));
    let (count, mut counter) =
        (ok!(module.function("count")), ok!(module.global::<u32>("counter")));
    // SAFETY: the module keeps the function alive.
    let theirs = ok!(unsafe { Function::from_raw(context, count.as_raw(), module.clone()) });
    assert_eq!((theirs.name(), theirs.parameter_sizes()), ("count", Some(&[][..])));
    for function in [&count, &theirs] {
        // SAFETY: the kernel writes `counter`.
        ok!(unsafe { stream.launch(function, LaunchConfig::new(1, 1), Indirect(&mut counter)) });
    }
    assert_eq!(ok!(stream.download(&counter)), [9]);
    Ok(())
}

pub fn launches(fixture: &Fixture) -> Result<()> {
    // SAFETY: it is PTX.
    let module = ok!(unsafe { fixture.context.load_module(custrata_testkit::kernels::PTX) });
    let (increase, stream) = (ok!(module.function("increase")), ok!(fixture.stream()));
    ok!(increase.set_cache_preference(CachePreference::Shared));
    assert!(ok!(increase.blocks_per_sm(32, 0)) > 0);
    let (plain, mut values) = (LaunchConfig::new(2, 32), ok!(stream.zeros::<u32>(64)));
    let is_hopper =
        fixture.injector.paused(|| fixture.device().info())?.compute_capability.major() >= 9;
    let special = if is_hopper { plain.cluster(2) } else { plain };
    assert!(ok!(increase.resident_blocks(special)) >= 2);
    for config in [plain, plain.shared_bytes(64 * KIB), plain.cooperative(), special] {
        // SAFETY: the kernel touches 64 values.
        ok!(unsafe { stream.launch(&increase, config, (&mut values, 64_usize, 1)) });
    }
    assert_eq!(ok!(stream.download(&values)), [4; 64]);
    if is_hopper {
        ok!(TensorMap::new(values.slice(..)?, &TensorLayout::new(TensorElement::U32, [64], [4])));
    }
    Ok(())
}
