//! Stream counts, the records of resources, and pooled events. The simulator reports a missed wait
//! as a race.

use std::sync::Arc;

use custrata_driver::plumbing::{Access, Pending};
use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream};

use crate::harness::{Gpu, model, race};

fn streams<const N: usize>(gpu: &Gpu) -> [Stream; N] {
    std::array::from_fn(|_| gpu.context.new_stream().unwrap())
}

fn filled(stream: &Stream, value: u32) -> Result<DeviceBuffer<u32>> {
    let mut buffer = stream.alloc(1)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

#[test]
fn an_event_covers_the_count_that_it_is_recorded_for() {
    model(2, |gpu| {
        let [busy, other] = streams(gpu);
        let (earlier, mut later) = (filled(&busy, 1)?, busy.alloc::<u32>(1)?);
        let (mut copy, follower, writer) = (other.alloc(1)?, other.clone(), busy.clone());
        let (_, (_earlier, mut copy)) = race(
            || writer.fill(&mut later, 2),
            move || follower.copy(&earlier, &mut copy).map(|()| (earlier, copy)),
        )?;
        other.copy(&later, &mut copy)?;
        assert_eq!(other.download(&copy)?, [2]);
        Ok(())
    });
}

#[test]
fn a_synchronize_vouches_only_for_the_work_before_it() {
    model(2, |gpu| {
        let [busy, other] = streams(gpu);
        let (mut buffer, waiter) = (busy.alloc::<u32>(1)?, busy.clone());
        race(|| busy.fill(&mut buffer, 2), move || waiter.synchronize().and(waiter.is_idle()))?;
        assert_eq!(other.download(&buffer)?, [2]);
        Ok(())
    });
}

#[test]
fn a_write_waits_for_reads_that_two_threads_recorded_at_once() {
    model(1, |gpu| {
        let [owner, other, writer] = streams(gpu);
        let source = Arc::new(filled(&owner, 1)?);
        let (mut own, mut others_copy, shared) = (owner.alloc(1)?, other.alloc(1)?, source.clone());
        let ((), others_copy) = race(
            || owner.copy(&*source, &mut own),
            move || other.copy(&*shared, &mut others_copy).map(|()| others_copy),
        )?;
        writer.fill(&mut Arc::into_inner(source).unwrap(), 2)?;
        assert_eq!([writer.download(&own)?, writer.download(&others_copy)?], [[1], [1]]);
        Ok(())
    });
}

#[test]
fn two_threads_on_one_stream_leave_its_latest_use_on_record() {
    model(2, |gpu| {
        let [stream] = streams(gpu);
        let source = Arc::new(filled(&stream, 1)?);
        let (twin, shared) = (stream.clone(), source.clone());
        race(|| stream.with_raw(&*source, drop), move || twin.with_raw(&*shared, drop))?;
        let uses = source.resource().conflicts(Access::Write);
        assert_eq!(uses.points()[0].count(), stream.timeline().submitted());
        Ok(())
    });
}

#[test]
fn a_recycled_event_stands_for_one_stream_at_a_time() {
    model(1, |gpu| {
        let [one, other, reader] = streams(gpu);
        let refill = |stream: Stream, mut buffer: DeviceBuffer<u32>| {
            stream.timeline().last_point().wait()?;
            stream.fill(&mut buffer, 2)?;
            stream.timeline().last_point().record_event().map(|()| buffer)
        };
        let (first, second) = (filled(&one, 1)?, filled(&other, 1)?);
        [&one, &other]
            .iter()
            .try_for_each(|stream| stream.timeline().last_point().record_event())?;
        let (first, second) = race(|| refill(one, first), move || refill(other, second))?;
        assert_eq!([reader.download(&first)?, reader.download(&second)?], [[2], [2]]);
        assert_eq!(gpu.sim.calls_to("cuEventCreate"), 2);
        Ok(())
    });
}

#[test]
fn only_the_submitter_records_a_borrowed_streams_event() {
    model(2, |gpu| {
        let [lender] = streams(gpu);
        // SAFETY: the lender outlives the borrowed stream.
        let borrowed = unsafe { gpu.context.borrow_stream(lender.with_raw((), |raw| raw)?) }?;
        let (mut buffer, timeline) = (lender.alloc::<u32>(1)?, borrowed.timeline().clone());
        let records = gpu.sim.calls_to("cuEventRecord");
        race(
            || borrowed.fill(&mut buffer, 1),
            move || Pending::from(timeline.last_point()).wait(),
        )?;
        assert_eq!(gpu.sim.calls_to("cuEventRecord"), records + 1);
        assert_eq!(lender.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn a_replay_is_refused_or_awaited_by_a_host_view() {
    model(2, |gpu| {
        let [stream] = streams(gpu);
        let mut shown = gpu.context.alloc_pinned::<u32>(1)?;
        shown.write()?[0] = 1;
        let graph = Arc::new(stream.capture(|stream| stream.fill(&mut shown, 2))?);
        let (replayer, replayed) = (stream.clone(), graph.clone());
        let (view, replay) = race(|| shown.read(), move || Ok(replayer.replay(&replayed)))?;
        let seen = view[0];
        stream.synchronize()?;
        let expected = replay
            .map_or_else(|error| (error.kind() == ErrorKind::Busy).then_some(1), |()| Some(2));
        assert_eq!([Some(seen), Some(view[0])], [expected; 2]);
        Ok(())
    });
}

#[test]
fn a_replay_and_a_copy_from_two_threads_are_ordered() {
    model(2, |gpu| {
        let [replayer, copier] = streams(gpu);
        let (mut shared, mut copy) = (filled(&replayer, 1)?, copier.alloc(1)?);
        let graph = replayer.capture(|stream| stream.fill(&mut shared, 2))?;
        let _graph = race(
            || copier.copy(&shared, &mut copy),
            move || replayer.replay(&graph).map(|()| graph),
        )?;
        assert!(matches!(copier.download(&copy)?[..], [1 | 2]));
        assert_eq!(copier.download(&shared)?, [2]);
        Ok(())
    });
}
