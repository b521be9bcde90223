//! Scratch and lazy objects, arrays, and users' own kinds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use custrata_driver::{DeviceBuffer, Error, ErrorKind, Result, Slice, SliceMut, Stream};
use custrata_storage::{Storable, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::{LEN, PART, Rig, loading, pattern, pattern_of, refused};

on_both_drivers!(scratch_is_discarded_instead_of_saved_and_says_so);
fn scratch_is_discarded_instead_of_saved_and_says_so(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (scratch, other) = (rig.storage.scratch(LEN)?, rig.storage.zeros(LEN)?);
    rig.increase(&scratch, 3)?;
    assert!(!scratch.read(&rig.stream)?.was_discarded());
    assert!(rig.download(&scratch)? == [3; LEN]);

    rig.download(&other)?;
    assert_eq!((scratch.tier(), rig.storage.stats().device.bytes_out), (None, 0));
    assert!(scratch.read_host()?.was_discarded() && rig.download(&scratch)? == [0; LEN]);
    assert!(scratch.write(&rig.stream)?.was_discarded());
    assert!(!scratch.write(&rig.stream)?.was_discarded());
    refused(scratch.persist("key"), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(a_lazy_object_is_rebuilt_until_it_is_written);
fn a_lazy_object_is_rebuilt_until_it_is_written(gpu: &Gpu) -> Result<()> {
    for host_parts in [1, 0] {
        let (rig, loads) = (Rig::tiered(gpu, [1, host_parts, 0])?, Arc::new(AtomicU32::new(0)));
        let counter = loads.clone();
        let lazy = rig.storage.lazy(LEN, move |elements| {
            counter.fetch_add(1, Ordering::Relaxed);
            loading(pattern(4))(elements)
        })?;
        let other = rig.storage.lazy(LEN, loading(pattern(0)))?;
        for round in 1..=2 {
            assert!(rig.download(&lazy)? == pattern(4) && rig.download(&lazy)? == pattern(4));
            rig.download(&other)?;
            assert_eq!((lazy.tier(), loads.load(Ordering::Relaxed)), (None, round));
        }
        rig.increase(&lazy, 1)?;
        rig.download(&other)?;
        assert!(rig.download(&lazy)? == pattern(5));
        assert_eq!(loads.load(Ordering::Relaxed), 3);
    }
    Ok(())
}

on_both_drivers!(a_loader_that_fails_panics_or_acquires_gives_an_error_and_can_be_tried_again);
fn a_loader_that_fails_panics_or_acquires_gives_an_error_and_can_be_tried_again(
    gpu: &Gpu,
) -> Result<()> {
    let (rig, tries) = (Rig::new(gpu, 1)?, AtomicU32::new(0));
    let inner = rig.storage.insert(&[1])?;
    let lazy =
        rig.storage.lazy(LEN, move |elements| match tries.fetch_add(1, Ordering::Relaxed) {
            0 => Err(Error::new(ErrorKind::NotFound, "no such row")),
            1 => panic!("a bad row"),
            2 => inner.read_host().map(drop),
            _ => loading(vec![9; LEN])(elements),
        })?;
    refused(lazy.read(&rig.stream), ErrorKind::NotFound);
    assert!(refused(lazy.read_host(), ErrorKind::Other).to_string().contains("a bad row"));
    refused(lazy.read(&rig.stream), ErrorKind::NotAllowed);
    assert!(rig.download(&lazy)? == [9; LEN]);
    drop(lazy);
    let stats = rig.storage.stats();
    assert_eq!((stats.objects, stats.device.bytes, stats.pinned.bytes), (0, 0, 0));
    Ok(())
}

on_both_drivers!(a_fill_that_fails_stores_nothing);
fn a_fill_that_fails_stores_nothing(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let failed = rig.storage.insert_with(LEN, |_: &mut [u32]| Err(Error::new(ErrorKind::Io, "no")));
    refused(failed, ErrorKind::Io);
    assert_eq!((rig.storage.stats().objects, rig.storage.stats().pinned.bytes), (0, 0));
    Ok(())
}

on_both_drivers!(an_array_counts_at_its_padded_size_and_survives_every_tier);
fn an_array_counts_at_its_padded_size_and_survives_every_tier(gpu: &Gpu) -> Result<()> {
    let (rig, texels) = (Rig::with(gpu, |builder| builder)?, pattern_of(1, 33 * 7));
    let stored = rig.storage.adopt_array(rig.stream.upload_array(&texels, [33, 7])?)?;
    assert!(stored.bytes() > size_of_val(&*texels));
    assert_eq!(rig.storage.stats().device.bytes, stored.bytes());
    for (first, tier) in (1..).zip([Tier::Pinned, Tier::Host, Tier::Disk]) {
        stored.evict_to(tier)?;
        assert_eq!((stored.tier(), rig.storage.stats().device.bytes), (Some(tier), 0));
        assert!(
            rig.stream.download_array(&stored.read(&rig.stream)?)? == pattern_of(first, 33 * 7)
        );
        let next = rig.stream.upload(&pattern_of(first + 1, 33 * 7))?;
        rig.stream.copy_to_array(&next, &mut stored.write(&rig.stream)?)?;
    }
    assert_eq!(rig.storage.stats().pinned.peak_bytes, size_of_val(&*texels));
    Ok(())
}

/// Two buffers that are stored as one object.
#[derive(Debug)]
struct Pair {
    halves: [DeviceBuffer<u32>; 2],
    can_save: bool,
}

impl Pair {
    fn new(stream: &Stream, first: u32) -> Result<Self> {
        let half = |first| stream.upload(&pattern_of(first, LEN / 2));
        Ok(Self { halves: [half(first)?, half(first + 1)?], can_save: true })
    }
}

impl Storable for Pair {
    type Layout = usize;

    fn layout(&self) -> usize {
        self.halves[0].len()
    }

    fn size(&self) -> usize {
        self.halves.iter().map(|half| half.len() * size_of::<u32>()).sum()
    }

    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()> {
        assert!(self.can_save, "this pair cannot be saved");
        let mut elements = bytes.cast::<u32>()?;
        let (mut first, mut second) = elements.split_at_mut(self.layout())?;
        stream.copy(&self.halves[0], &mut first).and(stream.copy(&self.halves[1], &mut second))
    }

    fn load(&middle: &usize, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self> {
        let elements = bytes.cast::<u32>()?;
        let half = |saved: Slice<u32>| {
            let mut buffer = stream.alloc(saved.len())?;
            stream.copy(&saved, &mut buffer).map(|()| buffer)
        };
        Ok(Self {
            halves: [half(elements.slice(..middle)?)?, half(elements.slice(middle..)?)?],
            can_save: true,
        })
    }
}

on_both_drivers!(a_users_own_kind_is_scanned_through_all_tiers);
fn a_users_own_kind_is_scanned_through_all_tiers(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [3, 1, 1])?;
    let store = |i| Ok(rig.storage.adopt_value(Pair::new(&rig.stream, i)?)?);
    let pairs = (0..8).map(store).collect::<Result<Vec<_>>>()?;
    for pair in rig.storage.scan_mut(&pairs, &rig.stream).passes(2) {
        rig.kernels.increase(&rig.stream, &mut pair?.halves[1], 10)?;
    }
    for (i, pair) in (0..).zip(&pairs) {
        let pair = pair.read(&rig.stream)?;
        assert!(rig.stream.download(&pair.halves[0])? == pattern_of(i, LEN / 2));
        assert!(rig.stream.download(&pair.halves[1])? == pattern_of(i + 21, LEN / 2));
    }
    rig.assert_within_budgets();
    Ok(())
}

on_both_drivers!(a_value_that_cannot_be_saved_stays_and_another_goes);
fn a_value_that_cannot_be_saved_stays_and_another_goes(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let stubborn =
        rig.storage.adopt_value(Pair { can_save: false, ..Pair::new(&rig.stream, 0)? })?;
    stubborn.set_priority(custrata_storage::Priority::Low);
    rig.parts(3)?.iter().try_for_each(|part| rig.increase(part, 1))?;
    refused(stubborn.evict(), ErrorKind::Other);
    assert_eq!((stubborn.tier(), rig.storage.stats().pinned.bytes), (Some(Tier::Device), 0));

    stubborn.write(&rig.stream)?.can_save = true;
    stubborn.evict()?;
    assert_eq!(rig.storage.stats().pinned.bytes, PART);
    Ok(())
}
