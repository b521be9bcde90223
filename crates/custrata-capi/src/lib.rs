//! The C API of custrata: streams, memory pools and out-of-core storage on the CUDA driver.
//!
//! - A function that can fail returns a `custrata_status`, which is 0 on success. After a failure
//!   `custrata_last_error` says why, and an output handle or pointer is null.
//! - Handles, and pointers to custrata's memory, are checked. Any other pointer must be null or
//!   valid for what its function reads or writes.
//! - Any thread may call any function, but none may use a runtime while another destroys it.

#![expect(non_camel_case_types, reason = "the names are those of the header")]

// `cargo xtask codegen` puts the `pub` items of these modules into the header, in this order.
mod status;

mod handles;

mod runtime;

mod stream;

mod memory;

mod object;

mod stats;

mod arguments;
mod blocks;
