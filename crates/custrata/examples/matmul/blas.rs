//! Finding cuBLAS, and its errors.

use std::sync::Arc;

use cudarc::cublas::CudaBlas;
use cudarc::cublas::result::CublasError;
use cudarc::driver::CudaStream;
use custrata::{Error, ErrorKind, Result};

pub fn open(stream: &Arc<CudaStream>) -> Result<CudaBlas> {
    // SAFETY: the library on the loader's path is trusted.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        let message = "cuBLAS was not found; add the folder of libcublas.so to LD_LIBRARY_PATH";
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    CudaBlas::new(stream.clone()).map_err(failed)
}

pub fn failed(error: CublasError) -> Error {
    Error::new(ErrorKind::Other, format!("cuBLAS failed with {:?}", error.0))
}
