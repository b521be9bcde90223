//! Pools and copies.

use std::ffi::{c_int, c_void};
use std::ptr;

use custrata::MemoryKind;
use custrata::plumbing::Access;
use custrata::storage::Tier;

use crate::arguments::{In, Out, check_bytes};
use crate::blocks::{Block, BlockRange, POOLED};
use crate::handles::{self, custrata_runtime, custrata_stream};
use crate::runtime::{Owned, RuntimeState};
use crate::status::{Outcome, custrata_status, ffi_boundary, invalid};

/// Where bytes can be, from the fastest to the slowest. All but the disk have a pool.
pub type custrata_tier = c_int;

/// The GPU's memory.
pub const CUSTRATA_TIER_DEVICE: custrata_tier = 0;
/// Page-locked host memory, which streams can reach too.
pub const CUSTRATA_TIER_PINNED: custrata_tier = 1;
/// Pageable host memory.
pub const CUSTRATA_TIER_HOST: custrata_tier = 2;
/// Files in the cache folder.
pub const CUSTRATA_TIER_DISK: custrata_tier = 3;

/// Allocates at least 1 byte from a pool, aligned to 256 and with unspecified contents. The
/// stream's work may use it from now on; the host may use pinned and pageable memory at once.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_alloc(
    stream: *mut custrata_stream,
    tier: custrata_tier,
    bytes: usize,
    pointer: Out<*mut c_void>,
) -> custrata_status {
    let allocate = || {
        let Owned { inner: stream, runtime } = &*handles::get(stream)?;
        check_bytes(bytes)?;
        let block = match tier_of(tier)? {
            Tier::Device => Block::on_stream(stream.alloc(bytes)?, Access::Write, stream)?,
            Tier::Pinned => {
                let mut buffer = runtime.gpu.pinned_pool().alloc(bytes)?;
                // Waits for the work of the memory's last owner.
                buffer.write()?;
                Block::on_stream(buffer, Access::Write, stream)?
            }
            Tier::Host => {
                let mut buffer = runtime.gpu.host_pool().alloc::<u8>(bytes)?;
                Block::on_host(ptr::from_mut(&mut *buffer), Access::Write, buffer)
            }
            _ => return no_pool(),
        };
        let pointer = block.pointer();
        runtime.blocks.add(block, POOLED);
        Ok(pointer)
    };
    ffi_boundary(|| pointer.fill("pointer", allocate))
}

/// Frees what `custrata_alloc` gave, without waiting. Device and pinned memory is reused only after
/// its copies, and after all work so far on this stream and on the one it was allocated for.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_free(
    stream: *mut custrata_stream,
    pointer: *mut c_void,
) -> custrata_status {
    ffi_boundary(|| {
        let Owned { inner: stream, runtime } = &*handles::get(stream)?;
        if runtime.blocks.remove((pointer.addr(), POOLED), Some((stream, Access::Hold)))? {
            return Ok(());
        }
        invalid(format!("{pointer:p} was freed already, or is not from this runtime's pools"))
    })
}

/// Gives a pool's idle memory back to the system.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_trim(
    runtime: *mut custrata_runtime,
    tier: custrata_tier,
) -> custrata_status {
    ffi_boundary(|| {
        let gpu = &handles::get(runtime)?.gpu;
        match tier_of(tier)? {
            Tier::Device => gpu.device_pool().trim(),
            Tier::Pinned => gpu.pinned_pool().trim(),
            Tier::Host => gpu.host_pool().trim(),
            _ => return no_pool(),
        };
        Ok(())
    })
}

/// Queues a copy of at least 1 byte, and returns at once. Each side lies within one of the
/// runtime's device or pinned blocks, or an object acquired on a stream. They may not overlap.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_copy(
    stream: *mut custrata_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> custrata_status {
    ffi_boundary(|| {
        let Owned { inner: stream, runtime } = &*handles::get(stream)?;
        let mut target = runtime.blocks.require("to", to.addr(), bytes, Access::Write)?;
        let source = runtime.blocks.require("from", from.addr(), bytes, Access::Read)?;
        check_disjoint(to.addr(), from.addr(), bytes)?;
        Ok(stream.copy(&source.slice()?, &mut target.slice_mut()?)?)
    })
}

/// As `custrata_copy`, from any host memory. It returns when `from` is no longer needed, which is
/// usually before the copy has run.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_copy_from_host(
    stream: *mut custrata_stream,
    to: *mut c_void,
    from: In<c_void>,
    bytes: usize,
) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(stream)?;
        let mut target = owned.runtime.blocks.require("to", to.addr(), bytes, Access::Write)?;
        check_disjoint(to.addr(), from.address(), bytes)?;
        let _held = check_host_memory(&owned.runtime, "from", from.address(), bytes, Access::Read)?;
        // SAFETY: `bytes` is the size of both sides.
        let source = unsafe { from.bytes(bytes, "from") }?;
        Ok(owned.inner.copy_from_host(source, &mut target.slice_mut()?)?)
    })
}

/// As `custrata_copy`, to any host memory. It returns when the bytes are there.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_copy_to_host(
    stream: *mut custrata_stream,
    mut to: Out<c_void>,
    from: *const c_void,
    bytes: usize,
) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(stream)?;
        let source = owned.runtime.blocks.require("from", from.addr(), bytes, Access::Read)?;
        check_disjoint(to.address(), from.addr(), bytes)?;
        let _held = check_host_memory(&owned.runtime, "to", to.address(), bytes, Access::Write)?;
        // SAFETY: `bytes` is the size of both sides.
        let target = unsafe { to.bytes(bytes, "to") }?;
        Ok(owned.inner.copy_to_host(&source.slice()?, target)?)
    })
}

pub(crate) fn tier_of(tier: custrata_tier) -> Outcome<Tier> {
    match tier {
        CUSTRATA_TIER_DEVICE => Ok(Tier::Device),
        CUSTRATA_TIER_PINNED => Ok(Tier::Pinned),
        CUSTRATA_TIER_HOST => Ok(Tier::Host),
        CUSTRATA_TIER_DISK => Ok(Tier::Disk),
        _ => invalid(format!("`tier` is {tier}; use a `CUSTRATA_TIER_` constant")),
    }
}

fn no_pool<T>() -> Outcome<T> {
    invalid("the disk has no pool; create an object, and evict it there")
}

fn check_disjoint(to: usize, from: usize, bytes: usize) -> Outcome {
    check_bytes(bytes)?;
    if to.abs_diff(from) < bytes { invalid("`to` and `from` overlap") } else { Ok(()) }
}

/// Checks that the host can access this memory. If the memory is one of the runtime's blocks, this
/// also waits for conflicting copies, and the result keeps the block alive.
pub(crate) fn check_host_memory(
    runtime: &RuntimeState,
    name: &'static str,
    address: usize,
    bytes: usize,
    access: Access,
) -> Outcome<Option<BlockRange>> {
    let known = runtime.gpu.context().pointer_info(address as u64)?;
    if known.is_some_and(|info| info.kind == MemoryKind::Device) {
        return invalid(format!("`{name}` is device memory, and must be the host's"));
    }
    let span = runtime.blocks.find(name, address, bytes, access)?;
    span.iter().try_for_each(|span| span.wait(access))?;
    Ok(span)
}
