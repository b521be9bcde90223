//! Streams.

use std::ptr;

use custrata::Stream;
use custrata::sys::CUstream;

use crate::arguments::Out;
use crate::handles::{self, HandleType, custrata_runtime, custrata_stream};
use crate::runtime::Owned;
use crate::status::{custrata_status, ffi_boundary};

/// The next of the runtime's streams, in turn. None of them waits for the default stream.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_stream_next(
    runtime: *mut custrata_runtime,
    stream: Out<*mut custrata_stream>,
) -> custrata_status {
    let next = || {
        let state = handles::get(runtime)?;
        let inner = state.gpu.stream();
        let number = *state.streams.lock().entry(inner.id()).or_insert_with(|| {
            let owned = Owned { inner, runtime: state.clone() };
            handles::add::<custrata_stream>(owned, Some(runtime.addr())).addr()
        });
        Ok(ptr::without_provenance_mut(number))
    };
    ffi_boundary(|| stream.fill("stream", next))
}

/// The stream as a `CUstream` or `cudaStream_t` of the device's primary context, for your own
/// kernels. It is valid while the runtime lives. Never destroy it, nor call custrata on it while
/// you capture it.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_stream_raw(
    stream: *mut custrata_stream,
    raw: Out<CUstream>,
) -> custrata_status {
    ffi_boundary(|| raw.fill("raw", || Ok(handles::get(stream)?.inner.share_raw()?)))
}

/// Makes the later work of `stream` wait for all work so far on `other`, yours too. The host does
/// not wait.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_stream_wait(
    stream: *mut custrata_stream,
    other: *mut custrata_stream,
) -> custrata_status {
    ffi_boundary(|| {
        Ok(handles::get(stream)?.inner.wait_for(&handles::get(other)?.inner.checkpoint()?)?)
    })
}

/// Blocks until all work on the stream is done.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_stream_synchronize(stream: *mut custrata_stream) -> custrata_status {
    ffi_boundary(|| Ok(handles::get(stream)?.inner.synchronize()?))
}

impl HandleType for custrata_stream {
    type Value = Owned<Stream>;
    const NAME: &str = "stream";
}
