//! Stored objects.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use custrata::plumbing::Access;
use custrata::plumbing::sync::{AtomicU64, Mutex, Ordering};
use custrata::storage::{Acquire, Stored, WorkingSet};
use custrata::{Result, Stream};

use crate::arguments::{In, Out, check_bytes};
use crate::blocks::{Block, Key, POOLED};
use crate::handles::{self, HandleType, custrata_object, custrata_runtime, custrata_stream};
use crate::memory::{check_host_memory, custrata_tier, tier_of};
use crate::runtime::Owned;
use crate::status::*;

/// `CUSTRATA_READ` or `CUSTRATA_WRITE`, optionally with `| CUSTRATA_NO_WAIT`.
pub type custrata_access = c_int;

/// Reading, which is shared with other readers.
pub const CUSTRATA_READ: custrata_access = 1;
/// Reading and writing, with no other holder. It includes `CUSTRATA_READ`.
pub const CUSTRATA_WRITE: custrata_access = 3;
/// Fails with `CUSTRATA_ERROR_BUSY` in place of waiting for a holder, for a transfer under way or,
/// on the host, for the GPU.
pub const CUSTRATA_NO_WAIT: custrata_access = 4;

/// Stores a copy of at least 1 byte of host memory. If `data` is null it stores zeros, which take
/// no room until they are acquired.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_create(
    runtime: *mut custrata_runtime,
    data: In<c_void>,
    bytes: usize,
    object: Out<*mut custrata_object>,
) -> custrata_status {
    let create = || {
        let state = handles::get(runtime)?;
        check_bytes(bytes)?;
        if data.is_null() {
            return add(runtime, state.gpu.storage().zeros(bytes)?);
        }
        let _held = check_host_memory(&state, "data", data.address(), bytes, Access::Read)?;
        // SAFETY: `bytes` is the size of `data`.
        add(runtime, state.gpu.storage().insert(unsafe { data.bytes(bytes, "data") }?)?)
    };
    ffi_boundary(|| object.fill("object", create))
}

/// Destroys an object that nobody holds, without waiting. What it persisted stays.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_destroy(object: *mut custrata_object) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(object)?;
        let mut acquisitions = owned.inner.acquisitions.lock();
        if acquisitions.as_ref().is_some_and(|acquisitions| !acquisitions.is_empty()) {
            return fail(CUSTRATA_ERROR_BUSY, "the object is acquired; release it first");
        }
        *acquisitions = None;
        handles::remove(object)
    })
}

/// The object's size in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_size(
    object: *mut custrata_object,
    bytes: Out<usize>,
) -> custrata_status {
    ffi_boundary(|| bytes.fill("bytes", || Ok(handles::get(object)?.inner.stored.len())))
}

/// Brings the object to the device, and gives a pointer that the stream's work may use until the
/// release. With a null stream it brings it to the host, and waits for the GPU's work on it.
///
/// It waits for holders on other threads as a read-write lock does. A conflict with this thread's
/// own hold gives `CUSTRATA_ERROR_BUSY`, and a lack of room that only a release could cure gives
/// `CUSTRATA_ERROR_OUT_OF_MEMORY`.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_acquire(
    object: *mut custrata_object,
    stream: *mut custrata_stream,
    access: custrata_access,
    pointer: Out<*mut c_void>,
) -> custrata_status {
    static NEXT_ACQUISITION: AtomicU64 = AtomicU64::new(POOLED + 1);
    let acquire = || {
        let owned = handles::get(object)?;
        let stream = owned.stream_or_host(stream)?;
        let may_wait = access & CUSTRATA_NO_WAIT == 0;
        let access = match access & !CUSTRATA_NO_WAIT {
            CUSTRATA_READ => Access::Read,
            CUSTRATA_WRITE => Access::Write,
            _ => return invalid(format!("`access` is {access}; use `CUSTRATA_READ` or `_WRITE`")),
        };
        owned.refuse_deadlock(access)?;
        let block = owned.acquire_block(stream.as_ref(), access, may_wait)?;
        let (pointer, mut acquisitions) = (block.pointer(), owned.inner.acquisitions.lock());
        let Some(acquisitions) = &mut *acquisitions else {
            return fail(CUSTRATA_ERROR_INVALID_HANDLE, "another thread destroyed the object");
        };
        let key = owned.runtime.blocks.add(block, NEXT_ACQUISITION.fetch_add(1, Ordering::Relaxed));
        acquisitions.push(Acquisition { key, stream, access, thread: thread::current().id() });
        Ok(pointer)
    };
    ffi_boundary(|| pointer.fill("pointer", acquire))
}

/// Ends one acquire that named this stream, or null. It does not wait: whatever happens to the
/// object next follows all work so far on the stream.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_release(
    object: *mut custrata_object,
    stream: *mut custrata_stream,
) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(object)?;
        let (stream, me) = (owned.stream_or_host(stream)?, thread::current().id());
        let mut acquisitions = owned.inner.acquisitions.lock();
        let matching = acquisitions
            .iter()
            .flatten()
            .enumerate()
            .filter(|(_, acquisition)| acquisition.stream == stream);
        let Some((index, acquisition)) =
            matching.max_by_key(|(_, acquisition)| acquisition.thread == me)
        else {
            return invalid("the object is not acquired there; pass the stream of the acquire");
        };
        owned
            .runtime
            .blocks
            .remove(acquisition.key, stream.as_ref().map(|stream| (stream, acquisition.access)))?;
        acquisitions.iter_mut().for_each(|acquisitions| _ = acquisitions.swap_remove(index));
        Ok(())
    })
}

/// Starts to bring the object to the device, and returns at once. This is only a hint.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_prefetch(
    object: *mut custrata_object,
    stream: *mut custrata_stream,
) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(object)?;
        Ok(owned.inner.stored.prefetch(&owned.stream(stream)?)?)
    })
}

/// Moves the object down to `tier` from all tiers above it.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_evict(
    object: *mut custrata_object,
    tier: custrata_tier,
) -> custrata_status {
    ffi_boundary(|| Ok(handles::get(object)?.inner.stored.evict_to(tier_of(tier)?)?))
}

/// Writes the object to the cache folder under a UTF-8 key, atomically and durably, in place of
/// whatever the key held. It first waits for a writer, as an acquire does. Call it again to save
/// later changes.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_persist(
    object: *mut custrata_object,
    key: In<c_char>,
) -> custrata_status {
    ffi_boundary(|| {
        let owned = handles::get(object)?;
        owned.refuse_deadlock(Access::Read)?;
        Ok(owned.inner.stored.persist(key.text("key")?)?)
    })
}

/// Opens what any process persisted under `key`, or gives `CUSTRATA_ERROR_NOT_FOUND`. It is read
/// when it is first acquired.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_open(
    runtime: *mut custrata_runtime,
    key: In<c_char>,
    object: Out<*mut custrata_object>,
) -> custrata_status {
    let open = || {
        let (state, key) = (handles::get(runtime)?, key.text("key")?);
        state.gpu.storage().open(key)?.map_or_else(|| no_key(key), |stored| add(runtime, stored))
    };
    ffi_boundary(|| object.fill("object", open))
}

/// Removes a key from the cache folder, or gives `CUSTRATA_ERROR_NOT_FOUND`. Objects that are open
/// keep their bytes.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_object_remove(
    runtime: *mut custrata_runtime,
    key: In<c_char>,
) -> custrata_status {
    ffi_boundary(|| {
        let (state, key) = (handles::get(runtime)?, key.text("key")?);
        if state.gpu.storage().remove(key)? { Ok(()) } else { no_key(key) }
    })
}

pub(crate) struct ObjectState {
    stored: Stored<u8>,
    /// `None` once the object is destroyed.
    acquisitions: Mutex<Option<Vec<Acquisition>>>,
}

/// An acquire that has not been released.
struct Acquisition {
    key: Key,
    stream: Option<Stream>,
    access: Access,
    thread: ThreadId,
}

impl HandleType for custrata_object {
    type Value = Owned<ObjectState>;
    const NAME: &str = "object";
}

fn add(runtime: *mut custrata_runtime, stored: Stored<u8>) -> Outcome<*mut custrata_object> {
    let inner = ObjectState { stored, acquisitions: Mutex::new(Some(Vec::new())) };
    Ok(handles::add(Owned { inner, runtime: handles::get(runtime)? }, Some(runtime.addr())))
}

fn no_key<T>(key: &str) -> Outcome<T> {
    fail(CUSTRATA_ERROR_NOT_FOUND, format!("the cache folder has no key {key:?}"))
}

fn acquire_guard<W: WorkingSet<P>, P>(request: Acquire<W, P>, may_wait: bool) -> Result<W::Guards> {
    if may_wait { request.wait() } else { request.try_now() }
}

impl Owned<ObjectState> {
    fn stream(&self, stream: *mut custrata_stream) -> Outcome<Stream> {
        let stream = handles::get(stream)?;
        if !Arc::ptr_eq(&stream.runtime, &self.runtime) {
            let message = "the stream and the object belong to different runtimes";
            return fail(CUSTRATA_ERROR_INVALID_HANDLE, message);
        }
        Ok(stream.inner.clone())
    }

    fn stream_or_host(&self, stream: *mut custrata_stream) -> Outcome<Option<Stream>> {
        (!stream.is_null()).then(|| self.stream(stream)).transpose()
    }

    fn refuse_deadlock(&self, access: Access) -> Outcome {
        let me = thread::current().id();
        let conflicts = |acquisition: &Acquisition| {
            acquisition.thread == me && acquisition.access.max(access) == Access::Write
        };
        if self.inner.acquisitions.lock().iter().flatten().any(conflicts) {
            return fail(CUSTRATA_ERROR_BUSY, "this thread holds the object; release it first");
        }
        Ok(())
    }

    fn acquire_block(
        &self,
        stream: Option<&Stream>,
        access: Access,
        may_wait: bool,
    ) -> Result<Block> {
        let (storage, stored) = (self.runtime.gpu.storage(), &self.inner.stored);
        match (stream, access) {
            (Some(stream), Access::Write) => {
                let guard = acquire_guard(storage.acquire(stored.unique(), stream), may_wait)?;
                Block::on_stream(guard, access, stream)
            }
            (Some(stream), _) => {
                let guard = acquire_guard(storage.acquire(stored.shared(), stream), may_wait)?;
                Block::on_stream(guard, access, stream)
            }
            (None, Access::Write) => {
                let mut guard = acquire_guard(storage.acquire_on_host(stored.unique()), may_wait)?;
                Ok(Block::on_host(ptr::from_mut(&mut *guard), access, guard))
            }
            (None, _) => {
                let guard = acquire_guard(storage.acquire_on_host(stored.shared()), may_wait)?;
                Ok(Block::on_host(ptr::from_ref(&*guard), access, guard))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use custrata::Runtime;
    use custrata::sim::Simulator;
    use custrata::sys::CUresult;

    use super::*;
    use crate::blocks::Blocks;
    use crate::memory::custrata_free;
    use crate::runtime::RuntimeState;

    #[test]
    fn a_fault_keeps_no_object_held_and_no_block_allocated() -> Result<()> {
        let sim = Simulator::new();
        let gpu = Runtime::builder().driver(&sim.driver()).build()?;
        let (inner, stored) = (gpu.stream(), gpu.storage().insert(&[7_u8])?);
        let state = RuntimeState { gpu, blocks: Blocks::default(), streams: Mutex::default() };
        let runtime = handles::add::<custrata_runtime>(state, None);
        let (state, object) = handles::get(runtime).ok().zip(add(runtime, stored).ok()).unwrap();
        let stream = handles::add(Owned { inner: inner.clone(), runtime: state.clone() }, None);

        let owned = handles::get(object).ok().unwrap();
        let (access, thread) = (Access::Read, thread::current().id());
        let key = state.blocks.add(owned.acquire_block(Some(&inner), access, true)?, POOLED + 1);
        let acquisition = Acquisition { key, stream: Some(inner.clone()), access, thread };
        *owned.inner.acquisitions.lock() = Some(vec![acquisition]);
        let block = Block::on_stream(inner.alloc(1)?, Access::Write, &inner)?;
        let pointer = block.pointer();
        state.blocks.add(block, POOLED);
        inner.synchronize()?;

        sim.fail_call(0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        assert!(state.gpu.context().synchronize().is_err_and(|error| error.ends_all_work()));
        assert_eq!(custrata_object_release(object, stream), CUSTRATA_OK);
        assert_eq!(*owned.inner.stored.write_host()?, [7]);
        assert_eq!(custrata_object_destroy(object), CUSTRATA_OK);
        assert_eq!(custrata_free(stream, pointer), CUSTRATA_OK);
        assert_eq!(custrata_free(stream, pointer), CUSTRATA_ERROR_INVALID_ARGUMENT);
        Ok(())
    }
}
