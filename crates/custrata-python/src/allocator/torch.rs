//! The functions that PyTorch calls. None unwinds: what must throw goes through `shim.cpp`, which
//! does so after Rust has returned.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use custrata::plumbing::catch_panic;
use custrata::plumbing::sync::RwLock;
use custrata::{Error, ErrorKind, Result};

use super::Allocator;
use super::graphs::PoolId;
use super::streams::{Keeper, StreamHandle};

/// PyTorch's hooks take no argument of ours, so the allocator is global. The lock is written only
/// while no hook is at work, so an observer that frees a tensor can read it again.
static SERVING: RwLock<Option<Arc<Allocator>>> = RwLock::new(None);

/// This type and the three below have the same layout in `shim.cpp`.
#[repr(C)]
struct Failure {
    is_out_of_memory: bool,
    message: [u8; 1024],
}

#[repr(C)]
struct Fallible {
    allocate: unsafe extern "C" fn(usize, c_int, usize, *mut u64, *mut Failure) -> bool,
    set_fraction: unsafe extern "C" fn(f64, c_int, *mut Failure) -> bool,
    available: unsafe extern "C" fn(c_int, *mut usize, *mut Failure) -> bool,
}

#[repr(C)]
struct CurrentStream {
    handle: usize,
    is_known: bool,
    /// PyTorch never destroys the streams that it has made.
    is_torchs_own: bool,
}

#[repr(C)]
struct Restored {
    address: u64,
    bytes: usize,
}

unsafe extern "C" {
    fn custrata_shim_connect(fallible: Fallible, torch_library: *const c_char);
    safe fn custrata_shim_current_stream(device: c_int) -> CurrentStream;
    pub(super) safe fn custrata_shim_override_methods();
    safe fn custrata_shim_can_restore() -> bool;
    fn custrata_shim_hand_over(blocks: *const Restored, count: usize);
    // These throw, so only PyTorch calls them.
    fn custrata_shim_allocate();
    fn custrata_shim_set_fraction();
}

/// Makes `allocator` the one behind the hooks, and returns their addresses. `library` is loaded,
/// and PyTorch's symbols are found through it.
pub(super) fn serve(allocator: Arc<Allocator>, library: &CStr) -> [(&'static str, usize); 9] {
    let mut serving = SERVING.write();
    // SAFETY: the text outlives the call, and no hook is at work.
    unsafe {
        custrata_shim_connect(Fallible { allocate, set_fraction, available }, library.as_ptr())
    };
    *serving = Some(allocator);
    [
        ("allocate", custrata_shim_allocate as *const ()),
        ("free", free as *const ()),
        ("set_record_stream_fn", record_stream as *const ()),
        ("set_reset_fn", empty_cache as *const ()),
        ("set_memory_fraction_fn", custrata_shim_set_fraction as *const ()),
        ("set_base_alloc_fn", base_allocation as *const ()),
        ("set_begin_allocate_to_pool", begin_capture as *const ()),
        ("set_end_allocate_to_pool_fn", end_capture as *const ()),
        ("set_release_pool", release_pool as *const ()),
    ]
    .map(|(name, function)| (name, function.expose_provenance()))
}

pub(super) fn stop_serving() -> Option<Arc<Allocator>> {
    SERVING.write().take()
}

/// Allocates blocks of a private pool again, for PyTorch to take over in its next
/// `setCheckpointPoolState` on this thread.
pub(super) fn restore(
    allocator: &Allocator,
    device: usize,
    pool: PoolId,
    blocks: &[(u64, usize)],
) -> Result<()> {
    if !custrata_shim_can_restore() {
        let message = "custrata cannot restore graph memory in this release of PyTorch; use 2.11, \
                       or compile without CUDA graphs";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let device = allocator.open(device)?;
    device.restore(pool, blocks)?;
    blocks.iter().for_each(|(address, _)| allocator.observers.allocated(device, *address));
    let blocks: Vec<_> =
        blocks.iter().map(|&(address, bytes)| Restored { address, bytes }).collect();
    // SAFETY: the pointer and the count are those of a live list, which the shim copies.
    unsafe { custrata_shim_hand_over(blocks.as_ptr(), blocks.len()) };
    Ok(())
}

#[inline]
fn serving<R>(hook: impl FnOnce(&Allocator) -> Result<R>) -> Result<R> {
    let missing = || Error::new(ErrorKind::ShutDown, "custrata's allocator is not installed");
    catch_panic("the allocator", || hook(SERVING.read().as_ref().ok_or_else(missing)?))?
}

/// For the hooks that cannot report a failure.
#[inline]
fn serving_quietly(hook: impl FnOnce(&Allocator) -> Option<()>) {
    _ = serving(|allocator| Ok(hook(allocator)));
}

/// Writes the value or the failure, and says whether it was the value.
///
/// # Safety
/// Both pointers can be written.
#[inline]
unsafe fn report<T>(outcome: Result<T>, value: *mut T, failure: *mut Failure) -> bool {
    #[cold]
    fn describe(error: &Error) -> Failure {
        let is_out_of_memory = error.kind() == ErrorKind::OutOfMemory;
        let prefix = if is_out_of_memory { "" } else { "custrata: " };
        let (text, mut message) = (format!("{prefix}{error}"), [0; _]);
        let len = text.floor_char_boundary(message.len() - 1);
        message[..len].copy_from_slice(&text.as_bytes()[..len]);
        Failure { is_out_of_memory, message }
    }
    // SAFETY: by the caller's promise.
    unsafe { outcome.map(|ok| value.write(ok)).map_err(|e| failure.write(describe(&e))).is_ok() }
}

unsafe extern "C" fn allocate(
    bytes: usize,
    device: c_int,
    stream: usize,
    address: *mut u64,
    failure: *mut Failure,
) -> bool {
    let outcome = serving(|allocator| {
        if bytes == 0 {
            return Ok(0);
        }
        let (on_device, handle) = (allocator.open(device as usize)?, StreamHandle::new(stream));
        let miss = || {
            let current = custrata_shim_current_stream(device);
            let lasts = current.is_torchs_own && current.handle == stream;
            // SAFETY: PyTorch names a living stream of the device, and its own streams need no
            // keeper.
            unsafe { on_device.miss(handle, lasts.then(|| Box::new(()) as Keeper), bytes) }
                .map_err(|error| allocator.observers.failed(on_device, bytes, handle, error))
        };
        // SAFETY: PyTorch names a living stream of the device.
        let address = unsafe { on_device.hit(handle, bytes) }.map_or_else(miss, Ok)?;
        allocator.observers.allocated(on_device, address);
        Ok(address)
    });
    // SAFETY: the shim gives its locals.
    unsafe { report(outcome, address, failure) }
}

unsafe extern "C" fn free(address: u64, _bytes: usize, device: c_int, _stream: usize) {
    serving_quietly(|allocator| {
        let device = allocator.opened(device as usize)?;
        allocator.observers.freeing(device, address);
        // SAFETY: PyTorch frees a block after its last use, and has recorded its other streams.
        unsafe { device.free(address) };
        Some(())
    });
}

unsafe extern "C" fn record_stream(address: u64, stream: usize) {
    // SAFETY: PyTorch needs a recorded stream to stay alive for its own allocator too.
    serving_quietly(|allocator| unsafe {
        allocator.record_stream(address, StreamHandle::new(stream))
    });
}

extern "C" fn empty_cache() {
    serving_quietly(|allocator| {
        allocator.trim();
        allocator.all_opened().for_each(|device| allocator.observers.history.trimmed(device));
        Some(())
    });
}

unsafe extern "C" fn set_fraction(fraction: f64, device: c_int, failure: *mut Failure) -> bool {
    let outcome = serving(|allocator| {
        let pool = allocator.open(device as usize)?.pool();
        let total = pool.context().memory_info()?.total_bytes;
        pool.set_limit((fraction < 1.0).then_some((total as f64 * fraction) as usize));
        Ok(())
    });
    // SAFETY: the shim gives its local.
    unsafe { report(outcome, &mut (), failure) }
}

unsafe extern "C" fn available(device: c_int, bytes: *mut usize, failure: *mut Failure) -> bool {
    // SAFETY: the shim gives its local and PyTorch's.
    unsafe {
        report(
            serving(|allocator| allocator.open(device as usize)?.available_bytes()),
            bytes,
            failure,
        )
    }
}

/// PyTorch's `getBaseAllocation`. Each block counts as an allocation of its own.
extern "C" fn base_allocation(address: *mut c_void, size: Option<&mut usize>) -> *mut c_void {
    serving_quietly(|allocator| {
        let block = allocator.all_opened().find_map(|d| d.block_at(address.addr() as u64))?;
        *size? = block.bytes;
        Some(())
    });
    address
}

/// PyTorch calls this just before the current stream begins a capture. PyTorch's filter, which
/// comes third, is left alone: it can dangle after a failed capture.
extern "C" fn begin_capture(device: c_int, pool: PoolId) {
    serving_quietly(|allocator| {
        let on_device = allocator.open(device as usize).ok()?;
        on_device.release_ended_graphs();
        let captures = &on_device.captures;
        captures.retain(pool);
        let origin = Some(custrata_shim_current_stream(device)).filter(|stream| stream.is_known)?;
        // SAFETY: PyTorch's own streams last.
        unsafe { captures.announce(StreamHandle::new(origin.handle), origin.is_torchs_own, pool) };
        Some(())
    });
}

extern "C" fn end_capture(device: c_int, pool: PoolId) {
    serving_quietly(|allocator| allocator.opened(device as usize).map(|d| d.captures.end(pool)));
}

/// PyTorch calls this once for each `begin_capture`. The memory goes once the graphs are gone too.
extern "C" fn release_pool(device: c_int, pool: PoolId) {
    serving_quietly(|allocator| {
        allocator.opened(device as usize).map(|device| device.captures.release(pool))
    });
}
