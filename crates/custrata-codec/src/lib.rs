//! Lossless codes for floats and integers, which a GPU decodes many times faster than the link
//! carries them.
//!
//! This is plumbing for `custrata-storage`, and may change in any release. The manual
//! specifies the format.
//!
//! Packing takes two steps. Planning measures the raw bytes, and gives a [`Plan`] with the exact
//! packed length if packing pays. Encoding then fills a buffer of that length. A [`Coder`] does
//! this on a GPU, and the functions do it on the CPU, with the same plans and the same bytes.
//!
//! ```
//! use custrata_codec::Element;
//!
//! let raw: Vec<u8> = (0..10_000_i64).flat_map(|i| (i % 50).to_le_bytes()).collect();
//! let plan = custrata_codec::plan(&raw, Element::I64).expect("small numbers pack");
//! let mut packed = vec![0; plan.packed_len()];
//! custrata_codec::encode(plan, &raw, &mut packed)?;
//!
//! let mut decoded = vec![0; raw.len()];
//! custrata_codec::decode(&packed, &mut decoded)?;
//! assert!(decoded == raw && packed.len() * 10 < raw.len());
//! # Ok::<(), custrata_driver::Error>(())
//! ```
//!
//! The packed bytes have no checksum. Damaged ones may decode to wrong values, but neither decoder
//! leaves its buffers.

mod cpu;
mod format;
mod gpu;
mod plan;

pub use crate::cpu::{decode, encode, plan};
pub use crate::gpu::{ALIGNMENT, Coder};
pub use crate::plan::{Element, Plan};
