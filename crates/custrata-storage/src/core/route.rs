//! The route that bytes take from one tier to another.

use super::{BackingKind, Encoding, Serial, TierId};
use crate::Tier;

/// Where a copy takes its bytes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Tier(TierId),
    Backing(BackingKind),
}

/// Why a copy is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Brings a member nearer.
    Fetch,
    /// Moves a member down.
    Save,
    /// Saves the object so that this replica can go.
    Evict(Serial),
    Flush,
    /// Encodes a member on its device.
    Pack,
    /// Saves a member that has just been encoded, in place of a raw copy.
    Repack,
}

/// What a copy keeps its thread busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cost {
    /// Nothing: it is queued on a stream.
    Queued,
    /// Memory bandwidth or a buffer, which several copies at once would only compete for.
    Serial,
    /// A file or a loader, which several copies at once use better.
    Parallel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    /// If there is no direct route, the object passes through a buffer from this tier's pool. The
    /// buffer is outside the budget.
    pub(crate) through: Option<TierId>,
    pub(crate) cost: Cost,
}

/// A change of form on the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recode {
    Pack,
    Unpack,
}

/// `encoding` is the encoding that the object has on a device.
#[inline]
pub(super) fn route(
    from: Source,
    to: TierId,
    encoding: Encoding,
    recode: Option<Recode>,
    purpose: Purpose,
) -> Route {
    use Tier::{Device, Disk, Host, Pinned};
    let is_plain = encoding == Encoding::Bytes;
    let cost = match (from, to.kind()) {
        // Packing waits for the device.
        _ if matches!(purpose, Purpose::Pack | Purpose::Repack) => Some(Cost::Serial),
        (Source::Tier(from), _) if recode.is_some() && from == to && to.is_device() => {
            Some(Cost::Queued)
        }
        // Elsewhere the CPU decodes, into host memory.
        (_, Pinned | Host) if recode.is_some() => Some(Cost::Serial),
        _ if recode.is_some() => None,
        (Source::Backing(BackingKind::File), Device | Pinned | Host) => Some(Cost::Parallel),
        (Source::Backing(BackingKind::Loader), Pinned | Host) => Some(Cost::Parallel),
        (Source::Backing(BackingKind::Loader), _) | (Source::Backing(_), Disk) => None,
        (Source::Backing(_), Device) => Some(Cost::Queued),
        (Source::Backing(_), _) => Some(Cost::Serial),
        (Source::Tier(from), to) => match (from.kind(), to) {
            (Device, Device) | (Disk, Disk) => None,
            (Pinned, Device) | (Device, Pinned) if is_plain => Some(Cost::Queued),
            (Pinned, Device) | (Device, Pinned) => Some(Cost::Serial),
            (Device, _) | (_, Device) if !is_plain => None,
            (Disk, _) | (_, Disk) => Some(Cost::Parallel),
            _ => Some(Cost::Serial),
        },
    };
    match cost {
        Some(cost) => Route { through: None, cost },
        None => Route { through: Some(TierId::PINNED), cost: Cost::Serial },
    }
}
