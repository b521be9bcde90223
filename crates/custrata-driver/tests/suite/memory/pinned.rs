//! Pinned memory with flags, and registered memory.

use std::sync::mpsc;

use custrata_driver::sys::{CUdevice_attribute as Attribute, CUresult};
use custrata_driver::{ErrorKind, MemoryKind, PinnedFlags, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers, simulate};

use super::{is_dropped, kind_of, lacking, sim};

/// 64 KiB, which is whole pages everywhere.
const WORDS: usize = 16 << 10;

/// Page-aligned values within a vector.
struct Pages {
    values: Vec<u32>,
    range: std::ops::Range<usize>,
    _alive: mpsc::Sender<()>,
}

impl Pages {
    fn of(value: u32) -> (Self, mpsc::Receiver<()>) {
        let (values, (_alive, watch)) = (vec![value; 2 * WORDS], mpsc::channel());
        let start = values.as_ptr().align_offset(4 * WORDS);
        (Self { values, range: start..start + WORDS, _alive }, watch)
    }
}

impl AsMut<[u32]> for Pages {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.values[self.range.clone()]
    }
}

on_both_drivers!(the_driver_gets_the_flags);
fn the_driver_gets_the_flags(gpu: &Gpu) -> Result<()> {
    let mut reported = Vec::new();
    for flags in (0..8).map(PinnedFlags::from_bits_truncate) {
        // Too large to share one of the driver's blocks with an allocation of other flags.
        let mut pinned = gpu.context.alloc_pinned_with::<u8>(4 * MIB, flags)?;
        let (start, mut seen) = (pinned.write()?.as_mut_ptr().cast(), 0);
        // SAFETY: the memory is pinned, and the pointer is to a live local.
        gpu.context.call(|driver| unsafe { driver.cuMemHostGetFlags(&raw mut seen, start) })?;
        reported.push((flags, PinnedFlags::from_bits_truncate(seen)));
    }
    let kept = |&(asked, seen): &(PinnedFlags, PinnedFlags)| {
        seen.contains(asked) && !(seen - asked).contains(PinnedFlags::WRITE_COMBINED)
    };
    assert!(reported.iter().all(kept), "asked for and reported: {reported:?}");
    Ok(())
}

fn is_zeroed_and_usable(gpu: &Gpu, always: PinnedFlags) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    for flags in (0..4).map(|bits| PinnedFlags::from_bits_truncate(bits) | always) {
        let mut pinned = gpu.context.alloc_pinned_with::<u32>(100, flags)?;
        assert_eq!(*pinned.read()?, [0; 100], "{flags:?}");
        pinned.write()?.fill(5);
        let mut device = stream.alloc(100)?;
        stream.copy(&pinned, &mut device)?;
        assert_eq!(stream.download(&device)?, [5; 100], "{flags:?}");
        if flags.contains(PinnedFlags::MAPPED) {
            let (front, mut back) = pinned.into_split(50)?;
            kernels.increase(&stream, &mut back.slice_mut(49..)?, 1)?;
            assert_eq!((front.read()?[49], &back.read()?[48..]), (5, &[5, 6][..]), "{flags:?}");
        }
    }
    Ok(())
}

on_both_drivers!(cached_pinned_memory_is_zeroed_and_usable);
fn cached_pinned_memory_is_zeroed_and_usable(gpu: &Gpu) -> Result<()> {
    is_zeroed_and_usable(gpu, PinnedFlags::empty())
}

on_both_drivers!(write_combined_memory_is_zeroed_and_usable);
fn write_combined_memory_is_zeroed_and_usable(gpu: &Gpu) -> Result<()> {
    is_zeroed_and_usable(gpu, PinnedFlags::WRITE_COMBINED)
}

on_both_drivers!(only_portable_memory_serves_other_contexts);
fn only_portable_memory_serves_other_contexts(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let (stream, kernels) = (second.new_stream()?, custrata_testkit::Kernels::load(&second)?);
    let mut own = gpu.context.alloc_pinned_with::<u32>(4, PinnedFlags::MAPPED)?;
    assert_eq!(kind_of(kernels.increase(&stream, &mut own, 1)), ErrorKind::ContextMismatch);
    let mut portable = gpu.context.alloc_pinned_with::<u32>(4, PinnedFlags::default())?;
    let mut registered = gpu.context.register_host(Pages::of(1).0)?;
    kernels.increase(&stream, &mut portable, 1)?;
    kernels.increase(&stream, &mut registered, 1)?;
    assert_eq!((portable.read()?[3], registered.read()?[3]), (1, 2));
    Ok(())
}

on_both_drivers!(registered_memory_is_used_in_place);
fn registered_memory_is_used_in_place(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, (mut pages, _)) = (gpu.kernels()?, gpu.stream()?, Pages::of(4));
    let start = pages.as_mut().as_ptr();
    let mut buffer = gpu.context.register_host(pages)?;
    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut buffer.slice_mut(1..)?, 2)?;
    let view = buffer.read()?;
    assert_eq!((view.as_ptr(), view.len(), view[0], view[WORDS - 1]), (start, WORDS, 4, 6));
    let info = gpu.context.pointer_info(start.addr() as u64)?.expect("pinned memory");
    assert_eq!((info.kind, info.device_address), (MemoryKind::Pinned, Some(buffer.address())));
    Ok(())
}

#[test]
fn kernels_get_the_device_address_where_it_differs() {
    let same = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    simulate(lacking(same), |gpu| {
        let buffer = gpu.context.register_host(Pages::of(0).0)?;
        assert_ne!(buffer.address(), buffer.read()?.as_ptr().addr() as u64);
        registered_memory_is_used_in_place(gpu)
    });
}

on_both_drivers!(registered_memory_is_dropped_after_its_work);
fn registered_memory_is_dropped_after_its_work(gpu: &Gpu) -> Result<()> {
    let (stream, (pages, watch)) = (gpu.stream()?, Pages::of(9));
    let (buffer, mut device) = (gpu.context.register_host(pages)?, stream.alloc(WORDS)?);
    let stall = Stall::new(&stream)?;
    stream.copy(&buffer, &mut device)?;
    drop(buffer);
    assert_eq!(watch.recv_timeout(LATE), Err(mpsc::RecvTimeoutError::Timeout));
    drop(stall);
    gpu.device().wait_for_cleanup();
    assert!(is_dropped(&watch));
    assert_eq!(stream.download(&device)?, [9; WORDS]);
    Ok(())
}

on_both_drivers!(parts_of_pages_are_refused_and_handed_back);
fn parts_of_pages_are_refused_and_handed_back(gpu: &Gpu) -> Result<()> {
    for (late, short) in [(1, 0), (0, 1)] {
        let (mut pages, _) = Pages::of(3);
        pages.range = pages.range.start + late..pages.range.end + late - short;
        let refused = gpu.context.register_host(pages).unwrap_err();
        assert_eq!(refused.error().kind(), ErrorKind::InvalidInput);
        assert!(refused.to_string().contains("whole pages"), "{refused}");
        assert_eq!(refused.into_inner().values, [3; 2 * WORDS]);
    }
    Ok(())
}

#[test]
fn a_failed_registration_leaves_the_pages_unpinned() {
    simulate(Simulator::builder(), |gpu| {
        sim(gpu).fail_function("cuMemHostGetDevicePointer", 0, CUresult::CUDA_ERROR_UNKNOWN);
        let pages = gpu.context.register_host(Pages::of(1).0).unwrap_err().into_inner();
        assert_eq!(gpu.context.register_host(pages)?.read()?[0], 1);
        sim(gpu).fail_function("cuMemHostGetDevicePointer", 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert!(gpu.context.alloc_pinned_with::<u8>(1, PinnedFlags::all()).is_err());
        Ok(())
    });
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED), |gpu| {
        assert_eq!(kind_of(gpu.context.register_host(Pages::of(1).0)), ErrorKind::Unsupported);
        Ok(())
    });
}
