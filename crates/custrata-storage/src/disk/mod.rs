//! The disk tier's files. It knows bytes and folders, and nothing of the GPU.
//!
//! Each process that opens a [`Folder`] gets a *session*: a subfolder for its temporary files,
//! which it marks as alive with a lock. A [`Writer`] fills a file there and becomes a [`Blob`],
//! which reads the file. A persistent object has a second name for the same file, made from its
//! key. So replacing a key is one rename, and a `Blob` keeps its value without holding a
//! descriptor. Small temporary objects have no file of their own, but are appended to shared
//! *segments*. Files are deleted in the background, and count against the quota until they are
//! gone.
//!
//! `docs/disk-format.md` specifies what is on the disk.

mod batch;
mod blob;
mod catalog;
mod deleter;
mod error;
mod faults;
mod file_ref;
mod folder;
mod format;
mod holes;
pub mod inspect;
mod listing;
mod names;
mod os;
mod pieces;
mod quota;
mod scope;
mod segment;
mod session;
mod spill;
mod state;
mod sweep;
mod writer;

pub use self::blob::Blob;
pub use self::error::DiskFull;
pub use self::faults::{Fault, FaultHook, Operation};
pub use self::folder::{Folder, Options};
pub use self::format::check_key;
pub use self::spill::SMALL;
pub use self::writer::Writer;

/// The bytes under one checksum. Writes start and end at its multiples, or at the object's end.
pub const CHUNK: usize = 256 << 10;
/// Memory with this alignment goes to and from the disk without a copy.
pub const ALIGN: usize = 4096;
