//! Safe programs that try to break the pools, the storage and the runtime.

use std::cell::Cell;
use std::future::IntoFuture;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use custrata::storage::{Storable, Tier};
use custrata::{
    DeviceBuffer, ErrorKind, Pod, Result, Runtime, RuntimeBuilder, Slice, SliceMut, Stream, View,
    Zeroable,
};
use custrata_testkit::{Gpu, in_own_process, on_both_drivers, run_real, run_simulated};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(20);

fn builder(gpu: &Gpu) -> RuntimeBuilder {
    Runtime::builder().context(&gpu.context)
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

/// Numbers whose order changes each time that they are loaded, as a hash table's does.
struct Rotating {
    numbers: DeviceBuffer<u32>,
    first: usize,
}

impl Rotating {
    fn in_order(&self, stream: &Stream) -> Result<Vec<u32>> {
        let mut numbers = stream.download(&self.numbers)?;
        numbers.rotate_left(self.first);
        Ok(numbers)
    }
}

impl Storable for Rotating {
    type Layout = usize;

    fn layout(&self) -> usize {
        self.first
    }

    fn size(&self) -> usize {
        self.numbers.len() * size_of::<u32>()
    }

    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()> {
        stream.copy(&self.numbers, &mut bytes.cast()?)
    }

    fn load(first: &usize, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self> {
        let mut numbers = stream.download(&bytes.cast::<u32>()?)?;
        numbers.rotate_right(1);
        Ok(Self { numbers: stream.upload(&numbers)?, first: (first + 1) % numbers.len() })
    }
}

on_both_drivers!(saved_bytes_are_loaded_with_their_own_layout);
fn saved_bytes_are_loaded_with_their_own_layout(gpu: &Gpu) -> Result<()> {
    let folder = TempDir::new()?;
    let runtime = builder(gpu).cache_dir(folder.path()).pinned_budget(0).build()?;
    let (storage, stream) = (runtime.storage(), runtime.stream());
    let value = storage.adopt_value(Rotating { numbers: stream.upload(&[1, 2, 3])?, first: 0 })?;
    value.evict_to(Tier::Disk)?;
    // On the device and the disk only, and then copied to the tier between them.
    drop(value.read(&stream)?);
    storage.set_soft_limit(Tier::Host, 0)?;
    let start = Instant::now();
    while value.is_in(Tier::Host) {
        assert!(start.elapsed() < TIMEOUT);
        thread::yield_now();
    }
    value.evict_to(Tier::Host)?;
    value.evict_to(Tier::Disk)?;
    assert_eq!(value.read(&stream)?.in_order(&stream)?, [1, 2, 3]);
    Ok(())
}

struct NotifyingWaker(mpsc::Sender<()>);

impl Wake for NotifyingWaker {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
        panic!("on purpose");
    }
}

on_both_drivers!(a_waker_that_panics_leaves_no_other_asleep);
fn a_waker_that_panics_leaves_no_other_asleep(gpu: &Gpu) -> Result<()> {
    let runtime = builder(gpu).build()?;
    let storage = runtime.storage();
    let (object, (wake, woken)) = (storage.insert(&[1_u8])?, mpsc::channel());
    let guard = object.write_host()?;
    let mut futures =
        [(); 2].map(|()| Box::pin(storage.acquire_on_host(object.shared()).into_future()));
    for future in &mut futures {
        let alarm = Waker::from(Arc::new(NotifyingWaker(wake.clone())));
        assert!(future.as_mut().poll(&mut Context::from_waker(&alarm)).is_pending());
    }
    drop(guard);
    assert_eq!(woken.try_iter().count(), 2);
    Ok(())
}

on_both_drivers!(a_panic_leaves_nothing_held_and_a_finished_future_grants_nothing_twice);
fn a_panic_leaves_nothing_held_and_a_finished_future_grants_nothing_twice(gpu: &Gpu) -> Result<()> {
    let runtime = builder(gpu).build()?;
    let (storage, stream) = (runtime.storage(), runtime.stream());
    let filling = || storage.insert_with::<u8>(1, |_| panic!("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(filling)).is_err());
    assert_eq!(storage.stats().objects, 0);

    let parts = [storage.insert(&[1_u8])?, storage.insert(&[2_u8])?];
    let visit =
        || storage.scan_mut(&parts, &stream).for_each(|part| assert!(part.is_err(), "on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(visit)).is_err());
    // A future that is polled again after its result queues as any other does.
    let mut future = pin!(storage.acquire(parts[0].unique(), &stream).into_future());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    let first = poll();
    assert!(first.is_ready() && poll().is_pending());
    assert_eq!(kind(storage.acquire_on_host(parts[0].shared()).try_now()), Some(ErrorKind::Busy));
    assert_eq!(*parts[1].write_host()?, [2]);
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(256))]
struct Wide([u8; 256]);

// SAFETY: it is bytes, with no padding.
unsafe impl Zeroable for Wide {}
// SAFETY: as above.
unsafe impl Pod for Wide {}

on_both_drivers!(empty_and_widely_aligned_elements_go_through_every_tier);
fn empty_and_widely_aligned_elements_go_through_every_tier(gpu: &Gpu) -> Result<()> {
    fn check<T: Pod + PartialEq>(runtime: &Runtime, elements: &[T]) -> Result<()> {
        let (stored, stream) = (runtime.storage().insert(elements)?, runtime.stream());
        for tier in [Tier::Pinned, Tier::Host, Tier::Disk] {
            drop(stored.write(&stream)?);
            stored.evict_to(tier)?;
            let guard = stored.read_host()?;
            assert!(guard.as_ptr().is_aligned() && *guard == *elements);
        }
        let (len, instance) = (elements.len(), runtime.instance()?);
        assert!(runtime.host_pool().alloc::<T>(len)?.as_ptr().is_aligned());
        assert!(instance.pinned_scratch::<T>(len)?.read()?.as_ptr().is_aligned());
        Ok(())
    }
    let folder = TempDir::new()?;
    let runtime = builder(gpu).cache_dir(folder.path()).build()?;
    check(&runtime, &[(); 1000])?;
    check::<Wide>(&runtime, &[])?;
    check(&runtime, &[Wide([7; 256]); 3])
}

on_both_drivers!(sizes_near_the_largest_are_refused);
fn sizes_near_the_largest_are_refused(gpu: &Gpu) -> Result<()> {
    let (folder, most) = (TempDir::new()?, usize::MAX);
    let unlimited = builder(gpu).device_budget(most).pinned_budget(most).host_budget(most);
    let runtime = unlimited.cache_dir(folder.path()).build()?;
    let (storage, stream, instance) = (runtime.storage(), runtime.stream(), runtime.instance()?);
    let huge = [(); 3].map(|()| storage.zeros::<u8>(isize::MAX as usize).unwrap());
    let small = storage.insert(&[1_u8])?;
    let mut outcomes = vec![
        kind(huge[0].read_host()),
        kind(huge[0].persist("huge")),
        kind(storage.acquire(huge.each_ref().map(|it| it.shared()), &stream).wait()),
    ];
    let mut scan = storage.scan([&small].into_iter().chain(&huge), &stream).passes(most);
    drop(scan.next().unwrap()?);
    outcomes.extend(scan.take(3).map(kind));
    let raw = runtime.device_pool().aligned(2 << 20)?.raw_allocator(&stream)?;
    for len in [isize::MAX as usize - 4096, isize::MAX as usize, most] {
        outcomes.extend([
            kind(raw.allocate(len)),
            kind(runtime.host_pool().aligned(2 << 20)?.alloc::<u8>(len)),
            kind(runtime.pinned_pool().alloc::<u8>(len)),
            kind(runtime.pinned_pool().allocator().allocate(len)),
            kind(instance.pinned_scratch::<u8>(len)),
            kind(instance.team_scratch(most, 32, len)),
        ]);
    }
    assert!(outcomes.iter().all(|&kind| kind == Some(ErrorKind::OutOfMemory)), "{outcomes:?}");
    Ok(())
}

/// A view that is shorter on every other call.
struct ChangingView(DeviceBuffer<u32>, Cell<bool>);

impl View for ChangingView {
    type Element = u32;

    fn as_slice(&self) -> Slice<'_, u32> {
        let is_short = self.1.replace(!self.1.get());
        self.0.slice(..if is_short { 1 } else { self.0.len() }).unwrap()
    }
}

on_both_drivers!(a_view_that_changes_its_answer_is_asked_once);
fn a_view_that_changes_its_answer_is_asked_once(gpu: &Gpu) -> Result<()> {
    let instance = builder(gpu).build()?.instance()?;
    let stream = instance.stream();
    let fickle = ChangingView(stream.upload(&[1; 5000])?, Cell::new(false));
    assert_eq!([instance.sum(&fickle)?, instance.sum(&fickle)?], [5000, 1]);
    let mut out = stream.zeros(5000)?;
    assert_eq!(kind(instance.add(&fickle, &fickle, &mut out)), Some(ErrorKind::LengthMismatch));
    instance.add_assign(&mut out, &fickle)?;
    assert_eq!(kind(instance.add_assign(&mut out, &fickle)), Some(ErrorKind::LengthMismatch));
    assert_eq!(stream.download(&out)?, [1; 5000]);
    Ok(())
}

fn a_forked_child_is_refused_and_takes_no_lock(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::shared(gpu.device())?;
    let (instance, stream) = (runtime.instance()?, runtime.stream());
    let (device, pinned) = (runtime.device_pool(), runtime.pinned_pool());
    let (host, arrays) = (runtime.host_pool(), runtime.array_pool());
    // The pools are warm, so none of these attempts needs the driver.
    let attempts = || {
        [
            kind(pinned.alloc::<u8>(1)),
            kind(host.alloc::<u8>(1)),
            kind(arrays.alloc::<u8>([8, 8])),
            kind(device.attach(&stream)),
            kind(instance.scratch::<u8>(1)),
            kind(instance.pinned_scratch::<u8>(1)),
            kind(instance.team_scratch(1, 32, 1)),
            kind(Runtime::shared(gpu.device())),
        ]
    };
    assert_eq!(attempts(), [None; 8]);
    stream.context().synchronize()?;

    // SAFETY: the child only makes calls that are refused, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let stats = runtime.stats();
        let pools = [stats.device_pool, stats.pinned_pool, stats.host_pool, stats.array_pool];
        let is_quiet = attempts() == [Some(ErrorKind::ShutDown); 8]
            && pools == [Default::default(); 4]
            && [device.trim(), pinned.trim(), host.trim(), arrays.trim()] == [0; 4]
            && kind(runtime.clone().shutdown()) == Some(ErrorKind::ShutDown);
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(i32::from(!is_quiet)) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live local.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    runtime.shutdown()
}

#[test]
fn a_forked_child_is_refused_and_takes_no_lock_simulated() {
    in_own_process(|| run_simulated(a_forked_child_is_refused_and_takes_no_lock));
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_is_refused_and_takes_no_lock_real() {
    in_own_process(|| run_real(a_forked_child_is_refused_and_takes_no_lock));
}
