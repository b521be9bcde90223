//! Traces, the layout, leak reports and poison.

use std::sync::Mutex;
use std::{fmt, fs};

use custrata_driver::{Device, ErrorKind, Result};
use custrata_pool::{DevicePool, SegmentState};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::{
    Gpu, MIB, Stall, child_process, child_role, in_own_process, on_both_drivers,
};
use tracing::span::{Attributes, Id, Record};

use super::{WORDS, checkerboard, filled, holds};

fn simulated_pool(report_leaks: bool) -> Result<DevicePool> {
    let context = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
    DevicePool::builder(&context).report_leaks(report_leaks).build()
}

on_both_drivers!(a_trace_has_streams_and_labels_and_one_line_an_event);
fn a_trace_has_streams_and_labels_and_one_line_an_event(gpu: &Gpu) -> Result<()> {
    let (pool, file) = (DevicePool::new(&gpu.context)?, tempfile::NamedTempFile::new()?);
    fs::write(&file, "+1 #an older and much longer trace\n".repeat(9))?;
    let (a, b) = (pool.new_stream()?, pool.labelled("a\\b\n-0 #é\u{1b}").new_stream()?);
    let older = a.alloc::<u8>(7)?;
    let recording = pool.record_trace(&file)?;
    assert_eq!(pool.record_trace(&file).unwrap_err().kind(), ErrorKind::Busy);
    let (first, second) = (a.alloc::<u8>(1024)?, b.alloc::<u32>(3)?);
    drop((older, second, first));
    recording.finish()?;
    drop(a.alloc::<u8>(5)?);
    assert_eq!(fs::read_to_string(file)?, "+1024\n+12 s1 #a\\\\b\\n-0 #é\\u{1b}\n-1 s1\n-0\n");
    Ok(())
}

#[test]
fn a_free_on_another_stream_than_the_blocks_own_names_it() -> Result<()> {
    let (pool, file) = (simulated_pool(false)?, tempfile::NamedTempFile::new()?);
    let [a, b] = [(); 2].map(|()| pool.raw_allocator(&pool.new_stream()?));
    let (a, b, recording) = (a?, b?, pool.record_trace(&file)?);
    for block in [a.allocate(1)?, b.allocate(2)?] {
        // SAFETY: it is this pool's, and no work uses it.
        unsafe { a.free(block) };
    }
    recording.finish()?;
    assert_eq!(fs::read_to_string(file)?, "+1\n+2 s1\n-0\n-1 s0\n");
    Ok(())
}

#[test]
fn a_trace_that_cannot_be_written_says_so_and_allocation_goes_on() -> Result<()> {
    let (pool, folder) = (simulated_pool(false)?, tempfile::tempdir()?);
    let error = pool.record_trace(folder.path().join("absent/file")).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("absent/file"));
    let recording = pool.record_trace("/dev/full")?;
    pool.new_stream()?.alloc::<u8>(1)?;
    assert_eq!(recording.finish().unwrap_err().kind(), ErrorKind::Io);
    Ok(())
}

#[test]
fn a_recording_replaces_an_earlier_trace_and_no_other_file() -> Result<()> {
    let (pool, file) = (simulated_pool(false)?, tempfile::NamedTempFile::new()?);
    fs::write(&file, "import torch\n")?;
    assert_eq!(pool.record_trace(&file).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(fs::read_to_string(&file)?, "import torch\n");
    fs::write(&file, "+100\n-0\n")?;
    let recording = pool.record_trace(&file)?;
    let _live = pool.new_stream()?.alloc::<u8>(7)?;
    recording.finish()?;
    assert_eq!(fs::read_to_string(&file)?, "+7\n");
    Ok(())
}

#[test]
fn the_variable_records_every_pool_and_gives_a_second_process_its_own_file() -> Result<()> {
    if let Some(role) = child_role() {
        let (first, second) = (simulated_pool(false)?, simulated_pool(false)?);
        let kept = first.new_stream()?.alloc::<u8>(role.len())?;
        if role == "outer" {
            assert!(child_process("in").output()?.status.success());
        }
        drop((kept, second.new_stream()?.alloc::<u8>(9)?));
        std::process::exit(0);
    }
    let folder = tempfile::tempdir()?;
    let mut outer = child_process("outer");
    assert!(outer.env("CUSTRATA_TRACE", folder.path().join("trace")).output()?.status.success());
    let mut files: Vec<_> = fs::read_dir(&folder)?.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let traces: Vec<_> = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    assert_eq!(traces, ["+5\n+9 s1\n-0\n-1 s1\n", "+2\n+9 s1\n-0\n-1 s1\n"]);
    Ok(())
}

#[test]
fn the_leak_report_names_what_outlives_the_pool() -> Result<()> {
    if let Some(role) = child_role() {
        let pool = simulated_pool(role == "reporting")?;
        let _freed_in_time = pool.new_stream()?.alloc::<u8>(1)?;
        std::mem::forget(pool.labelled("forgotten").new_stream()?.alloc::<u8>(3 * MIB)?);
        return Ok(());
    }
    let stderr =
        |role| child_process(role).output().map(|out| String::from_utf8(out.stderr).unwrap());
    let report = "custrata: blocks outlive their device pool: \"forgotten\" 3 MiB in 1 block\n";
    assert_eq!([stderr("reporting")?, stderr("quiet")?], [report, ""]);
    Ok(())
}

on_both_drivers!(the_layout_shows_live_free_pending_and_unmapped_addresses);
fn the_layout_shows_live_free_pending_and_unmapped_addresses(gpu: &Gpu) -> Result<()> {
    use SegmentState::{Free, Live, Pending, Unmapped};
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.labelled("x").new_stream()?;
    let [mut first, _second, gap, _last] =
        [1, 1, 2, 1].map(|mib| stream.alloc::<u8>(mib * MIB).unwrap());
    drop(gap);
    pool.trim();
    let _stall = Stall::new(&stream)?;
    stream.fill(&mut first, 0)?;
    drop(first);
    let layout = pool.layout();
    let seen: Vec<_> = layout.iter().map(|r| (r.state, r.bytes / MIB, r.label.as_str())).collect();
    let expected =
        [(Pending, 1, ""), (Live, 1, "x"), (Unmapped, 2, ""), (Live, 1, "x"), (Free, 1, "")];
    assert_eq!(seen, expected);
    assert!(
        layout.windows(2).all(|pair| pair[0].address + pair[0].bytes as u64 == pair[1].address)
    );
    Ok(())
}

on_both_drivers!(freed_memory_is_poisoned_after_its_work);
fn freed_memory_is_poisoned_after_its_work(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).poison(true).limit(12 * MIB).build()?;
    let (stream, poison) = (pool.new_stream()?, u32::from_ne_bytes([DevicePool::POISON; 4]));
    let mut kept = checkerboard(&stream)?;
    stream.copy(&filled(&stream, 6 * WORDS, 2)?.slice(..2 * WORDS)?, &mut kept[0])?;
    assert!(holds(&stream, &stream.alloc(6 * WORDS)?, poison)?);
    assert!(holds(&stream, &kept[0], 2)? && holds(&stream, &kept[1], 1)?);
    Ok(())
}

static EVENTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Keeps each event's message.
struct Listener;

impl tracing::Subscriber for Listener {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                EVENTS.lock().unwrap().push(format!("{value:?}"));
            }
        });
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn growth_trimming_and_failures_to_free_are_tracing_events() {
    in_own_process(|| {
        tracing::subscriber::set_global_default(Listener).unwrap();
        let sim = Simulator::new();
        let context = Device::new(&sim.driver(), 0).unwrap().primary_context().unwrap();
        let pool = DevicePool::new(&context).unwrap();
        pool.new_stream().unwrap().alloc::<u8>(1).unwrap();
        (0..3)
            .for_each(|skip| sim.fail_function("cuMemRelease", skip, CUresult::CUDA_ERROR_UNKNOWN));
        pool.trim();
        let expected = [
            "the device pool grew",
            "a GPU resource could not be freed",
            "the device pool was trimmed",
        ];
        assert_eq!(*EVENTS.lock().unwrap(), expected);
    });
}
