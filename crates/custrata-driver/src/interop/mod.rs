//! Bridges to other CUDA crates, each behind the feature of its name.

#[cfg(feature = "cuda-driver-sys")]
pub mod cuda_driver_sys;
#[cfg(feature = "cudarc")]
pub mod cudarc;

use crate::base::error::ForeignFailure;
use crate::sys::CUresult;
use crate::{Error, ErrorKind};

fn failure(call: &'static str, status: u32) -> Error {
    let status = CUresult(status);
    Error::new(ErrorKind::of_status(status), ForeignFailure { call, status })
}
