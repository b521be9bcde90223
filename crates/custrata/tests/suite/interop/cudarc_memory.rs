//! Memory between cudarc and us. Each step is late, so that a missing order gives wrong values.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{mem, thread};

use cudarc::driver::{CudaContext, CudaSlice, DevicePtrMut, LaunchConfig, PushKernelArg};
use custrata::{ErrorKind, KIB, Result, Runtime};
use custrata_testkit::{Gpu, kernels, run_real};

use super::cudarc_handles::{import, own_context};
use super::{delay, export, with_cudarc};

const LEN: usize = 256;

with_cudarc!(a_loan_is_ordered_among_our_other_streams);
fn a_loan_is_ordered_among_our_other_streams(gpu: &Gpu) -> Result<()> {
    let theirs = CudaContext::new(0)?;
    let imported = [theirs.default_stream(), theirs.new_stream()?];
    let [default, created] = imported.map(|stream| import(&gpu.context, &stream));
    for shared in [default?, created?, export(&gpu.stream()?)?] {
        let other = gpu.stream()?;
        let (mut from, mut to) = (other.zeros::<u32>(LEN)?, other.zeros::<u32>(LEN)?);
        delay(&other)?;
        other.fill(&mut from, 1)?;
        shared.lend((from.slice(1..)?, to.slice_mut(1..)?), |(from, mut to)| -> Result<()> {
            delay(shared.stream())?;
            Ok(shared.cudarc().memcpy_dtod(&from, &mut to)?)
        })??;
        other.fill(&mut from, 2)?;
        let found = gpu.stream()?.download(&to)?;
        assert_eq!((found[0], &found[1..]), (0, &[1; LEN - 1][..]));
    }
    Ok(())
}

with_cudarc!(stored_objects_are_evicted_only_after_their_loans);
fn stored_objects_are_evicted_only_after_their_loans(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::builder().context(&gpu.context).device_budget(3 * KIB).build()?;
    let (shared, storage) = (export(&runtime.stream())?, runtime.storage());
    let pair = |value: u32| Ok((storage.insert(&[value; LEN])?, storage.zeros::<u32>(LEN)?));
    let pairs = (1..=6).map(pair).collect::<Result<Vec<_>>>()?;
    for (from, to) in &pairs {
        let (from, mut to) =
            storage.acquire((from.shared(), to.unique()), shared.stream()).wait()?;
        shared.lend((&from, &mut to), |(from, mut to)| -> Result<()> {
            delay(shared.stream())?;
            Ok(shared.cudarc().memcpy_dtod(&from, &mut to)?)
        })??;
    }
    assert!(storage.stats().device.evictions >= 9);
    for ((_, to), value) in pairs.iter().zip(1..) {
        assert_eq!(*to.read_host()?, [value; LEN]);
    }
    Ok(())
}

with_cudarc!(a_loan_is_ordered_on_another_stream_with_its_guard_forgotten_and_in_a_panic);
fn a_loan_is_ordered_on_another_stream_with_its_guard_forgotten_and_in_a_panic(
    gpu: &Gpu,
) -> Result<()> {
    let (shared, stray, other) = (export(&gpu.stream()?)?, export(&gpu.stream()?)?, gpu.stream()?);
    let mut buffers = [other.zeros::<u32>(LEN)?, other.zeros(LEN)?];
    delay(&other)?;
    other.fill(&mut buffers[0], 1)?;
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        shared.lend(Vec::from_iter(&mut buffers), |mut lent| -> Result<()> {
            let [first, second] = &mut lent[..] else { panic!("two were lent") };
            assert_eq!(stray.cudarc().clone_dtoh(first)?, [1; LEN]);
            delay(stray.stream())?;
            stray.cudarc().memcpy_dtod(first, second)?;
            assert_eq!(shared.cudarc().clone_dtoh(second)?, [1; LEN]);

            let (address, guard) = second.device_ptr_mut(stray.cudarc());
            mem::forget(guard);
            delay(stray.stream())?;
            let raw = stray.cudarc().cu_stream().cast();
            // SAFETY: the elements are lent, and the stream is alive.
            unsafe { gpu.driver().cuMemsetD32Async(address, 2, LEN, raw) }?;
            resume_unwind(Box::new(7_u8))
        })
    }));
    assert!(unwound.unwrap_err().is::<u8>());
    assert_eq!(other.download(&buffers[1])?, [2; LEN]);
    Ok(())
}

with_cudarc!(real_slices_are_ordered_on_the_per_thread_stream_and_never_freed);
fn real_slices_are_ordered_on_the_per_thread_stream_and_never_freed(gpu: &Gpu) -> Result<()> {
    let (shared, other) = (export(&gpu.stream()?)?, gpu.stream()?);
    let (own, slow) = (shared.cudarc().context().per_thread_stream(), export(&gpu.stream()?)?);
    let (mut from, mut to) = (other.zeros::<u32>(LEN)?, other.zeros::<u32>(LEN)?);
    for value in [1, 2] {
        delay(&other)?;
        other.fill(&mut from, value)?;
        shared.lend_on(&own, (&from, &mut to), |(from, to)| -> Result<()> {
            // SAFETY: both are used on `own` alone, only `to` is written, and it is put back.
            let (from, mut to) = unsafe { (from.into_cuda_slice(), to.into_cuda_slice()) };
            // Late in the second round only, as this would hide a missing wait for `other`.
            if value == 2 {
                delay(slow.stream())?;
                own.join(slow.cudarc())?;
            }
            let mut owned: CudaSlice<u32> = mem::replace(&mut to, own.alloc_zeros(1)?);
            let copied = own.memcpy_dtod(&*from, &mut owned);
            *to = owned;
            Ok(copied?)
        })??;
        assert_eq!(other.download(&to)?, [value; LEN]);
    }
    Ok(shared.cudarc().context().check_err()?)
}

with_cudarc!(another_threads_default_stream_is_ordered_too);
fn another_threads_default_stream_is_ordered_too(gpu: &Gpu) -> Result<()> {
    let (shared, other) = (export(&gpu.stream()?)?, gpu.stream()?);
    let (own, mut values) = (shared.cudarc().context().per_thread_stream(), other.zeros(LEN)?);
    delay(&other)?;
    other.fill(&mut values, 1_u32)?;
    let found = shared.lend_on(&own, &values, |values| {
        thread::scope(|threads| threads.spawn(|| own.clone_dtoh(&values)).join().unwrap())
    })??;
    assert_eq!(found, [1; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn loans_are_arguments_of_their_launches() {
    run_real(|gpu| {
        let (shared, other) = (export(&gpu.stream()?)?, gpu.stream()?);
        let add =
            shared.cudarc().context().load_module(kernels::PTX.into())?.load_function("add")?;
        let (mut a, mut sum) = (other.zeros::<u32>(LEN)?, other.zeros::<u32>(LEN)?);
        let b = shared.cudarc().clone_htod(&[2_u32; LEN])?;
        delay(&other)?;
        other.fill(&mut a, 1)?;
        shared.lend((&a, &mut sum), |(a, mut sum)| {
            let mut launch = shared.cudarc().launch_builder(&add);
            launch.arg(&a).arg(&b).arg(&mut sum).arg(&LEN);
            // SAFETY: the kernel touches `LEN` elements of each, and writes only `sum`.
            unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }
        })??;
        assert_eq!(other.download(&sum)?, [3; LEN]);
        Ok(())
    });
}

with_cudarc!(their_views_are_ordered_in_our_work_whether_or_not_cudarc_tracks_them);
fn their_views_are_ordered_in_our_work_whether_or_not_cudarc_tracks_them(gpu: &Gpu) -> Result<()> {
    let (shared, other) = (export(&gpu.stream()?)?, gpu.stream()?);
    // A handle that has made no stream records no events.
    let homes = [CudaContext::new(0)?.default_stream(), shared.cudarc().context().new_stream()?];
    for home in homes {
        let (ones, mut from) = (home.clone_htod(&[1_u32; LEN])?, home.alloc_zeros::<u32>(LEN)?);
        let mut to = home.alloc_zeros::<u32>(LEN + 1)?;
        delay(import(&gpu.context, &home)?.stream())?;
        home.memcpy_dtod(&ones, &mut from)?;
        shared.borrow(from.as_view(), |from| {
            shared.borrow_mut(to.slice_mut(1..), |mut to| {
                other.copy(&from, &mut to)?;
                delay(&other)?;
                other.copy(&from, &mut to)?;
                other.fill(&mut to.slice_mut(..1)?, 2)
            })
        })?;
        home.memset_zeros(&mut from)?;
        let found = home.clone_dtoh(&to)?;
        assert_eq!((&found[..2], &found[2..]), (&[0, 2][..], &[1; LEN - 1][..]));
    }
    Ok(())
}

with_cudarc!(a_graph_can_keep_an_adopted_slice_but_not_a_borrowed_one);
fn a_graph_can_keep_an_adopted_slice_but_not_a_borrowed_one(gpu: &Gpu) -> Result<()> {
    let (shared, other) = (export(&gpu.stream()?)?, gpu.stream()?);
    let (mut slice, mut escaped) = (shared.cudarc().clone_htod(&[1_u32; LEN])?, None);
    let refused = shared.borrow_mut(slice.as_view_mut(), |mut view| {
        escaped = Some(other.capture(|stream| stream.fill(&mut view, 9))?);
        Ok(())
    });
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::NotAllowed);
    assert_eq!(other.replay(&escaped.unwrap()).unwrap_err().kind(), ErrorKind::Busy);

    delay(shared.stream())?;
    shared.cudarc().memset_zeros(&mut slice.slice_mut(..1))?;
    let (adopted, mut copy) = (shared.adopt(slice)?, other.alloc::<u32>(LEN)?);
    let graph = other.capture(|stream| stream.copy(&adopted, &mut copy))?;
    drop(adopted);
    other.replay(&graph)?;
    assert_eq!(other.download(&copy)?[..2], [0, 1]);
    Ok(())
}

with_cudarc!(memory_of_another_context_is_refused_and_kept);
fn memory_of_another_context_is_refused_and_kept(gpu: &Gpu) -> Result<()> {
    let (shared, elsewhere) = (export(&gpu.stream()?)?, own_context(gpu)?.default_stream());
    let slice = elsewhere.clone_htod(&[3_u8])?;
    let borrowed = shared.borrow(slice.as_view(), |_| Ok(()));
    assert_eq!(borrowed.unwrap_err().kind(), ErrorKind::ContextMismatch);
    let refused = shared.adopt(slice).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::ContextMismatch);
    assert_eq!(elsewhere.clone_dtoh(&refused.into_inner())?, [3]);

    let far = gpu.device().new_context(Default::default())?.new_stream()?.zeros::<u8>(1)?;
    assert_eq!(shared.lend(&far, |_| ()).unwrap_err().kind(), ErrorKind::ContextMismatch);
    Ok(())
}

with_cudarc!(a_loan_of_a_graphs_buffer_does_not_wait_for_itself);
fn a_loan_of_a_graphs_buffer_does_not_wait_for_itself(gpu: &Gpu) -> Result<()> {
    let shared = export(&gpu.stream()?)?;
    let (stream, mut pinned) = (shared.stream(), gpu.context.alloc_pinned::<u32>(LEN)?);
    let graph = stream.capture(|stream| stream.fill(&mut pinned, 3))?;
    let (theirs, ours) = shared.lend(&pinned, |lent| -> Result<_> {
        stream.replay(&graph)?;
        Ok((shared.cudarc().clone_dtoh(&lent)?, pinned.read()?.to_vec()))
    })??;
    assert_eq!([theirs, ours], [[3; LEN]; 2]);
    Ok(())
}
