//! Memory and events that cross processes.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::sync::OnceLock;
use std::thread;

use custrata::sim::Simulator;
use custrata::{Device, EventFlags, EventHandle, MemoryHandle, PhysicalFlags, Result};
use custrata_testkit::{child_process, child_role};

use super::Fixture;

/// The role of the process that [`export`] runs in.
pub const EXPORTER: &str = "exporter";

/// Offers a buffer and an event on standard error, until standard input ends.
pub fn export() -> Result<()> {
    let stream = Device::new(&Simulator::new().driver(), 0)?.new_stream()?;
    let buffer = stream.upload(&[1_u32, 2])?;
    let event = stream.context().new_event(EventFlags::INTERPROCESS)?;
    let handles = [&buffer.export()?.to_bytes()[..], &event.export()?.to_bytes()].concat();
    stream.record(&event)?;
    stream.synchronize()?;
    io::stderr().write_all(&handles)?;
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

/// Only a sweeping process has an exporter, which starts in the first run, on the test's thread.
fn exports() -> Option<(MemoryHandle, EventHandle)> {
    static EXPORTS: OnceLock<(Child, MemoryHandle, EventHandle)> = OnceLock::new();
    let start = || {
        assert_ne!(thread::current().name(), Some("program"));
        let mut command = child_process(EXPORTER);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let (mut child, mut memory, mut event) = (command.spawn().unwrap(), [0; _], [0; _]);
        let offers = child.stderr.as_mut().unwrap();
        offers.read_exact(&mut memory).and_then(|()| offers.read_exact(&mut event)).unwrap();
        (child, MemoryHandle::from_bytes(memory), EventHandle::from_bytes(event))
    };
    child_role().filter(|role| role == "sweeper")?;
    let (_, memory, event) = EXPORTS.get_or_init(start);
    Some((*memory, *event))
}

pub fn sharing(fixture: &Fixture) -> Result<()> {
    let (context, stream) = (&fixture.context, ok!(fixture.stream()));
    let (buffer, event) =
        (ok!(context.alloc::<u32>(4)), ok!(context.new_event(EventFlags::INTERPROCESS)));
    ok!(buffer.export());
    ok!(event.export());
    let bytes = ok!(context.physical_granularity());
    let memory = ok!(context.alloc_physical(bytes, PhysicalFlags::SHAREABLE));
    let descriptor = ok!(memory.export());
    // SAFETY: nothing maps the memory.
    assert_eq!(ok!(unsafe { context.import_physical(descriptor.as_fd(), bytes) }).bytes(), bytes);

    let Some((memory, event)) = exports() else { return Ok(()) };
    // SAFETY: the exporter keeps both, and uses them no more.
    let (theirs, event) =
        unsafe { (ok!(context.import_buffer::<u32>(&memory)), ok!(context.import_event(&event))) };
    ok!(stream.wait_for_event(&event));
    assert_eq!(ok!(stream.download(&theirs)), [1, 2]);
    Ok(())
}
