//! A GPU runtime on the CUDA driver API.

pub use custrata_driver::*;
#[cfg(feature = "sim")]
pub use custrata_sim as sim;
pub use {custrata_info as info, custrata_pool as pool, custrata_storage as storage};
