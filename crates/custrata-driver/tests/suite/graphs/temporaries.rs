//! Graphs that share their scratch memory.

use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream, Temporaries};
use custrata_testkit::{Gpu, Kernels, LATE, on_both_drivers};

use super::{LEN, kind_of};

/// Sets `result` to `value` by way of a new temporary, which is slow to be read.
fn through_a_temporary(
    (kernels, stream): (&Kernels, &Stream),
    result: &mut DeviceBuffer<u32>,
    value: u32,
) -> Result<()> {
    let mut temporary = stream.alloc(result.len())?;
    stream.fill(&mut temporary, value)?;
    kernels.delay(stream, LATE)?;
    stream.copy(&temporary, result)
}

on_both_drivers!(graphs_share_temporaries_and_their_replays_take_turns);
fn graphs_share_temporaries_and_their_replays_take_turns(gpu: &Gpu) -> Result<()> {
    let (kernels, one, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut large, mut small) = (one.alloc(LEN)?, one.alloc(LEN / 2)?);
    let temporaries = Temporaries::new(&one);
    let first = temporaries.capture(|s| through_a_temporary((&kernels, s), &mut large, 1))?;
    let mut second = temporaries.capture(|s| through_a_temporary((&kernels, s), &mut small, 2))?;
    second.update(|s| through_a_temporary((&kernels, s), &mut small, 3))?;
    assert_eq!(temporaries.bytes(), LEN * size_of::<u32>());
    drop(temporaries);
    one.replay(&first)?;
    other.replay(&second)?;
    assert_eq!((one.download(&large)?, one.download(&small)?), (vec![1; LEN], vec![3; LEN / 2]));
    Ok(())
}

on_both_drivers!(branches_that_reuse_a_temporary_are_ordered);
fn branches_that_reuse_a_temporary_are_ordered(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (mut a, mut b) = (stream.alloc(LEN)?, stream.alloc(LEN)?);
    let temporaries = Temporaries::new(&stream);
    stream.replay(&temporaries.capture(|main| {
        through_a_temporary((&kernels, &main.fork()?), &mut a, 1)?;
        through_a_temporary((&kernels, main), &mut b, 2)
    })?)?;
    assert_eq!(temporaries.bytes(), LEN * size_of::<u32>());
    assert_eq!((stream.download(&a)?, stream.download(&b)?), (vec![1; LEN], vec![2; LEN]));
    Ok(())
}

on_both_drivers!(living_and_much_smaller_temporaries_get_memory_of_their_own);
fn living_and_much_smaller_temporaries_get_memory_of_their_own(gpu: &Gpu) -> Result<()> {
    let temporaries = Temporaries::new(&gpu.stream()?);
    temporaries.capture(|stream| {
        let (a, b) = (stream.zeros::<u8>(4096)?, stream.zeros::<u8>(4096)?);
        assert_ne!(a.address(), b.address());
        drop((a, b));
        stream.zeros::<u8>(256).map(drop)
    })?;
    assert_eq!(temporaries.bytes(), 2 * 4096 + 256);
    Ok(())
}

on_both_drivers!(a_shared_temporary_may_not_outlive_its_capture);
fn a_shared_temporary_may_not_outlive_its_capture(gpu: &Gpu) -> Result<()> {
    let (temporaries, mut escaped) = (Temporaries::new(&gpu.stream()?), None);
    let refused = temporaries.capture(|stream| {
        escaped = Some((stream.zeros::<u32>(LEN)?, stream.clone()));
        Ok(())
    });
    assert_eq!(kind_of(refused), ErrorKind::NotAllowed);
    assert_eq!(kind_of(escaped.unwrap().1.alloc::<u32>(LEN)), ErrorKind::NotAllowed);
    Ok(())
}
