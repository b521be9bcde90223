//! Objects that graphs have captured.

use custrata_driver::{ErrorKind, Graph, Result};
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::futures::drive;
use super::{LEN, Rig, assert_patterns, pattern, refused};

impl Rig {
    /// A graph that adds 1.
    fn capture_increase(&self, part: &Stored<u32>) -> Result<Graph> {
        self.stream.capture(|stream| self.kernels.increase(stream, &mut part.write(stream)?, 1))
    }
}

on_both_drivers!(a_graph_keeps_what_it_captured_resident);
fn a_graph_keeps_what_it_captured_resident(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let parts = rig.parts(6)?;
    let graph = rig.capture_increase(&parts[0])?;
    for _ in 0..3 {
        parts[1..].iter().try_for_each(|part| rig.increase(part, 1))?;
        rig.stream.replay(&graph)?;
    }
    refused(parts[0].evict(), ErrorKind::Busy);
    refused(parts[0].write_host(), ErrorKind::Busy);

    let pair = rig.storage.acquire([parts[1].shared(), parts[2].shared()], &rig.stream);
    drive(pair, || {
        await_a_waiter(&rig.storage);
        drop(graph);
    })?;
    assert!(!parts[0].is_in(Tier::Device));
    assert_patterns(&parts, 3)
}

on_both_drivers!(a_replay_puts_the_lower_copies_out_of_date);
fn a_replay_puts_the_lower_copies_out_of_date(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let parts = rig.parts(2)?;
    let graph = rig.capture_increase(&parts[0])?;
    parts[0].persist("key")?;
    for replays in 1..=2 {
        rig.stream.replay(&graph)?;
        assert!(*parts[0].read_host()? == pattern(replays));
    }

    let before = parts[0].read_host()?;
    rig.stream.replay(&graph)?;
    refused(rig.storage.acquire_on_host(parts[0].shared()).try_now(), ErrorKind::Busy);
    assert!(*before == pattern(2) && rig.download(&parts[0])? == pattern(3));
    drop(before);
    parts[0].flush()?;
    assert!(*rig.storage.open::<u32>("key")?.unwrap().read_host()? == pattern(3));

    rig.stream.replay(&graph)?;
    drop(graph);
    rig.download(&parts[1])?;
    assert!(rig.download(&parts[0])? == pattern(4));
    Ok(())
}

on_both_drivers!(a_graph_outlives_the_object_and_the_storage);
fn a_graph_outlives_the_object_and_the_storage(gpu: &Gpu) -> Result<()> {
    let (rig, stream) = (Rig::new(gpu, 1)?, gpu.stream()?);
    let (parts, mut copy) = (rig.parts(2)?, stream.alloc(LEN)?);
    let graph = stream.capture(|stream| stream.copy(&parts[1].read(stream)?, &mut copy))?;
    refused(parts[0].read(&stream), ErrorKind::OutOfMemory);
    drop((parts, rig));
    stream.replay(&graph)?;
    assert!(stream.download(&copy)? == pattern(1));
    Ok(())
}
