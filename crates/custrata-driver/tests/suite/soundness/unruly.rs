//! Safe code that does not play along: forgotten guards, and views that change their minds.

use std::cell::Cell;
use std::mem;

use custrata_driver::{DeviceBuffer, ErrorKind, Region, Result, Slice, View};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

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
