//! Threads that do anything to the same objects, with every kind of waiting, and give up at random.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result};
use custrata_storage::Tier;
use custrata_testkit::{Gpu, seeded_on_both_drivers};

use super::futures::drive_slowly;
use super::{LEN, PART, Rig, eventually, loading, pattern_of};

const MS: Duration = Duration::from_millis(1);

seeded_on_both_drivers!(threads_that_share_objects_keep_their_values_and_leak_nothing, 6);
fn threads_that_share_objects_keep_their_values_and_leak_nothing(
    gpu: &Gpu,
    seed: u64,
) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let [device, pinned, host] = [rng.usize(6..9), rng.usize(0..7), rng.usize(6..9)];
    let rig = Rig::with(gpu, |it| {
        let it = it.device_budget(device * PART).device_soft_limit(rng.usize(..=device) * PART);
        let it = it.pinned_budget(pinned * PART).host_budget(host * PART);
        let it = it.host_soft_limit(rng.usize(..=host) * PART);
        if seed.is_multiple_of(3) { it.disk_budget(40 * PART) } else { it }
    })?;
    let make = |i: usize| match (i % 2, i % 4 * LEN * 2 / 3 + 1) {
        (0, len) => rig.storage.insert(&pattern_of(0, len)),
        (_, len) => rig.storage.lazy(len, loading(pattern_of(0, len))),
    };
    let parts = (0..12).map(make).collect::<Result<Vec<_>>>()?;
    let counts = Vec::from_iter(parts.iter().map(|_| AtomicU32::new(0)));
    let step = |rng: &mut fastrand::Rng| -> Result<()> {
        let (i, stream) = (rng.usize(..12), &rig.stream);
        let j = (i + rng.usize(1..12)) % 12;
        let right = |i: usize| pattern_of(counts[i].load(Ordering::SeqCst), parts[i].len());
        let set = (parts[i].unique(), parts[j].shared());
        let limit = if rng.bool() { 20_000 * MS } else { rng.u32(..300) * MS / 1000 };
        let given_up = || {
            assert!(limit < MS, "no wake-up");
            Ok(())
        };
        match rng.usize(..12) {
            kind @ 0..4 => {
                let request = rig.storage.acquire(set, stream);
                let (mut to, from) = match kind {
                    0 => request.wait()?,
                    1 => request.try_now()?,
                    2 => request.wait_timeout(limit)?,
                    _ => match drive_slowly(&mut request.into_future(), Duration::ZERO, limit) {
                        Some(guards) => guards?,
                        None => return given_up(),
                    },
                };
                rig.kernels.increase(stream, &mut to, 1)?;
                counts[i].fetch_add(1, Ordering::SeqCst);
                assert!(stream.download(&from)? == right(j));
            }
            4..6 => {
                let mut future = rig.storage.acquire_on_host(set).into_future();
                let Some(guards) = drive_slowly(&mut future, Duration::ZERO, limit) else {
                    return given_up();
                };
                let (mut to, from) = guards?;
                assert!(*to == right(i) && *from == right(j));
                to.iter_mut().for_each(|it| *it = it.wrapping_add(1));
                counts[i].fetch_add(1, Ordering::SeqCst);
            }
            6 => parts[i].prefetch(stream)?,
            7 => parts[i].evict_to([Tier::Pinned, Tier::Host, Tier::Disk][j % 3])?,
            8 if j == 0 => parts[i].persist("key")?,
            8 => parts[i].set_next_use(rng.u64(..20)),
            9 => drop(parts[i].pin(stream)?),
            10 => {
                let brief = make(i)?;
                brief.prefetch(stream)?;
                let mut future = rig.storage.acquire(brief.unique(), stream).into_future();
                _ = drive_slowly(&mut future, Duration::ZERO, Duration::ZERO);
            }
            _ => {
                for (k, part) in (i..).zip(rig.storage.scan(&parts[i..], stream)).take(4) {
                    let part = part?;
                    assert!(stream.download(&part)? == right(k));
                }
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        for thread in 0..5 {
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(seed * 8 + thread);
                for error in (0..120).filter_map(|_| step(&mut rng).err()) {
                    use ErrorKind::{Busy, OutOfMemory, TimedOut};
                    assert!(matches!(error.kind(), Busy | OutOfMemory | TimedOut), "{error}");
                }
            });
        }
    });
    rig.assert_within_budgets();
    drop(parts);
    eventually(|| {
        let stats = rig.storage.stats();
        stats.objects + stats.device.bytes + stats.pinned.bytes + stats.host.bytes == 0
    });
    Ok(())
}
