//! Devices, contexts, streams and events, and the tracking that orders work between them.

pub(crate) mod cleanup;
pub(crate) mod context;
pub(crate) mod device;
pub(crate) mod event;
mod host_function;
pub(crate) mod observe;
pub(crate) mod stream;
mod submit;
pub(crate) mod tracking;
