//! Every request gets its turn, and no program deadlocks for that.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result};
use custrata_storage::Stored;
use custrata_testkit::{Gpu, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::futures::{drive, drive_slowly};
use super::{LEN, Rig, eventually, pattern};

const LONG: Duration = Duration::from_secs(20);

/// Runs `request` once threads have begun to repeat `crowd`, each with its own number.
fn among<R>(
    threads: u64,
    crowd: impl Fn(u64) -> Result<()> + Sync,
    request: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let (stop, (started, has_started)) = (&AtomicBool::new(false), mpsc::channel());
    thread::scope(|scope| {
        let repeat = |thread| {
            let (started, crowd) = (started.clone(), &crowd);
            scope.spawn(move || {
                let first = crowd(thread);
                started.send(()).unwrap();
                first?;
                std::iter::repeat(thread)
                    .take_while(|_| !stop.load(Ordering::Relaxed))
                    .try_for_each(crowd)
            })
        };
        let crowd = Vec::from_iter((0..threads).map(repeat));
        crowd.iter().for_each(|_| has_started.recv().unwrap());
        let outcome = request();
        stop.store(true, Ordering::Relaxed);
        crowd.into_iter().try_for_each(|thread| thread.join().unwrap()).and(outcome)
    })
}

on_both_drivers!(a_writer_gets_its_turn_among_readers_however_long_they_hold);
fn a_writer_gets_its_turn_among_readers_however_long_they_hold(gpu: &Gpu) -> Result<()> {
    for (readers, millis) in [(32, 2), (3, 70)] {
        let rig = Rig::new(gpu, 1)?;
        let part = rig.storage.insert(&pattern(0))?;
        let read = |i| {
            part.read_host()
                .map(|_held| thread::sleep(Duration::from_micros(millis * (1000 + 137 * i))))
        };
        let write = || rig.storage.acquire_on_host(part.unique());
        among(readers, read, || {
            drop(write().wait_timeout(LONG)?);
            drive(write(), || {}).map(drop)
        })?;
    }
    Ok(())
}

on_both_drivers!(a_set_as_large_as_the_budget_gets_its_turn_among_small_ones);
fn a_set_as_large_as_the_budget_gets_its_turn_among_small_ones(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 8)?;
    let (small, large) = (rig.parts(6)?, rig.parts(8)?);
    let read = |i| {
        let _held =
            rig.storage.acquire(small[i as usize].shared(), &rig.stream).wait_timeout(LONG)?;
        thread::sleep(Duration::from_micros(2000 + 137 * i));
        Ok(())
    };
    let all = || rig.storage.acquire(Vec::from_iter(large.iter().map(Stored::shared)), &rig.stream);
    among(6, read, || {
        drop(all().wait_timeout(LONG)?);
        drive(all(), || {}).map(drop)
    })
}

on_both_drivers!(letting_a_large_set_go_first_does_not_make_a_wait_fail);
fn letting_a_large_set_go_first_does_not_make_a_wait_fail(gpu: &Gpu) -> Result<()> {
    let mut has_queued = false;
    // A slow machine may let the small request pass before the large one is granted.
    while !has_queued {
        let rig = Rig::new(gpu, 2)?;
        let parts = rig.parts(4)?;
        let held = parts[0].read(&rig.stream)?;
        thread::scope(|scope| {
            let large = rig.storage.acquire([parts[1].shared(), parts[2].shared()], &rig.stream);
            let mut large = large.into_future();
            assert!(poll(&mut large).is_pending());
            // The first few requests need not queue.
            (0..8).try_for_each(|_| parts[0].read(&rig.stream).map(drop))?;
            let small = scope.spawn(|| rig.download(&parts[3]));
            eventually(|| rig.storage.stats().device.waits >= 2 || small.is_finished());
            drop(held);
            let guards = drive(large, || {})?;
            thread::sleep(Duration::from_millis(30));
            has_queued = !small.is_finished();
            drop(guards);
            small.join().unwrap().map(|elements| assert!(elements == pattern(3)))
        })?;
    }
    Ok(())
}

on_both_drivers!(a_holder_may_acquire_again_while_others_wait_for_it);
fn a_holder_may_acquire_again_while_others_wait_for_it(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 3)?;
    let parts = rig.parts(5)?;
    let held = parts[0].read(&rig.stream)?;
    thread::scope(|scope| {
        let ask = |set: Vec<_>| {
            scope.spawn(|| rig.storage.acquire(set, &rig.stream).wait_timeout(LONG).map(drop))
        };
        let for_the_lock = ask(vec![parts[0].unique(), parts[1].unique()]);
        await_a_waiter(&rig.storage);
        let for_room = ask(parts[2..].iter().map(Stored::unique).collect());
        eventually(|| rig.storage.stats().device.waits == 2);
        for _ in 0..500 {
            parts[..3].iter().try_for_each(|part| part.read(&rig.stream).map(drop))?;
        }
        drive(rig.storage.acquire(parts[0].shared(), &rig.stream), || {})?;
        assert!(!for_the_lock.is_finished() && !for_room.is_finished());
        drop(held);
        for_the_lock.join().unwrap().and(for_room.join().unwrap())
    })
}

on_both_drivers!(threads_that_read_twice_all_finish_beside_a_writer);
fn threads_that_read_twice_all_finish_beside_a_writer(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let read_twice = || {
        (0..100).try_for_each(|_| {
            let first = part.read_host()?;
            thread::sleep(Duration::from_micros(200));
            part.read_host().map(|second| assert_eq!(first[0], second[0]))
        })
    };
    thread::scope(|scope| {
        let readers = [(); 4].map(|()| scope.spawn(read_twice));
        (0..3).try_for_each(|_| part.write_host().map(|mut elements| elements[0] += 1))?;
        readers.into_iter().try_for_each(|reader| reader.join().unwrap())
    })
}

fn poll<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

on_both_drivers!(a_future_that_is_set_aside_holds_nobody_up);
fn a_future_that_is_set_aside_holds_nobody_up(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let parts = rig.parts(2)?;
    let held = parts[0].write(&rig.stream)?;
    let mut future = rig.storage.acquire(parts[0].unique(), &rig.stream).into_future();
    assert!(poll(&mut future).is_pending());
    drop(held);
    parts.iter().try_for_each(|part| rig.increase(part, 1))?;
    assert!(rig.stream.download(&drive(future, || {})?)? == pattern(1));
    Ok(())
}

struct Task(usize, mpsc::Sender<usize>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        _ = self.1.send(self.0);
    }
}

on_both_drivers!(two_thousand_tasks_take_a_few_polls_each);
fn two_thousand_tasks_take_a_few_polls_each(gpu: &Gpu) -> Result<()> {
    const TASKS: usize = 2000;
    // The tasks wait for one object's lock, or for one object's capacity.
    for objects in [1, 50] {
        let (rig, (wake, woken)) = (Rig::new(gpu, 1)?, mpsc::channel());
        let parts = rig.parts(objects)?;
        let ask =
            |task: usize| rig.storage.acquire(parts[task % parts.len()].unique(), &rig.stream);
        let mut tasks = Vec::from_iter((0..TASKS).map(|task| Some(ask(task).into_future())));
        let (mut held, mut polls, mut left) = (Some(parts[0].write(&rig.stream)?), 0, TASKS);
        (0..TASKS).for_each(|task| wake.send(task).unwrap());
        while left > 0 {
            // Each guard is held until all that was woken before has been polled.
            let task = woken.try_recv().unwrap_or_else(|_| {
                held = None;
                woken.recv_timeout(LONG).expect("a wake-up")
            });
            let Some(future) = &mut tasks[task] else { continue };
            let waker = Waker::from(Arc::new(Task(task, wake.clone())));
            polls += 1;
            if let Poll::Ready(guard) = Pin::new(future).poll(&mut Context::from_waker(&waker)) {
                (held, tasks[task], left) = (Some(guard?), None, left - 1);
            }
        }
        assert!(held.is_some() && polls <= 4 * TASKS, "{polls} polls");
    }
    Ok(())
}

on_both_drivers!(a_try_says_that_it_is_not_its_turn);
fn a_try_says_that_it_is_not_its_turn(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let _held = part.read(&rig.stream)?;
    let try_to_read = || rig.storage.acquire(part.shared(), &rig.stream).try_now();
    eventually(|| {
        let mut writer = rig.storage.acquire(part.unique(), &rig.stream).into_future();
        assert!(poll(&mut writer).is_pending());
        let is_told = |it: custrata_driver::Error| {
            it.kind() == ErrorKind::Busy && it.to_string().contains("turn")
        };
        try_to_read().is_err_and(is_told)
    });
    try_to_read().map(drop)
}

on_both_drivers!(a_holder_that_let_another_go_first_does_not_deadlock_with_it);
fn a_holder_that_let_another_go_first_does_not_deadlock_with_it(gpu: &Gpu) -> Result<()> {
    for _ in 0..3 {
        let rig = Rig::new(gpu, 3)?;
        let (parts, large) = (rig.parts(3)?, rig.storage.zeros::<u32>(2 * LEN)?);
        let (own, passing) = (parts[0].write(&rig.stream)?, parts[1].read(&rig.stream)?);
        let outcome = thread::scope(|scope| {
            let first = scope.spawn(|| {
                let _large = rig.storage.acquire(large.shared(), &rig.stream).wait_timeout(LONG)?;
                // With `read`, both threads would hang.
                rig.storage.acquire(parts[0].shared(), &rig.stream).wait_timeout(LONG / 4).map(drop)
            });
            eventually(|| rig.storage.stats().device.waits >= 1);
            let second = scope.spawn(|| drop((parts[2].read(&rig.stream), own)));
            eventually(|| rig.storage.stats().device.waits >= 2 || second.is_finished());
            drop(passing);
            first.join().unwrap()
        });
        outcome?;
    }
    Ok(())
}

on_both_drivers!(queueing_alone_does_not_time_a_short_wait_out);
fn queueing_alone_does_not_time_a_short_wait_out(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let _held = part.read(&rig.stream)?;
    let mut write = rig.storage.acquire(part.unique(), &rig.stream).into_future();
    assert!(poll(&mut write).is_pending());
    rig.storage.acquire(part.shared(), &rig.stream).wait_timeout(Duration::from_millis(2)).map(drop)
}

on_both_drivers!(a_writer_on_a_busy_executor_gets_its_turn);
fn a_writer_on_a_busy_executor_gets_its_turn(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let read = |_| part.read(&rig.stream).map(|_held| thread::sleep(Duration::from_millis(3)));
    among(3, read, || {
        let mut write = rig.storage.acquire(part.unique(), &rig.stream).into_future();
        drive_slowly(&mut write, Duration::from_millis(30), LONG).expect("a grant").map(drop)
    })
}
