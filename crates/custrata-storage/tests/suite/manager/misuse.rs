//! What safe code can do that a manager does not expect. None of it may give wrong bytes.

use std::mem;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use custrata_driver::{
    ContextFlags, DeviceBuffer, ErrorKind, Graph, Result, Slice, SliceMut, Stream,
};
use custrata_storage::{Storable, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::{LEN, PART, Rig, assert_patterns, eventually, pattern, pattern_of, refused};

struct Row {
    elements: DeviceBuffer<u32>,
    version: u32,
    /// If set, `save` also leaves a graph here that writes the saved bytes.
    graph: Option<Arc<Mutex<Option<Graph>>>>,
}

impl Row {
    fn new(stream: &Stream, version: u32, len: usize) -> Result<Self> {
        Ok(Self { elements: stream.upload(&pattern_of(version, len))?, version, graph: None })
    }
}

impl Storable for Row {
    type Layout = u32;

    fn layout(&self) -> u32 {
        self.version
    }

    fn size(&self) -> usize {
        self.elements.len() * size_of::<u32>()
    }

    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()> {
        let mut to = bytes.cast::<u32>()?;
        if let Some(graph) = &self.graph {
            *graph.lock().unwrap() = Some(stream.capture(|s| s.copy(&self.elements, &mut to))?);
        }
        stream.copy(&self.elements, &mut to)
    }

    fn load(&version: &u32, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self> {
        let saved = bytes.cast::<u32>()?;
        let mut elements = stream.alloc(saved.len())?;
        stream.copy(&saved, &mut elements).map(|()| Self { elements, version, graph: None })
    }
}

on_both_drivers!(a_value_comes_back_as_it_was_last_written);
fn a_value_comes_back_as_it_was_last_written(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let row = rig.storage.adopt_value(Row::new(&rig.stream, 0, LEN)?)?;
    for (version, len, tier) in [(1, LEN, Tier::Host), (2, 7, Tier::Disk), (3, LEN, Tier::Pinned)] {
        *row.write(&rig.stream)? = Row::new(&rig.stream, version, len)?;
        row.evict_to(tier)?;
        let row = row.read(&rig.stream)?;
        assert_eq!(row.version, version);
        assert!(rig.stream.download(&row.elements)? == pattern_of(version, len));
    }

    *row.write(&rig.stream)? = Row::new(&rig.stream, 4, LEN + 1)?;
    assert!(refused(row.evict(), ErrorKind::InvalidInput).to_string().contains("grown"));
    assert!(rig.stream.download(&row.read(&rig.stream)?.elements)? == pattern_of(4, LEN + 1));
    Ok(())
}

on_both_drivers!(saved_bytes_that_a_graph_could_write_are_not_kept);
fn saved_bytes_that_a_graph_could_write_are_not_kept(gpu: &Gpu) -> Result<()> {
    let (rig, graph) = (Rig::new(gpu, 1)?, Some(Arc::default()));
    let row = rig.storage.adopt_value(Row { graph, ..Row::new(&rig.stream, 0, LEN)? })?;
    for tier in [Tier::Host, Tier::Pinned] {
        refused(row.evict_to(tier), ErrorKind::NotAllowed);
    }
    assert_eq!((row.tier(), rig.storage.stats().pinned.bytes), (Some(Tier::Device), 0));
    Ok(())
}

on_both_drivers!(a_cancelled_write_does_not_hide_that_scratch_was_discarded);
fn a_cancelled_write_does_not_hide_that_scratch_was_discarded(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let scratch = rig.storage.scratch(LEN)?;
    rig.increase(&scratch, 1)?;
    scratch.evict()?;
    let mut future = Box::pin(rig.storage.acquire(scratch.unique(), &rig.stream).into_future());
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    eventually(|| scratch.is_in(Tier::Device));
    drop(future);
    assert!(scratch.read(&rig.stream)?.was_discarded());
    Ok(())
}

on_both_drivers!(memory_that_the_storage_could_not_evict_is_handed_back);
fn memory_that_the_storage_could_not_evict_is_handed_back(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 64)?;
    let alien = gpu.device().new_context(ContextFlags::empty())?.new_stream()?;
    let refusal = rig.storage.adopt(alien.upload(&pattern(0))?).unwrap_err();
    assert_eq!(refusal.error().kind(), ErrorKind::ContextMismatch);
    assert!(alien.download(&refusal.into_inner())? == pattern(0));
    let refusal = rig.storage.adopt_array(alien.upload_array(&pattern(0), [LEN])?).unwrap_err();
    assert_eq!(refusal.error().kind(), ErrorKind::ContextMismatch);
    Ok(())
}

on_both_drivers!(numbers_are_not_reopened_as_other_numbers);
fn numbers_are_not_reopened_as_other_numbers(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    rig.storage.insert(&[1.0_f32])?.persist("key")?;
    let error = refused(rig.storage.open::<i32>("key"), ErrorKind::InvalidInput).to_string();
    assert!(error.contains("f32") && error.contains("i32"), "{error}");
    let bytes = rig.storage.open::<[u8; 4]>("key")?.unwrap();
    assert_eq!(*bytes.read_host()?, [1.0_f32.to_ne_bytes()]);

    rig.storage.insert(&[[1.0_f32, 2.0]])?.persist("pairs")?;
    refused(rig.storage.open::<f64>("pairs"), ErrorKind::InvalidInput);
    assert_eq!(*rig.storage.open::<[f32; 2]>("pairs")?.unwrap().read_host()?, [[1.0, 2.0]]);
    Ok(())
}

on_both_drivers!(swapped_guards_release_the_objects_that_they_lend);
fn swapped_guards_release_the_objects_that_they_lend(gpu: &Gpu) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 1)?, Rig::new(gpu, 1)?);
    let (parts, foreign) = (rig.parts(1)?, other.parts(1)?);
    let (mut own, mut theirs) = (parts[0].write(&rig.stream)?, foreign[0].write(&rig.stream)?);
    mem::swap(&mut own, &mut theirs);
    rig.kernels.increase(&rig.stream, &mut own, 1)?;
    drop(own);
    refused(parts[0].evict(), ErrorKind::Busy);
    assert_patterns(&foreign, 1)?;
    drop(theirs);
    assert_patterns(&parts, 0)
}

on_both_drivers!(closing_frees_all_that_is_not_held_and_refuses_further_use);
fn closing_frees_all_that_is_not_held_and_refuses_further_use(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [2, 1, 1])?;
    let parts = rig.parts(6)?;
    let guard = parts[0].write(&rig.stream)?;
    let _pin = parts[1].write(&rig.stream)?.pin()?;
    rig.storage.close();
    let stats = rig.storage.stats();
    let bytes = [stats.device, stats.pinned, stats.host, stats.disk].map(|tier| tier.bytes);
    assert_eq!(bytes, [2 * PART, 0, 0, 0]);
    assert!(rig.stream.download(&guard)? == pattern(0) && rig.download(&parts[1])? == pattern(1));
    refused(parts[2].read(&rig.stream), ErrorKind::ShutDown);
    refused(parts[3].read_host(), ErrorKind::ShutDown);
    refused(parts[4].persist("key"), ErrorKind::ShutDown);
    refused(rig.storage.insert(&[1]), ErrorKind::ShutDown);
    refused(rig.storage.zeros::<u8>(1), ErrorKind::ShutDown);
    refused(rig.storage.lazy::<u8>(1, |_| Ok(())), ErrorKind::ShutDown);
    Ok(())
}

on_both_drivers!(a_scan_with_extreme_settings_still_gives_every_part);
fn a_scan_with_extreme_settings_still_gives_every_part(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let parts = rig.parts(5)?;
    for [held, reserved, ahead] in [[usize::MAX, 0, 0], [0, usize::MAX, 0], [0, 0, usize::MAX]] {
        let scan = rig.storage.scan(&parts, &rig.stream).passes(2);
        let scan = scan.held_steps(held).reserved_bytes(reserved).prefetch_bytes(ahead);
        let seen = scan.map(|part| rig.stream.download(&part?)).collect::<Result<Vec<_>>>()?;
        assert!(seen == Vec::from_iter((0..10).map(|i| pattern(i % 5))));
    }
    Ok(())
}
