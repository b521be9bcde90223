//! Safe code that does not play along: forgotten guards, panics, and views that change their minds.

use std::cell::Cell;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use custrata_driver::plumbing::{Observer, Submitted, Work};
use custrata_driver::sys::CUstream;
use custrata_driver::{DeviceBuffer, ErrorKind, Region, Result, Slice, Stream, View};
use custrata_testkit::{Gpu, LATE, on_both_drivers, run_simulated};

use super::kind_of;

/// Lends a short buffer and a long one in turn.
struct Fickle([DeviceBuffer<u32>; 2], Cell<usize>);

impl View for Fickle {
    type Element = u32;

    fn as_slice(&self) -> Slice<'_, u32> {
        self.0[self.1.replace(1 - self.1.get())].as_slice()
    }
}

on_both_drivers!(a_view_that_changes_is_taken_at_its_first_word);
fn a_view_that_changes_is_taken_at_its_first_word(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let fickle = Fickle([stream.upload(&[1; 2])?, stream.upload(&[2; 512])?], Cell::new(0));
    let short = || {
        fickle.1.set(0);
        &fickle
    };
    let (mut host, mut copy) = ([0; 2], stream.zeros(2)?);
    let mut array = gpu.context.alloc_array::<u32>([2])?;
    stream.copy_to_host(short(), &mut host)?;
    stream.copy_peer(short(), &mut copy)?;
    stream.copy_to_array(short(), &mut array)?;
    let results = [
        host.to_vec(),
        stream.download(short())?,
        stream.download(&copy)?,
        stream.download_array(&array)?,
        stream.download_region(&Region::in_buffer(short(), [2])?)?,
        stream.download_async(short()).wait()?,
    ];
    assert_eq!(results, [[1; 2]; 6]);
    Ok(())
}

on_both_drivers!(a_forgotten_host_view_leaves_later_ones_ordered);
fn a_forgotten_host_view_leaves_later_ones_ordered(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut pinned = gpu.context.alloc_pinned::<u32>(4)?;
    let graph = stream.capture(|stream| stream.fill(&mut pinned, 9))?;
    mem::forget(pinned.read()?);
    assert_eq!(kind_of(stream.replay(&graph)), ErrorKind::Busy);

    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut pinned, 1)?;
    assert_eq!(*pinned.write()?, [1; 4]);
    // The unique borrow has shown that no other view is left.
    stream.replay(&graph)?;
    assert_eq!(*pinned.read()?, [9; 4]);
    Ok(())
}

struct Panicky;

impl Observer for Panicky {
    fn before<'a>(&'a self, _: &'a Stream, _: CUstream, _: Work<'a>) -> Submitted<'a> {
        Box::new(|_| panic!("on purpose"))
    }
}

#[test]
fn a_panicking_observer_does_not_end_a_borrow_before_its_copy() {
    run_simulated(|gpu| {
        let (stream, mut pinned) = (gpu.stream()?, gpu.context.alloc_pinned::<u32>(4)?);
        let (values, mut view) = (stream.upload(&[3; 4])?, pinned.write()?);
        gpu.context.attach_observer(Arc::new(Panicky));
        let copied = catch_unwind(AssertUnwindSafe(|| stream.copy_to_host(&values, &mut view)));
        assert_eq!(*view, [3; 4]);
        copied.expect("no panic")
    });
}
