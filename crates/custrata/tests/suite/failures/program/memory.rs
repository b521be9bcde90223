//! Every kind of memory, and copies between them.

use custrata::plumbing::Route;
use custrata::{Advice, Attachment, KIB, Location, MIB, MemoryKind, PinnedFlags, Result};

use super::Fixture;

pub fn device_memory(fixture: &Fixture) -> Result<()> {
    let (context, first, second) = (&fixture.context, ok!(fixture.stream()), ok!(fixture.stream()));
    let mut words = ok!(first.zeros::<u64>(4));
    ok!(second.fill(&mut words.slice_mut(1..2)?.cast::<u16>()?, 0x0102));
    ok!(second.fill(&mut words.slice_mut(..1)?.cast::<u8>()?, 1));
    ok!(second.fill(&mut words.slice_mut(2..3)?, 0x0102_0304_0102_0304));
    ok!(first.fill(&mut words.slice_mut(3..)?, 1 << 40 | 5));
    let info = ok!(context.pointer_info(words.address()));
    assert_eq!(info.map(|info| info.kind), Some(MemoryKind::Device));

    let ((front, mut back), mut read) = (words.into_split(2)?, [0; 2]);
    ok!(context.copy_to_host(&back, &mut read));
    assert_eq!(read, [0x0102_0304_0102_0304, 1 << 40 | 5]);
    ok!(context.copy(&front, &mut back));
    ok!(context.copy_from_host(&[9], &mut back.slice_mut(..1)?));
    assert_eq!(ok!(second.download(&back)), [9, 0x0102_0102_0102_0102]);
    // Dropped while it is pending.
    ok!(first.copy(&front, &mut back));
    Ok(())
}

#[repr(align(4096))]
struct Page([u32; 1024]);

struct OwnedPage(Box<Page>);

impl AsMut<[u32]> for OwnedPage {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0.0
    }
}

pub fn host_memory(fixture: &Fixture) -> Result<()> {
    let (context, stream) = (&fixture.context, ok!(fixture.stream()));
    let mut combined = ok!(context.alloc_pinned_with::<u32>(1024, PinnedFlags::all()));
    let mut registered = ok!(context.register_host(OwnedPage(Box::new(Page([0; 1024])))));
    let mut managed = ok!(context.alloc_managed::<u32>(1024));
    ok!(combined.write()).fill(4);
    ok!(stream.copy(&combined, &mut managed));
    ok!(context.advise_managed(&managed, Advice::ReadMostly(true)));
    ok!(stream.prefetch_managed(&managed, Location::Device(fixture.device())));
    // SAFETY: every stream may use it.
    ok!(unsafe { stream.attach_managed(&mut managed, Attachment::Global) });
    ok!(managed.with_host(|values| values[0] += 1));
    ok!(stream.copy(&managed, &mut registered));
    assert_eq!(ok!(registered.read())[..2], [5, 4]);
    ok!(stream.copy(&combined, &mut registered));
    Ok(())
}

pub fn virtual_memory(fixture: &Fixture) -> Result<()> {
    let (stream, mut bytes) =
        (ok!(fixture.stream()), ok!(fixture.context.reserve_growable::<u8>(64 * MIB)));
    ok!(bytes.grow_to(4));
    ok!(stream.fill(&mut bytes, 1));
    let last = ok!(fixture.context.physical_granularity());
    ok!(bytes.grow_to(last + 1));
    ok!(stream.fill(&mut bytes.slice_mut(last..)?, 2));
    let mut memory = ok!(bytes.unmap());
    ok!(bytes.map(memory.take().unwrap()).map_err(|refused| {
        let error = refused.error().clone();
        memory = Some(refused.into_inner());
        error
    }));
    assert_eq!(ok!(stream.download(&bytes.slice(last..=last)?)), [2]);
    let bytes = bytes.into_buffer();
    assert_eq!(ok!(stream.download(&bytes.slice(..4)?)), [1; 4]);
    Ok(())
}

pub fn driver_pool(fixture: &Fixture) -> Result<()> {
    let (pool, other) = (ok!(fixture.context.driver_pool()), ok!(fixture.stream()));
    ok!(pool.set_release_threshold(MIB));
    let stream = ok!(pool.attach(&ok!(fixture.stream())));
    drop(ok!(stream.zeros::<u32>(4)));
    let (from, mut to) = (ok!(stream.upload(&[1_u32, 2])), ok!(stream.alloc(2)));
    ok!(other.copy(&from, &mut to));
    drop(from);
    assert_eq!(ok!(stream.download(&to)), [1, 2]);
    ok!(pool.stats());
    ok!(pool.trim_to(0));
    Ok(())
}

pub fn transfers(fixture: &Fixture) -> Result<()> {
    const STAGED: Route = Route::Staged { piece: 4 * KIB, threads: 2 };
    let (stream, sent) = (ok!(fixture.stream()), Vec::from_iter(0..3000_u32));
    let (mut whole, mut received) = (ok!(stream.alloc(sent.len())), vec![0; sent.len()]);
    ok!(stream.copy_from_host_by(STAGED, &sent, &mut whole));
    ok!(stream.copy_to_host_by(STAGED, &whole, &mut received));
    assert!(received == sent);

    let mut gathered = ok!(stream.alloc::<u32>(4));
    let wanted = [whole.slice(8..10)?, whole.slice(..2)?];
    ok!(stream.copy_batch(wanted.into_iter().zip(gathered.chunks_mut(2)?)));
    assert_eq!(ok!(stream.download(&gathered)), [8, 9, 0, 1]);
    Ok(())
}
