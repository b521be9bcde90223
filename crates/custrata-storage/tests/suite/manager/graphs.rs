//! Objects that graphs have captured.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use custrata_driver::{ErrorKind, Graph, Result};
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::futures::drive;
use super::{LEN, Rig, assert_patterns, pattern, refused};

impl Rig {
    /// A graph that adds 1.
    pub(super) fn capture_increase(&self, part: &Stored<u32>) -> Result<Graph> {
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

on_both_drivers!(host_readers_beside_replays_see_whole_and_recent_values);
fn host_readers_beside_replays_see_whole_and_recent_values(gpu: &Gpu) -> Result<()> {
    const REPLAYS: u32 = 40;
    let (rig, replayed) = (Rig::tiered(gpu, [2, 1, 1])?, AtomicU32::new(0));
    let parts = rig.parts(3)?;
    let graph = rig.capture_increase(&parts[0])?;
    let read = || loop {
        let least = replayed.load(Ordering::SeqCst);
        let elements = parts[0].read_host()?;
        let first = elements[0];
        thread::yield_now();
        assert!(first >= least && *elements == pattern(first), "{first} after {least} replays");
        if least == REPLAYS {
            return Result::<()>::Ok(());
        }
    };
    thread::scope(|scope| {
        let readers = [scope.spawn(read), scope.spawn(read)];
        let outcome = (1..=REPLAYS).try_for_each(|count| {
            rig.stream.replay(&graph)?;
            replayed.store(count, Ordering::SeqCst);
            rig.increase(&parts[1 + count as usize % 2], 0)
        });
        replayed.store(REPLAYS, Ordering::SeqCst);
        readers.into_iter().try_for_each(|reader| reader.join().unwrap()).and(outcome)
    })
}
