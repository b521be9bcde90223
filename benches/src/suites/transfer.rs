//! Copies against the driver's own: pinned, pageable, batched, and at every size.

use std::hint::black_box;
use std::time::{Duration, Instant};

use custrata::plumbing::{Route, copy_threads};
use custrata::sys::CUstream;
use custrata::{DeviceBuffer, Result, Stream};

use custrata_testkit::{KIB, Kernels, LATE, MIB};

use crate::bench::{Bench, Goal, gb_s, timed};

/// Longer than the copy threads spin, so that each copy of the sweep has to wake them.
const PAUSE: Duration = Duration::from_micros(300);
const SWEPT_KIB: [usize; 12] = [1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536];
const PIECES: [usize; 4] = [256 * KIB, 512 * KIB, MIB, 2 * MIB];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

/// A stream, and a device buffer as large as the largest copy.
struct Link {
    stream: Stream,
    raw_stream: CUstream,
    device: DeviceBuffer<u8>,
    device_address: u64,
}

impl Link {
    /// Both sides end with the same wait, so that only the copies differ.
    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { self.stream.context().driver().cuStreamSynchronize(self.raw_stream) }?)
    }

    /// The driver's own copy of a slice, until it is done. Its `parts` land in reverse order.
    fn by_driver(&self, direction: Direction, host: &mut [u8], parts: usize) -> Result<()> {
        let (driver, bytes) = (self.stream.context().driver(), host.len() / parts);
        let places = (0..parts).rev().map(|part| self.device_address + (part * bytes) as u64);
        let queued = host.chunks_mut(bytes).zip(places).try_for_each(|(host, device)| {
            let host = host.as_mut_ptr().expose_provenance() as u64;
            let (from, to) =
                if direction == Direction::Up { (host, device) } else { (device, host) };
            // SAFETY: `run` keeps the context current, no slice outgrows the buffer, and we wait.
            unsafe { driver.cuMemcpyAsync(to, from, bytes, self.raw_stream) }
        });
        self.wait()?;
        Ok(queued?)
    }

    /// Our copy of a slice, until it is done.
    fn by_route(&mut self, direction: Direction, host: &mut [u8], route: Route) -> Result<()> {
        let mut device = self.device.slice_mut(..host.len())?;
        if direction == Direction::Down {
            return self.stream.copy_to_host_by(route, &device, host);
        }
        self.stream.copy_from_host_by(route, host, &mut device)?;
        self.wait()
    }
}

fn usual_route(direction: Direction, bytes: usize, threads: usize) -> Route {
    if direction == Direction::Up { Route::up(bytes, threads) } else { Route::down(bytes, threads) }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.context.clone();
    let _current = context.make_current()?;
    let (stream, mut host) = (context.new_stream()?, vec![1_u8; bench.scaled(1024 * MIB)]);
    let device = stream.upload(&host)?;
    let (raw_stream, device_address) = (stream.with_raw((), |raw| raw)?, device.address());
    let mut link = Link { stream, raw_stream, device, device_address };
    link.stream.synchronize()?;
    for direction in [Direction::Up, Direction::Down] {
        pinned(bench, &mut link, direction, "64 MiB pinned", (1, 64 * MIB), 0.97)?;
        pageable(bench, &mut link, direction, &mut host)?;
    }
    pinned(bench, &mut link, Direction::Up, "4,096 copies of 64 KiB", (4096, 64 * KIB), 2.0)?;
    into_a_new_vec(bench, &link)?;
    for (direction, threads) in
        [Direction::Up, Direction::Down].into_iter().flat_map(|w| [(w, copy_threads()), (w, 2)])
    {
        sweep(bench, &mut link, direction, threads, &mut host)?;
    }
    if bench.sim.is_none() {
        behind_a_kernel(&mut link, &host)?;
    }
    Ok(())
}

/// Races `ours` against the driver, and reports how many times faster it is.
fn versus<S>(
    bench: &mut Bench,
    (name, bytes, least): (&str, usize, f64),
    state: S,
    ours: impl Fn(&mut S) -> Result<()>,
    driver: impl Fn(&mut S) -> Result<()>,
) -> Result<()> {
    let state = std::cell::RefCell::new(state);
    let mut ours = |rounds| timed(rounds, || ours(&mut state.borrow_mut()));
    let mut driver = |rounds| timed(rounds, || driver(&mut state.borrow_mut()));
    let [ours, driver] = match least {
        // The same copy on both sides, where the link's drift is larger than the margin.
        ..1.0 => bench.close_race(name, [&mut ours, &mut driver])?,
        _ => bench.race(name, [&mut ours, &mut driver])?,
    };
    bench.report(
        name,
        &gb_s(bytes, ours),
        &gb_s(bytes, driver),
        driver / ours,
        Goal::AtLeast(least),
    );
    Ok(())
}

fn pinned(
    bench: &mut Bench,
    link: &mut Link,
    direction: Direction,
    name: &str,
    (copies, part): (usize, usize),
    least: f64,
) -> Result<()> {
    let part = bench.scaled(part);
    let pinned = bench.context.alloc_pinned::<u8>(copies * part)?;
    versus(
        bench,
        (&format!("{name}, {direction:?}"), copies * part, least),
        (link, pinned),
        |(Link { stream, device, .. }, pinned)| {
            let mut device = device.slice_mut(..pinned.len())?;
            match direction {
                Direction::Up if copies > 1 => {
                    let places: Vec<_> = device.chunks_mut(part)?.collect();
                    stream.copy_batch(pinned.chunks(part)?.zip(places.into_iter().rev()))
                }
                Direction::Up => stream.copy(pinned, &mut device),
                Direction::Down => stream.copy(&device, pinned),
            }?;
            stream.synchronize()
        },
        |(link, pinned)| link.by_driver(direction, &mut pinned.write()?, copies),
    )
}

fn pageable(
    bench: &mut Bench,
    link: &mut Link,
    direction: Direction,
    host: &mut [u8],
) -> Result<()> {
    let route = usual_route(direction, host.len(), copy_threads());
    versus(
        bench,
        (
            &format!("1 GiB Vec, {direction:?}"),
            host.len(),
            if direction == Direction::Up { 4.0 } else { 1.8 },
        ),
        (link, host),
        |(link, host)| link.by_route(direction, host, route),
        |(link, host)| link.by_driver(direction, host, 1),
    )
}

/// With the page faults of fresh memory, and the time to free it.
fn into_a_new_vec(bench: &mut Bench, link: &Link) -> Result<()> {
    let part = link.device.slice(..bench.scaled(256 * MIB))?;
    versus(
        bench,
        ("256 MiB into a new Vec", part.len(), 1.8),
        (),
        |()| link.stream.download(&part).map(|values| drop(black_box(values))),
        |()| link.by_driver(Direction::Down, &mut vec![0; part.len()], 1),
    )
}

/// Median seconds for the driver's copy, and then for ours by each route. They take turns.
fn compare(
    link: &mut Link,
    direction: Direction,
    host: &mut [u8],
    routes: &[Route],
    samples: usize,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); 1 + routes.len()];
    for _ in 0..samples {
        let cases = [None].into_iter().chain(routes.iter().map(Some));
        for (times, route) in times.iter_mut().zip(cases) {
            // Once untimed, so that each case meets the caches as it leaves them itself.
            let mut copy = || match route {
                Some(&route) => link.by_route(direction, host, route),
                None => link.by_driver(direction, host, 1),
            };
            copy()?;
            let start = Instant::now();
            while start.elapsed() < PAUSE {}
            times.push(timed(1, copy)?);
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    Ok(times.iter().map(|times| times[samples / 2].as_secs_f64()).collect())
}

/// Reports the size at which we fare worst, and prints what other routes would have given.
fn sweep(
    bench: &mut Bench,
    link: &mut Link,
    direction: Direction,
    threads: usize,
    host: &mut [u8],
) -> Result<()> {
    let mut worst = (f64::INFINITY, 0, 0.0, 0.0);
    let mut table = format!(
        "{direction:?} on {threads} threads: KiB, the driver's us, and how many times faster we are |\n\
         and would be in pieces of {PIECES:?} bytes\n"
    );
    let others = PIECES.map(|piece| Route::Staged { piece, threads });
    for bytes in SWEPT_KIB.map(|kib| bench.scaled(kib * KIB)) {
        let host = &mut host[..bytes];
        let samples = bench.scaled((128 * MIB / bytes).clamp(5, 41));
        let usual =
            compare(link, direction, host, &[usual_route(direction, bytes, threads)], samples)?;
        let (driver, ours) = (usual[0], usual[1]);
        if driver / ours < worst.0 {
            worst = (driver / ours, bytes, ours, driver);
        }
        let times = compare(link, direction, host, &others, samples.div_ceil(3))?;
        let others: String = times[1..].iter().map(|t| format!("{:6.2}", times[0] / t)).collect();
        table +=
            &format!("{:6} {:9.1} {:6.2} |{others}\n", bytes / KIB, driver * 1e6, driver / ours);
    }
    if bench.sim.is_none() {
        print!("{table}");
    }
    let (ratio, bytes, ours, driver) = worst;
    let name = format!("Worst size, {direction:?} on {threads} threads: {} KiB", bytes / KIB);
    let micros = |seconds: f64| format!("{:.1} us", seconds * 1e6);
    bench.report(&name, &micros(ours), &micros(driver), ratio, Goal::AtLeast(0.95));
    Ok(())
}

/// Prints how long an upload holds its caller up while the stream is busy.
fn behind_a_kernel(link: &mut Link, host: &[u8]) -> Result<()> {
    let kernels = Kernels::load(link.stream.context())?;
    print!("An upload behind a kernel of {LATE:?} returns after:");
    for kib in [1, 64, 512, 1024, 2047, 2048, 65536] {
        let mut device = link.device.slice_mut(..kib * KIB)?;
        kernels.delay(&link.stream, LATE)?;
        let time = timed(1, || link.stream.copy_from_host(&host[..kib * KIB], &mut device))?;
        link.stream.synchronize()?;
        print!(" {time:.0?} for {kib} KiB;");
    }
    println!();
    Ok(())
}
