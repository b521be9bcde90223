//! The operations that the engine runs for a request, and their outcomes.

use custrata_driver::Error;

use super::policy::Id;
use super::{Measure, Memory, PossibleWrite, Purpose, Recode, Route, Serial, Source, TierId};

/// Work that is done outside the lock.
pub(crate) enum Op<M: Memory> {
    Copy(Transfer),
    Upload(Box<BulkUpload<M>>),
    Free(Garbage<M>),
    /// Find out whether these writes were made.
    Verify(Id, Vec<PossibleWrite<M>>),
    /// Find out how well this replica on a device packs.
    Measure(Id, Serial),
    /// Copy this packed replica from its device to a host buffer, which then takes the place of its
    /// memory. It still counts on the device, and goes when it is decoded there.
    SwapOut(Id, Serial),
}

/// A copy that makes one replica.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) id: Id,
    pub(crate) from: Source,
    pub(crate) source: Option<Serial>,
    pub(crate) to: TierId,
    pub(crate) target: Serial,
    /// The target's size.
    pub(crate) bytes: usize,
    /// Whether the target is packed.
    pub(crate) is_packed: bool,
    pub(crate) recode: Option<Recode>,
    pub(crate) route: Route,
    pub(crate) purpose: Purpose,
}

/// One object of a [`BulkUpload`].
#[derive(Debug)]
pub(crate) struct Upload<M> {
    pub(crate) id: Id,
    pub(crate) bytes: usize,
    pub(super) target: Serial,
    /// The target's memory, which the engine fills in.
    pub(crate) made: M,
}

/// Until the commit each object is busy, so its source is neither written, moved nor freed.
#[derive(Debug)]
pub(crate) struct BulkUpload<M> {
    pub(crate) to: TierId,
    pub(crate) uploads: Vec<Upload<M>>,
    /// The evicted replicas whose capacity the uploads have taken.
    pub(crate) victims: Vec<M>,
    /// What the last victim frees beyond that capacity, if there is a victim.
    pub(crate) surplus: Option<usize>,
}

/// Memory that has left the table, and counts against its tier until it is freed.
#[derive(Debug)]
pub(crate) struct Garbage<M> {
    pub(crate) tier: TierId,
    pub(crate) bytes: usize,
    pub(crate) memory: M,
    /// The plan's uploads have taken over its share of the budget, and must wait for its last uses.
    /// `bytes` is the rest of that share.
    pub(crate) is_handed_over: bool,
}

/// Why a transfer failed, as the step that failed knows it.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The tier's pool, or the disk, is full.
    Full(TierId, Error),
    /// The tier's pool could not hold the object even if it were empty.
    TooLarge(TierId, Error),
    /// The tier cannot be written.
    Unusable(TierId, Error),
    /// The object could not be read, saved or rebuilt.
    Object(Error),
    /// A graph turned out to hold the source.
    InGraph(Error),
}

/// An operation that has ended.
pub(crate) enum Outcome<M: Memory> {
    Copied(Transfer, Result<M, Failure>),
    /// The failure is that of the uploads from this index on.
    Uploaded(Box<BulkUpload<M>>, Result<(), (usize, Failure)>),
    Freed(TierId, usize),
    /// Each check, and whether it found a write.
    Verified(Id, Vec<(PossibleWrite<M>, bool)>),
    Measured(Id, Measure),
    SwappedOut(Id, Serial, Result<M, Error>),
}
