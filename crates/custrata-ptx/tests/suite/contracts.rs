//! What a launch declares is all that its kernel may touch, as PTX and as a closure.

use custrata_driver::{DeviceBuffer, Function, Indirect, LaunchConfig, Result, Stream, View};
use custrata_sim::{Simulator, ViolationKind};

use crate::load;
use crate::mistakes::{PTX, gpu};

/// Runs a test body with the kernel `copy`, which moves 64 words, and checks what is reported.
fn check(
    expected: Option<(ViolationKind, &str)>,
    body: impl Fn(&Stream, &Function, DeviceBuffer<u32>) -> Result<()>,
) -> Result<()> {
    for has_closure in [false, true] {
        let (gpu, sim) = gpu(Simulator::builder());
        if has_closure {
            sim.register_kernel("copy", |k| {
                let (from, to) = (k.arg(0)?, k.arg(1)?);
                k.read::<u32>(from, 64).and_then(|words| k.write(to, &words))
            });
        }
        let (stream, copy) = load(&gpu, PTX, "copy")?;
        body(&stream, &copy, stream.zeros(256)?)?;
        stream.synchronize()?;
        let found = sim.take_violations();
        match (expected, &found[..]) {
            (None, []) => {}
            (Some((kind, words)), [it]) if it.kind() == kind && it.to_string().contains(words) => {}
            _ => panic!("expected {expected:?}, found {found:#?}; closure: {has_closure}"),
        }
    }
    Ok(())
}

fn launch<'a, M>(
    stream: &Stream,
    copy: &'a Function,
    arguments: impl custrata_driver::Arg<'a, M>,
) -> Result<()> {
    // SAFETY: the simulator checks every access.
    unsafe { stream.launch(copy, LaunchConfig::new(2, 32), arguments) }
}

#[test]
fn writing_what_was_passed_for_reading_is_reported() -> Result<()> {
    let read_only = Some((ViolationKind::BrokenContract, "read-only"));
    check(read_only, |stream, copy, all| {
        launch(stream, copy, (all.slice(..64)?, all.slice(64..128)?))
    })?;
    check(read_only, |stream, copy, all| {
        let graph = stream
            .capture(|stream| launch(stream, copy, (all.slice(..64)?, all.slice(64..128)?)))?;
        stream.replay(&graph).and_then(|()| stream.synchronize())
    })
}

#[test]
fn a_buffer_that_is_reached_by_address_must_be_declared() -> Result<()> {
    check(Some((ViolationKind::BrokenContract, "Indirect")), |stream, copy, all| {
        launch(stream, copy, (all.as_slice().address(), &mut stream.alloc::<u32>(64)?))
            .and_then(|()| stream.synchronize())
    })?;
    check(None, |stream, copy, all| {
        launch(
            stream,
            copy,
            (all.as_slice().address(), &mut stream.alloc::<u32>(64)?, Indirect(&all)),
        )
    })
}

#[test]
fn an_overrun_into_a_neighbour_is_reported_even_if_that_is_declared() -> Result<()> {
    let overrun = Some((ViolationKind::BrokenContract, "buffer"));
    check(overrun, |stream, copy, mut all| {
        launch(stream, copy, (&stream.zeros::<u32>(64)?, all.slice_mut(..63)?))
    })?;
    check(overrun, |stream, copy, mut all| {
        let (short, neighbour) = all.split_at_mut(63)?;
        launch(stream, copy, (&stream.zeros::<u32>(64)?, short, Indirect(neighbour)))
    })
}

#[test]
fn reading_unwritten_global_memory_is_reported() -> Result<()> {
    check(Some((ViolationKind::UnwrittenRead, "reads")), |stream, copy, mut all| {
        let mut from = stream.alloc::<u32>(64)?;
        stream.fill(&mut from.slice_mut(..63)?, 1)?;
        launch(stream, copy, (&from, &mut all))
    })
}

#[test]
fn a_variable_of_the_module_need_not_be_declared_by_a_closure() -> Result<()> {
    let (gpu, sim) = gpu(Simulator::builder());
    sim.register_kernel("copy", |k| {
        let (from, to, cluster) = (k.global("constants")?, k.arg(1)?, k.cluster());
        k.read::<u32>(from, 1).and_then(|words| k.write(to, &[words[0], cluster[0]]))
    });
    let (stream, copy) = load(&gpu, PTX, "copy")?;
    let mut words = stream.upload(&[7_u32; 2])?;
    launch(&stream, &copy, (0_u64, &mut words))?;
    assert_eq!((stream.download(&words)?, sim.take_violations()), (vec![0, 1], vec![]));
    Ok(())
}
