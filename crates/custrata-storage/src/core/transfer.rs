//! Starting one copy: its source, its encoding and its route.

use super::accounting::Capacity;
use super::entry::{BLANK, Replica, ReplicaState};
use super::member::AccessMode;
use super::packing_state::Stage;
use super::planner::Planner;
use super::policy::Id;
use super::route::route;
use super::{
    BackingKind, Encoding, Goal, Memory, NO_TICKET, Op, Place, Purpose, Recode, Route, Serial,
    Shortage, Source, Ticket, TierId, Transfer,
};

/// What a copy would make, and from what.
#[derive(Clone, Copy)]
pub(super) struct CopyPlan {
    pub(super) from: Source,
    source: Option<Serial>,
    pub(super) recode: Option<Recode>,
    encoding: Encoding,
    /// The capacity that it takes.
    pub(super) bytes: usize,
    pub(super) route: Route,
}

impl<M: Memory> Planner<'_, M> {
    /// Copies the object to the first of these tiers that has capacity without evicting what is
    /// expected within the distance, or starts to make room.
    pub(super) fn copy_to_first(
        &mut self,
        id: Id,
        first: (TierId, u64),
        others: impl IntoIterator<Item = (TierId, u64)>,
        purpose: Purpose,
    ) -> Result<(), Shortage> {
        let mut attempt = |(tier, distance): (TierId, u64)| {
            if self.clear_route(id, tier, purpose)? == Capacity::Free
                && self.make_room(tier, self.copy_plan(id, tier, purpose).bytes, distance)?
                    == Capacity::Free
            {
                self.copy(id, tier, purpose);
            }
            Ok(())
        };
        others.into_iter().fold(attempt(first), |outcome, next| {
            outcome.or_else(|shortage: Shortage| attempt(next).map_err(|it| shortage.or(it)))
        })
    }

    /// Whether the new replica is left blank, for its holder to overwrite. A blank replica must not
    /// replace one that has the object's value, since the request may never be granted.
    #[inline]
    fn overwrites(&self, id: Id, purpose: Purpose) -> bool {
        let entry = &self.table[id];
        let replaces_packed =
            || (self.is_for_host() || self.decodes_in_place) && entry.has_packed();
        entry.wanted == Some(AccessMode::Overwriting)
            && purpose == Purpose::Fetch
            && !replaces_packed()
    }

    #[inline]
    fn is_for_host(&self) -> bool {
        matches!(self.request.goal, Goal::Acquire { place: Place::Host, .. })
    }

    /// The latest ticket whose replicas may serve for the object.
    #[inline]
    pub(super) fn ticket_for(&self, id: Id) -> Ticket {
        let is_reader = matches!(self.request.goal, Goal::Acquire { .. } | Goal::Flush { .. })
            && self.table[id].wanted == Some(AccessMode::Shared);
        if is_reader { self.ticket } else { NO_TICKET }
    }

    /// The replica to copy from. `None` if the bytes come from the backing, or the new replica is
    /// blank.
    #[inline]
    pub(super) fn source(&self, id: Id, purpose: Purpose) -> Option<&Replica<M>> {
        let (entry, ticket) = (&self.table[id], self.ticket_for(id));
        let device = self.request.goal.device().filter(|_| entry.wanted.is_some());
        match device
            .and_then(|tier| entry.packed_in(tier, ticket))
            .filter(|it| !it.memory.is_lost())
        {
            _ if self.overwrites(id, purpose) => None,
            None => entry.source(ticket),
            packed => packed,
        }
    }

    #[inline]
    pub(super) fn copy_plan(&self, id: Id, to: TierId, purpose: Purpose) -> CopyPlan {
        let entry = &self.table[id];
        let source = match purpose {
            Purpose::Pack => entry.resident(Place::Device(to), NO_TICKET),
            Purpose::Repack => {
                self.request.goal.device().and_then(|it| entry.packed_in(it, NO_TICKET))
            }
            _ => self.source(id, purpose),
        };
        let from = match source {
            Some(replica) if replica.is_swapped_out() => Source::Tier(TierId::HOST),
            Some(replica) => Source::Tier(replica.tier),
            None if self.overwrites(id, purpose) => Source::Backing(BackingKind::Zeros),
            None => Source::Backing(entry.backing),
        };
        let needs_raw = || match purpose {
            Purpose::Fetch if to.is_device() => {
                source.is_some_and(|it| it.tier == to) || self.request.wants_only_raw
            }
            Purpose::Fetch => self.is_for_host(),
            _ => purpose == Purpose::Flush,
        };
        let (raw, raw_bytes) = (entry.encoding_in(to), entry.bytes_in(to));
        let (recode, encoding, bytes) = match source.filter(|it| it.encoding == Encoding::Packed) {
            None if purpose == Purpose::Pack => match self.request.stages.get(&id) {
                Some(&Stage::Measured { bytes, .. }) => {
                    (Some(Recode::Pack), Encoding::Packed, bytes)
                }
                _ => unreachable!("only a measured object is packed"),
            },
            None => (None, raw, raw_bytes),
            Some(packed) if !needs_raw() => (None, Encoding::Packed, packed.bytes),
            Some(_) => (Some(Recode::Unpack), raw, raw_bytes),
        };
        // A replica that is decoded in place needs only the bytes beyond its packed replica.
        let decodes_in_place =
            self.decodes_in_place || (self.request.wants_only_raw && self.is_for_host());
        let replaced = match decodes_in_place && recode.is_some() {
            true => entry.packed_in(to, NO_TICKET).map_or(0, |packed| packed.bytes),
            false => 0,
        };
        let route = route(from, to, entry.encoding, recode, purpose);
        let source = source.map(|replica| replica.serial);
        CopyPlan { from, source, recode, encoding, bytes: bytes - replaced, route }
    }

    /// Starts a copy, for which there is capacity.
    #[inline]
    pub(super) fn copy(&mut self, id: Id, to: TierId, purpose: Purpose) {
        let CopyPlan { from, source, recode, encoding, bytes: capacity, route } =
            self.copy_plan(id, to, purpose);
        let (last_ticket, is_blank) = (self.table.queues.last_ticket, self.overwrites(id, purpose));
        let entry = &mut self.table.entries[id as usize];
        let (version, current_for) = match source.and_then(|serial| entry.replica(serial)) {
            Some(source) if !entry.is_current(source) => (source.version, source.current_for),
            _ if is_blank => (BLANK, 0),
            _ => (entry.version, last_ticket),
        };
        let target = entry.add_replica(
            &mut self.table.spare_nodes,
            to,
            (encoding, capacity),
            version,
            current_for,
        );
        let bytes = if encoding == Encoding::Packed { capacity } else { entry.bytes_in(to) };
        entry.moves += u16::from(purpose != Purpose::Flush);
        self.table.tiers[to].take(capacity);
        self.table.tiers[to].arriving += capacity;
        if let Purpose::Evict(victim) = purpose
            && let Some(victim) = entry.replica_mut(victim)
        {
            victim.state = ReplicaState::Evicting;
            self.table.tiers[victim.tier].leaving += victim.bytes;
        }
        let is_packed = encoding == Encoding::Packed;
        let transfer =
            Transfer { id, from, source, to, target, bytes, is_packed, recode, route, purpose };
        self.ops.push(Op::Copy(transfer));
    }
}
