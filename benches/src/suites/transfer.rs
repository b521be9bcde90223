//! Copies against the driver's own: pinned, pageable, batched, and at every size.

use std::hint::black_box;
use std::time::{Duration, Instant};

use custrata::plumbing::{Route, copy_threads};
use custrata::sys::CUstream;
use custrata::{DeviceBuffer, Result, Stream};

use crate::bench::{Bench, Goal, gb_s, timed};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Longer than the copy threads spin, so that each copy of the sweep has to wake them.
const PAUSE: Duration = Duration::from_micros(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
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
    /// Queues the driver's own copy.
    ///
    /// # Safety
    /// The context is current, both sides have the range, and the caller waits for the stream.
    unsafe fn raw(&self, way: Way, host: u64, offset: usize, bytes: usize) -> Result<()> {
        let (host, device) = (host + offset as u64, self.device_address + offset as u64);
        let (from, to) = if way == Way::Up { (host, device) } else { (device, host) };
        let driver = self.stream.context().driver();
        // SAFETY: by the caller's promise.
        Ok(unsafe { driver.cuMemcpyAsync(to, from, bytes, self.raw_stream) }?)
    }

    /// The driver's own copy of a slice in `calls` parts, until it is done.
    fn by_driver(&self, way: Way, host: &mut [u8], calls: usize) -> Result<()> {
        let (start, part) = (host.as_mut_ptr().expose_provenance() as u64, host.len() / calls);
        // SAFETY: `run` keeps the context current, no slice outgrows the buffer, and we wait.
        unsafe {
            (0..calls).try_for_each(|call| self.raw(way, start, call * part, part))?;
            Ok(self.stream.context().driver().cuStreamSynchronize(self.raw_stream)?)
        }
    }

    /// Our copy of a slice, until it is done.
    fn by_route(&mut self, way: Way, host: &mut [u8], route: Route) -> Result<()> {
        let mut device = self.device.slice_mut(..host.len())?;
        if way == Way::Down {
            return self.stream.copy_to_host_by(route, &device, host);
        }
        self.stream.copy_from_host_by(route, host, &mut device)?;
        self.stream.synchronize()
    }
}

fn usual_route(way: Way, bytes: usize, threads: usize) -> Route {
    if way == Way::Up { Route::up(bytes, threads) } else { Route::down(bytes, threads) }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.context.clone();
    let _current = context.make_current()?;
    let (stream, mut host) = (context.new_stream()?, vec![1_u8; bench.scaled(1024 * MIB)]);
    let device = stream.upload(&host)?;
    let (raw_stream, device_address) = (stream.with_raw((), |raw| raw)?, device.address());
    let mut link = Link { stream, raw_stream, device, device_address };
    link.stream.synchronize()?;
    for way in [Way::Up, Way::Down] {
        pinned(bench, &mut link, way, "64 MiB pinned", (1, 64 * MIB), 0.97)?;
        pageable(bench, &mut link, way, &mut host)?;
    }
    pinned(bench, &mut link, Way::Up, "4,096 copies of 64 KiB", (4096, 64 * KIB), 2.0)?;
    into_a_new_vec(bench, &link)?;
    for (way, threads) in
        [Way::Up, Way::Down].into_iter().flat_map(|w| [(w, copy_threads()), (w, 2)])
    {
        sweep(bench, &mut link, way, threads, &mut host)?;
    }
    if bench.sim.is_none() {
        for way in [Way::Up, Way::Down] {
            by_threads(&mut link, way, &mut host[..512 * MIB])?;
        }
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
    let [ours, driver] = bench.race(name, [&mut ours, &mut driver])?;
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
    way: Way,
    name: &str,
    (copies, part): (usize, usize),
    least: f64,
) -> Result<()> {
    let part = bench.scaled(part);
    let pinned = bench.context.alloc_pinned::<u8>(copies * part)?;
    versus(
        bench,
        (&format!("{name}, {way:?}"), copies * part, least),
        (link, pinned),
        |(Link { stream, device, .. }, pinned)| {
            let mut device = device.slice_mut(..pinned.len())?;
            match way {
                Way::Up if copies > 1 => {
                    stream.copy_batch(pinned.chunks(part)?.zip(device.chunks_mut(part)?))
                }
                Way::Up => stream.copy(pinned, &mut device),
                Way::Down => stream.copy(&device, pinned),
            }?;
            stream.synchronize()
        },
        |(link, pinned)| link.by_driver(way, &mut pinned.write()?, copies),
    )
}

fn pageable(bench: &mut Bench, link: &mut Link, way: Way, host: &mut [u8]) -> Result<()> {
    let route = usual_route(way, host.len(), copy_threads());
    versus(
        bench,
        (&format!("1 GiB Vec, {way:?}"), host.len(), if way == Way::Up { 4.0 } else { 1.8 }),
        (link, host),
        |(link, host)| link.by_route(way, host, route),
        |(link, host)| link.by_driver(way, host, 1),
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
        |()| link.by_driver(Way::Down, &mut vec![0; part.len()], 1),
    )
}

/// Median seconds for the driver's copy, and then for ours by each route. They take turns.
fn compare(
    link: &mut Link,
    way: Way,
    host: &mut [u8],
    routes: &[Route],
    samples: usize,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); 1 + routes.len()];
    for _ in 0..samples {
        let cases = [None].into_iter().chain(routes.iter().map(Some));
        for (times, route) in times.iter_mut().zip(cases) {
            let start = Instant::now();
            while start.elapsed() < PAUSE {}
            times.push(timed(1, || match route {
                Some(&route) => link.by_route(way, host, route),
                None => link.by_driver(way, host, 1),
            })?);
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    Ok(times.iter().map(|times| times[samples / 2].as_secs_f64()).collect())
}

/// Reports the size at which we fare worst, and prints what other routes would have given.
fn sweep(
    bench: &mut Bench,
    link: &mut Link,
    way: Way,
    threads: usize,
    host: &mut [u8],
) -> Result<()> {
    let pieces = [128 * KIB, 256 * KIB, 512 * KIB, MIB, 2 * MIB];
    let staged = |uncached| pieces.map(|piece| Route::Staged { piece, threads, uncached });
    let simulated = bench.sim.is_some();
    let sizes = [1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536];
    let mut worst = (f64::INFINITY, 0, 0.0, 0.0);
    println!("{way:?} on {threads} threads: KiB, the driver's us, and times faster by the usual");
    println!("route | in pieces of {pieces:?} bytes, cached and then uncached");
    for bytes in sizes.map(|kib| bench.scaled(kib * KIB)) {
        let routes =
            [&[usual_route(way, bytes, threads)][..], &staged(false), &staged(true)].concat();
        let samples = if simulated { 1 } else { (32 * MIB / bytes).clamp(3, 15) };
        let times = compare(link, way, &mut host[..bytes], &routes, samples)?;
        let (driver, ours) = (times[0], times[1]);
        if driver / ours < worst.0 {
            worst = (driver / ours, bytes, ours, driver);
        }
        if !simulated {
            let others: String = times[2..].iter().map(|t| format!("{:6.2}", driver / t)).collect();
            println!("{:6} {:9.1} {:6.2} |{others}", bytes / KIB, driver * 1e6, driver / ours);
        }
    }
    let (ratio, bytes, ours, driver) = worst;
    let name = format!("Worst size, {way:?} on {threads} threads: {} KiB", bytes / KIB);
    let micros = |seconds: f64| format!("{:.1} us", seconds * 1e6);
    bench.report(&name, &micros(ours), &micros(driver), ratio, Goal::AtLeast(0.95));
    Ok(())
}

fn by_threads(link: &mut Link, way: Way, host: &mut [u8]) -> Result<()> {
    println!("{way:?}, GB/s on 1, 4, 8, 12, 14 and 16 threads");
    for (piece, uncached) in
        [(512 * KIB, false), (2 * MIB, false), (512 * KIB, true), (MIB, true), (2 * MIB, true)]
    {
        let mut rates = String::new();
        for threads in [1, 4, 8, 12, 14, 16] {
            let host = &mut host[..(64 * MIB * threads).min(512 * MIB)];
            let route = Route::Staged { piece, threads, uncached };
            let time = timed(2, || link.by_route(way, host, route))?;
            rates += &format!("{:6.1}", 2.0 * host.len() as f64 / time.as_secs_f64() / 1e9);
        }
        println!("{:5} KiB, uncached {uncached:5}: {rates}", piece / KIB);
    }
    Ok(())
}
