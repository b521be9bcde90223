//! Buffers and events shared between two processes.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use custrata_driver::sys::CUdevice_attribute as Attribute;
use custrata_driver::{
    DeviceBuffer, ErrorKind, EventFlags, EventHandle, MemoryHandle, PhysicalFlags, Result,
};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::{Gpu, LATE, Stall, child_process, child_role, on_both_drivers, simulate};

use super::{counting, kind_of, lacking, violations};

/// In a child, plays its part with the descriptor that it was given, and says that this is one.
fn play_child(part: impl FnOnce(OwnedFd) -> Result<()>) -> Result<bool> {
    // A simulated test runs for several seeds, and the parent starts a child for each.
    static PLAYED: AtomicBool = AtomicBool::new(false);
    if child_role().is_some() && !PLAYED.swap(true, Ordering::SeqCst) {
        part(io::stdin().as_fd().try_clone_to_owned()?)?;
    }
    Ok(child_role().is_some())
}

/// Runs `part` beside a child that has `descriptor`, and requires both to succeed.
fn beside_child(descriptor: OwnedFd, part: impl FnOnce() -> Result<()>) -> Result<()> {
    let child = child_process("peer")
        .stdin(descriptor)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let outcome = part();
    let output = child.wait_with_output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{outcome:?}, and the child:\n{text}"
    );
    outcome
}

/// One end of a socket between the two.
struct Peer(UnixStream);

impl Peer {
    fn send<const N: usize>(&mut self, message: [u8; N]) -> Result<()> {
        Ok(self.0.write_all(&message)?)
    }

    fn receive<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut message = [0; N];
        self.0.set_read_timeout(Some(Duration::from_secs(60)))?;
        self.0.read_exact(&mut message)?;
        Ok(message)
    }

    /// Returns once both processes have come this far.
    fn meet(&mut self) -> Result<()> {
        self.send([0]).and_then(|()| self.receive::<1>()).map(drop)
    }

    fn import<T: custrata_driver::Pod>(&mut self, gpu: &Gpu) -> Result<DeviceBuffer<T>> {
        // SAFETY: each test's parent keeps its buffer to the end, and orders its uses.
        unsafe { gpu.context.import_buffer(&MemoryHandle::from_bytes(self.receive()?)) }
    }
}

fn two_processes(
    parent: impl FnOnce(&mut Peer) -> Result<()>,
    child: impl FnOnce(&mut Peer) -> Result<()>,
) -> Result<()> {
    if play_child(|socket| child(&mut Peer(socket.into())))? {
        return Ok(());
    }
    let (ours, theirs) = UnixStream::pair()?;
    beside_child(theirs.into(), || parent(&mut Peer(ours)))
}

on_both_drivers!(two_processes_take_turns_on_a_buffer_through_an_event);
fn two_processes_take_turns_on_a_buffer_through_an_event(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let parent = |peer: &mut Peer| {
        let (front, mut shared) = stream.upload(&counting(8))?.into_split(5)?;
        let (event, other) = (gpu.context.new_event(EventFlags::INTERPROCESS)?, gpu.stream()?);
        let mut earlier = gpu.context.alloc_pinned::<u32>(5)?;
        peer.send(shared.export()?.to_bytes())?;
        peer.send(event.export()?.to_bytes())?;
        peer.meet()?;
        kernels.delay(&stream, LATE)?;
        kernels.increase(&stream, &mut shared, 10)?;
        stream.record(&event)?;
        peer.meet()?;

        // The child has now recorded the event, on a stream that it holds up.
        peer.meet()?;
        stream.copy(&front, &mut earlier)?;
        stream.wait_for_event(&event)?;
        assert_eq!(*earlier.read()?, counting(5));
        assert!(!event.is_done()? && !stream.is_idle()?);
        peer.meet()?;
        kernels.increase(&stream, &mut shared, 1000)?;
        assert_eq!(other.download(&shared)?, [1115, 1116, 1117]);
        event.synchronize()?;
        assert!(event.is_done()?);
        peer.meet()
    };
    let child = |peer: &mut Peer| {
        let mut shared = peer.import::<u32>(gpu)?;
        // SAFETY: the parent keeps its event to the end.
        let event = unsafe { gpu.context.import_event(&EventHandle::from_bytes(peer.receive()?)) }?;
        peer.meet()?;
        peer.meet()?;
        stream.wait_for_event(&event)?;
        assert_eq!(stream.download(&shared)?, [15, 16, 17]);
        // A first launch may wait for the stream, so it comes before the stall.
        kernels.increase(&stream, &mut shared, 40)?;
        let stall = Stall::new(&stream)?;
        kernels.increase(&stream, &mut shared, 60)?;
        stream.record(&event)?;
        peer.meet()?;
        peer.meet()?;
        drop((stall, shared));
        stream.synchronize()?;
        drop(event);
        gpu.device().wait_for_cleanup();
        peer.meet()
    };
    two_processes(parent, child)
}

on_both_drivers!(a_handle_opens_twice_but_not_as_the_wrong_type_or_size);
fn a_handle_opens_twice_but_not_as_the_wrong_type_or_size(gpu: &Gpu) -> Result<()> {
    let parent = |peer: &mut Peer| {
        let mut buffer = gpu.context.alloc(3)?;
        gpu.context.copy_from_host(&[1_u16, 2, 3], &mut buffer)?;
        let mut handle = buffer.export()?.to_bytes();
        (0..3).try_for_each(|_| peer.send(handle))?;
        handle[76] = 1;
        peer.send(handle)?;
        peer.meet()
    };
    let child = |peer: &mut Peer| {
        assert_eq!(kind_of(peer.import::<u32>(gpu)), ErrorKind::InvalidInput);
        let (first, second) = (peer.import::<u16>(gpu)?, peer.import::<u8>(gpu)?);
        assert_eq!(kind_of(peer.import::<u16>(gpu)), ErrorKind::OutOfBounds);
        drop(first);
        gpu.device().wait_for_cleanup();
        assert_eq!(gpu.stream()?.download(&second)?, [1, 0, 2, 0, 3, 0]);
        drop(second);
        gpu.device().wait_for_cleanup();
        peer.meet()
    };
    two_processes(parent, child)
}

on_both_drivers!(physical_memory_is_shared_by_descriptor);
fn physical_memory_is_shared_by_descriptor(gpu: &Gpu) -> Result<()> {
    let (stream, bytes) = (gpu.stream()?, gpu.context.physical_granularity()?);
    let mut buffer = gpu.context.reserve_growable::<u32>(1)?;
    let child = |descriptor: OwnedFd| {
        // SAFETY: the parent exported it, and leaves it alone while this process lives.
        buffer.map(unsafe { gpu.context.import_physical(descriptor.as_fd(), bytes) }?)?;
        drop(descriptor);
        gpu.kernels()?.increase(&stream, &mut buffer.slice_mut(1..3)?, 5)?;
        stream.synchronize()
    };
    if play_child(child)? {
        return Ok(());
    }
    let memory = gpu.context.alloc_physical(bytes, PhysicalFlags::SHAREABLE)?;
    let descriptor = memory.export()?;
    buffer.map(memory)?;
    gpu.context.copy_from_host(&[1, 2, 3, 4], &mut buffer.slice_mut(..4)?)?;
    beside_child(descriptor, || Ok(()))?;
    assert_eq!(stream.download(&buffer.slice(..4)?)?, [1, 7, 8, 4]);
    Ok(())
}

on_both_drivers!(what_cannot_be_shared_is_refused);
fn what_cannot_be_shared_is_refused(gpu: &Gpu) -> Result<()> {
    let context = &gpu.context;
    assert_eq!(kind_of(context.alloc::<u8>(0)?.export()), ErrorKind::Unsupported);
    assert_eq!(kind_of(context.new_event(EventFlags::empty())?.export()), ErrorKind::InvalidInput);
    let private = context.alloc_physical(1, PhysicalFlags::empty())?;
    assert_eq!(kind_of(private.export()), ErrorKind::InvalidInput);

    let (buffer, event) = (context.alloc::<u8>(1)?, context.new_event(EventFlags::INTERPROCESS)?);
    // SAFETY: both handles are real, and their objects live.
    let (own_buffer, own_event) = unsafe {
        (context.import_buffer::<u8>(&buffer.export()?), context.import_event(&event.export()?))
    };
    assert_eq!([kind_of(own_buffer), kind_of(own_event)], [ErrorKind::InvalidInput; 2]);
    Ok(())
}

#[test]
fn the_simulator_reports_a_buffer_freed_while_another_process_has_it() {
    simulate(Simulator::builder(), |gpu| {
        let parent = |peer: &mut Peer| {
            let buffer = gpu.context.alloc::<u8>(1)?;
            peer.send(buffer.export()?.to_bytes())?;
            peer.meet()?;
            drop(buffer);
            gpu.device().wait_for_cleanup();
            assert_eq!(violations(gpu), [ViolationKind::UseAfterFree]);
            peer.meet()
        };
        let child = |peer: &mut Peer| {
            let _open = peer.import::<u8>(gpu)?;
            peer.meet().and_then(|()| peer.meet())
        };
        two_processes(parent, child)
    });
}

#[test]
fn a_device_that_cannot_share_says_so() {
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED), |gpu| {
        assert_eq!(
            kind_of(gpu.context.new_event(EventFlags::INTERPROCESS)),
            ErrorKind::Unsupported
        );
        Ok(())
    });
    let descriptors = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    simulate(lacking(descriptors), |gpu| {
        let refused = gpu.context.alloc_physical(1, PhysicalFlags::SHAREABLE);
        assert_eq!(kind_of(refused), ErrorKind::Unsupported);
        Ok(())
    });
}
