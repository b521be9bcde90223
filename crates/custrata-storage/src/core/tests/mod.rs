//! The table alone, with no thread, driver or clock: the tests are the engine.

mod random;

use std::collections::BTreeMap;
use std::time::Duration;

use custrata_driver::{Error, ErrorKind};

use super::*;

const PART: usize = 100;
/// What three objects in four pack into.
const PACKED: usize = 60;

thread_local! {
    /// How often a replica on the device has been looked at.
    static LOOKS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
    static ALLOWS_BULK: std::cell::Cell<bool> = const { std::cell::Cell::new(true) };
}

/// Holds a number in place of bytes.
#[derive(Clone, Debug, Default)]
struct Cell(std::rc::Rc<std::cell::Cell<u32>>);

impl Memory for Cell {
    type Attributes = ();
    type Check = bool;

    fn replays(&self) -> u64 {
        LOOKS.set(LOOKS.get() + 1);
        0
    }

    fn is_in_graph(&self) -> bool {
        false
    }

    fn is_lost(&self) -> bool {
        false
    }

    fn is_pageable(&self) -> bool {
        false
    }

    fn has_key(&self) -> bool {
        false
    }

    fn suits_bulk(&self) -> bool {
        ALLOWS_BULK.get()
    }
}

#[derive(Clone, Debug, PartialEq)]
enum State {
    Pending,
    Ready,
    Refused(String),
}

struct Rig {
    table: Table<Cell>,
    device: TierId,
    in_flight: Vec<(Ticket, Op<Cell>)>,
    states: BTreeMap<Ticket, State>,
    /// The requests that have no owner.
    packings: Vec<Ticket>,
    time: Duration,
    steps: usize,
}

fn shared(id: Id) -> Member {
    Member::new(id, false)
}

fn unique(id: Id) -> Member {
    Member::new(id, true)
}

impl Rig {
    /// Budgets in parts, for the device, pinned and pageable memory and the disk. The objects
    /// start as zeros, and have the ids from 0.
    fn new(budgets: [usize; 4], objects: usize) -> Self {
        Self::packing(usize::MAX, budgets, objects)
    }

    fn packing(least_packed: usize, budgets: [usize; 4], objects: usize) -> Self {
        let [device, pinned, host, disk] = std::array::from_fn(|i| {
            let kind = [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk][i];
            TierState::new(kind, budgets[i] * PART, None, usize::MAX).unwrap()
        });
        let mut table = Table::new(Tiers::new(pinned, host, disk));
        table.least_packed = least_packed;
        let device = table.tiers.add_device(device);
        (0..objects).for_each(|_| _ = table.insert(Entry::new(PART, BackingKind::Zeros)));
        Self {
            table,
            device,
            in_flight: Vec::new(),
            states: BTreeMap::new(),
            packings: Vec::new(),
            time: Duration::ZERO,
            steps: 0,
        }
    }

    fn on_device(&self) -> Place {
        Place::Device(self.device)
    }

    fn ask_at(&mut self, place: Place, members: &[Member], wait_policy: WaitPolicy) -> Ticket {
        let goal = Goal::Acquire { place, reuse: ANY_DISTANCE };
        let ticket = self.table.submit(goal, members.into(), wait_policy);
        self.advance(ticket);
        ticket
    }

    fn ask(&mut self, members: &[Member]) -> Ticket {
        self.ask_at(self.on_device(), members, WaitPolicy::Capacity)
    }

    fn advance(&mut self, ticket: Ticket) {
        let step = self.table.advance(ticket);
        self.note(ticket, step);
    }

    fn note(&mut self, ticket: Ticket, step: Step<Cell>) {
        self.steps += 1;
        assert!(self.steps < 100_000, "it never comes to rest");
        let state = match step {
            Step::Ready => State::Ready,
            Step::Refused(refusal) => State::Refused(format!("{refusal:?}")),
            Step::Pending => State::Pending,
            Step::Start(ops) => {
                self.in_flight.extend(ops.into_iter().map(|op| (ticket, op)));
                State::Pending
            }
        };
        if state != State::Pending && self.packings.contains(&ticket) {
            assert_eq!(state, State::Ready);
            self.table.end(ticket);
        }
        self.states.insert(ticket, state);
    }

    fn run_deferred(&mut self) {
        for garbage in std::mem::take(&mut self.table.deferred).garbage {
            self.table.credit(garbage.tier, garbage.bytes);
        }
        while let Some((ticket, step)) = self.table.advance_next() {
            self.note(ticket, step);
        }
    }

    /// Ends one operation in flight.
    fn finish(&mut self, index: usize, failure: Option<Failure>) {
        let (ticket, op) = self.in_flight.remove(index);
        let outcome = self.run(op, failure);
        self.commit(ticket, vec![outcome]);
    }

    /// Ends every operation, those of one request together, as one job does.
    fn finish_all_in_jobs(&mut self) {
        while let Some(&(ticket, _)) = self.in_flight.first() {
            let ops = Vec::from_iter(self.in_flight.extract_if(.., |(it, _)| *it == ticket));
            let outcomes = ops.into_iter().map(|(_, op)| self.run(op, None)).collect();
            self.commit(ticket, outcomes);
        }
    }

    fn run(&self, op: Op<Cell>, failure: Option<Failure>) -> Outcome<Cell> {
        match op {
            Op::Free(garbage) => Outcome::Freed(garbage.tier, garbage.bytes),
            Op::Verify(id, all) => {
                Outcome::Verified(id, all.iter().map(|&it| (it, it.1)).collect())
            }
            Op::SwapOut(..) => unreachable!("no pool is ever full"),
            Op::Measure(id, _) => Outcome::Measured(
                id,
                match failure {
                    Some(_) => Measure::Postponed,
                    None if id % 4 == 3 => Measure::Incompressible,
                    None => Measure::PacksInto(PACKED),
                },
            ),
            Op::Upload(mut bulk) => {
                for upload in &bulk.uploads {
                    let source = self.table[upload.id].listed_in(TierId::PINNED).unwrap();
                    upload.made.0.set(source.memory.0.get());
                }
                bulk.victims.clear();
                let middle = bulk.uploads.len() / 2;
                Outcome::Uploaded(bulk, failure.map_or(Ok(()), |it| Err((middle, it))))
            }
            Op::Copy(transfer) => {
                let source = transfer.source.map(|it| self.table[transfer.id].replica(it).unwrap());
                let was_packed = source.is_some_and(|it| it.encoding == Encoding::Packed);
                assert_eq!(transfer.recode.is_some(), was_packed != transfer.is_packed);
                let made = Cell::default();
                made.0.set(source.map_or(0, |source| source.memory.0.get()));
                Outcome::Copied(transfer, failure.map_or(Ok(made), Err))
            }
        }
    }

    fn commit(&mut self, ticket: Ticket, outcomes: Vec<Outcome<Cell>>) {
        let garbage = self.table.commit(ticket, outcomes);
        self.in_flight.extend(garbage.into_iter().map(|garbage| (ticket, Op::Free(garbage))));
        self.advance(ticket);
        self.run_deferred();
    }

    fn finish_all(&mut self) {
        self.run_deferred();
        while !self.in_flight.is_empty() {
            self.finish(0, None);
        }
    }

    fn pass_time(&mut self, time: Duration) {
        self.time += time;
        self.table.set_time(self.time);
        self.table.tick(true);
        self.finish_all();
    }

    fn is_ready(&self, ticket: Ticket) -> bool {
        self.states[&ticket] == State::Ready
    }

    /// `None` if the request turns out not to be ready after all.
    fn try_take(&mut self, ticket: Ticket, place: Place) -> Option<Vec<(Hold, Cell)>> {
        self.advance(ticket);
        self.is_ready(ticket).then(|| {
            let members = self.table.members_of(ticket).to_vec();
            self.table.begin_grant(ticket, place, members.len());
            let grant = |member| {
                let (hold, cell) = self.table.grant(member, place, ticket, None);
                self.table.open(hold);
                (hold, cell)
            };
            let holds = members.into_iter().map(grant).collect();
            self.table.end(ticket);
            self.states.remove(&ticket);
            if let Some(due) = self.table.take_due() {
                let packing = self.table.submit(Goal::Pack(self.device), due, WaitPolicy::Nothing);
                self.packings.push(packing);
                self.advance(packing);
            }
            self.run_deferred();
            holds
        })
    }

    #[track_caller]
    fn take(&mut self, ticket: Ticket) -> Hold {
        self.try_take(ticket, self.on_device()).expect("a grant")[0].0
    }

    #[track_caller]
    fn hold(&mut self, member: Member) -> Hold {
        let ticket = self.ask(&[member]);
        self.finish_all();
        self.take(ticket)
    }

    fn release(&mut self, hold: Hold) {
        self.table.release(hold);
        self.finish_all();
    }

    fn touch(&mut self, member: Member) {
        let hold = self.hold(member);
        self.release(hold);
    }

    fn use_up_free_passes(&mut self, resident: Id) {
        loop {
            let ticket = self.ask_at(self.on_device(), &[shared(resident)], WaitPolicy::Locks);
            self.table.end(ticket);
            if !self.is_ready(ticket) {
                return self.run_deferred();
            }
        }
    }

    /// The transfers in flight, as object, source and target.
    fn copies(&self) -> Vec<(Id, Source, TierId)> {
        let copy = |(_, op): &(_, Op<Cell>)| match op {
            Op::Copy(transfer) => Some((transfer.id, transfer.from, transfer.to)),
            _ => None,
        };
        self.in_flight.iter().filter_map(copy).collect()
    }
}

#[test]
fn a_cascade_starts_at_the_bottom_and_keeps_its_victim() {
    let mut rig = Rig::new([1, 1, 1, 0], 3);
    [0, 1].into_iter().for_each(|id| rig.touch(unique(id)));
    let (ticket, mut copies) = (rig.ask(&[shared(2)]), Vec::new());
    while !rig.in_flight.is_empty() {
        copies.extend(rig.copies());
        rig.finish(0, None);
    }
    let expected = [
        (0, Source::Tier(TierId::PINNED), TierId::HOST),
        (1, Source::Tier(rig.device), TierId::PINNED),
        (2, Source::Backing(BackingKind::Zeros), rig.device),
    ];
    assert_eq!(copies, expected);
    assert!(rig.is_ready(ticket));
}

#[test]
fn a_full_pool_evicts_from_the_tier_that_it_belongs_to() {
    let mut rig = Rig::new([4, 4, 4, 0], 3);
    rig.touch(shared(0));
    let on_host = rig.ask_at(Place::Host, &[shared(1)], WaitPolicy::Capacity);
    rig.finish_all();
    rig.table.end(on_host);
    let id = rig.table.insert(Entry::new(PART, BackingKind::Loader)).unwrap();
    let ticket = rig.ask(&[shared(id)]);
    // It is refused as a replica in each host tier, and then as a buffer to pass through.
    while let Some((_, op)) = rig.in_flight.first() {
        let full = |tier| Failure::Full(tier, Error::new(ErrorKind::OutOfMemory, "full"));
        let failure = match op {
            Op::Copy(transfer) => Some(full(transfer.route.through.unwrap_or(transfer.to))),
            _ => None,
        };
        rig.finish(0, failure);
    }
    assert!(matches!(&rig.states[&ticket], State::Refused(why) if why.contains("Full")));
    let evictions = [rig.device, TierId::PINNED].map(|tier| rig.table.tiers[tier].stats.evictions);
    assert_eq!(evictions, [0, 1]);
}

#[test]
fn readers_queue_behind_a_writer_for_as_long_as_its_queue_moves() {
    let mut rig = Rig::new([1, 1, 0, 0], 1);
    let holds = [(); 3].map(|()| rig.hold(shared(0)));
    let (writer, reader) = (rig.ask(&[unique(0)]), rig.ask(&[shared(0)]));
    for hold in holds {
        assert!(!rig.is_ready(writer));
        rig.pass_time(FIRST_GRACE * 9 / 10);
        rig.release(hold);
        assert!(!rig.is_ready(reader));
    }
    let written = rig.take(writer);
    rig.release(written);
    assert!(rig.is_ready(reader));
}

#[test]
fn a_barrier_falls_without_progress_and_stands_longer_once_that_would_have_helped() {
    let mut rig = Rig::new([1, 1, 0, 0], 1);
    let first = rig.hold(shared(0));
    let (writer, passing) = (rig.ask(&[unique(0)]), rig.ask(&[shared(0)]));
    rig.pass_time(FIRST_GRACE);
    let second = rig.take(passing);
    rig.pass_time(2 * FIRST_GRACE);
    rig.release(first);

    let late = rig.ask(&[shared(0)]);
    rig.pass_time(3 * FIRST_GRACE);
    assert!(!rig.is_ready(late));
    rig.release(second);
    assert!(rig.is_ready(writer) && !rig.is_ready(late));
}

#[test]
fn a_holder_that_never_leaves_does_not_make_the_barrier_stand_longer() {
    let mut rig = Rig::new([1, 1, 0, 0], 1);
    let _stuck = rig.hold(shared(0));
    rig.ask(&[unique(0)]);
    let mut stalls = 0;
    for _ in 0..1000 {
        let reader = rig.ask(&[shared(0)]);
        stalls += usize::from(!rig.is_ready(reader));
        rig.pass_time(FIRST_GRACE);
        let hold = rig.take(reader);
        rig.release(hold);
    }
    assert!(stalls < 20, "{stalls}");
}

#[test]
fn a_release_makes_one_of_many_writers_ready() {
    let mut rig = Rig::new([1, 1, 0, 0], 1);
    let mut hold = rig.hold(unique(0));
    for writer in Vec::from_iter((0..100).map(|_| rig.ask(&[unique(0)]))) {
        rig.pass_time(10 * FIRST_GRACE);
        rig.release(hold);
        let ready = rig.states.keys().filter(|&&ticket| rig.is_ready(ticket));
        assert_eq!(Vec::from_iter(ready), [&writer]);
        hold = rig.take(writer);
    }
}

/// The large set needs the whole device, and has just been given its turn.
fn small_request_behind_a_large_set() -> (Rig, Ticket, Ticket) {
    let mut rig = Rig::new([2, 4, 0, 0], 4);
    let held = rig.hold(shared(0));
    let large = rig.ask(&[shared(1), shared(2)]);
    rig.use_up_free_passes(0);
    let small = rig.ask_at(rig.on_device(), &[shared(3)], WaitPolicy::Locks);
    rig.release(held);
    (rig, large, small)
}

#[test]
fn a_request_that_let_a_large_set_go_first_waits_for_its_guards() {
    let (mut rig, large, small) = small_request_behind_a_large_set();
    let holds = rig.try_take(large, rig.on_device()).unwrap();
    rig.pass_time(100 * FIRST_GRACE);
    assert_eq!(rig.states[&small], State::Pending);

    let late = rig.ask_at(rig.on_device(), &[shared(0)], WaitPolicy::Locks);
    assert!(matches!(rig.states[&late], State::Refused(_)), "the guards may be its own");
    rig.release(holds[0].0);
    assert!(rig.is_ready(small));
}

#[test]
fn a_blocking_request_does_not_wait_for_ever_for_those_that_it_let_go_first() {
    let (mut rig, large, small) = small_request_behind_a_large_set();
    rig.take(large);
    rig.pass_time(barrier::LONGEST_GRACE);
    assert!(matches!(rig.states[&small], State::Refused(_)));
}

#[test]
fn a_request_that_cannot_go_on_never_stalls_others_for_long() {
    let mut rig = Rig::new([3, 4, 0, 0], 5);
    let (_stuck, mut earlier) = (rig.hold(shared(0)), rig.hold(shared(1)));
    rig.ask(&[shared(2), shared(3), shared(4)]);
    for _ in 0..5000 {
        // Each guard goes only once the next has come.
        let next = rig.ask(&[shared(1)]);
        if !rig.is_ready(next) {
            rig.pass_time(FIRST_GRACE);
        }
        let next = rig.take(next);
        rig.pass_time(FIRST_GRACE / 10);
        rig.release(std::mem::replace(&mut earlier, next));
    }
}

#[test]
fn a_large_set_is_not_planned_again_for_each_guard_that_is_dropped() {
    const SET: Id = 1000;
    // It waits for the same objects, or for their capacity.
    for first in [0, SET] {
        let mut rig = Rig::new([SET as usize, 10_000, 0, 0], 2 * SET as usize);
        let holds = Vec::from_iter((0..SET).map(|id| rig.hold(unique(id))));
        let waiter = rig.ask(&Vec::from_iter((first..first + SET).map(unique)));
        LOOKS.set(0);
        holds.into_iter().for_each(|hold| rig.release(hold));
        assert!(rig.is_ready(waiter) && LOOKS.get() < 10 * SET, "{}", LOOKS.get());
    }
}

#[test]
fn capacity_that_a_request_has_freed_is_kept_for_it() {
    let mut rig = Rig::new([2, 4, 0, 0], 5);
    [shared(0), unique(1)].into_iter().for_each(|member| rig.touch(member));
    let large = rig.ask(&[shared(2), shared(3)]);
    let freed = rig.in_flight.iter().position(|(_, op)| matches!(op, Op::Free(_))).unwrap();
    rig.finish(freed, None);
    let small = rig.ask(&[shared(4)]);
    rig.finish_all();
    assert!(rig.is_ready(large) && !rig.is_ready(small));
}

#[test]
fn a_request_that_evicts_in_vain_does_not_let_others_fetch_its_victims_again() {
    let mut rig = Rig::new([4, 1, 0, 0], 8);
    // Pinned memory is full, so the written object on the device cannot leave.
    let on_host = rig.ask_at(Place::Host, &[unique(7)], WaitPolicy::Capacity);
    rig.finish_all();
    let written = rig.try_take(on_host, Place::Host).unwrap()[0].0;
    rig.release(written);
    [unique(0), shared(2)].into_iter().for_each(|member| rig.touch(member));
    let held = rig.hold(shared(1));
    let (large, small) = (rig.ask(&[shared(3), shared(4), shared(5)]), rig.ask(&[shared(6)]));
    rig.finish_all();
    assert!(rig.table.tiers[rig.device].stats.evictions <= 2);
    rig.release(held);
    let holds = rig.try_take(large, rig.on_device()).unwrap();
    holds.into_iter().for_each(|(hold, _)| rig.release(hold));
    assert!(rig.is_ready(small));
}

#[test]
fn capacity_on_the_device_is_kept_while_the_host_evicts() {
    let mut rig = Rig::new([1, 1, 0, 0], 2);
    let on_host = rig.ask_at(Place::Host, &[shared(0)], WaitPolicy::Capacity);
    rig.finish_all();
    rig.table.end(on_host);
    let id = rig.table.insert(Entry::new(PART, BackingKind::Loader)).unwrap();
    rig.ask(&[shared(id)]);
    rig.ask(&[shared(1)]);
    assert!(matches!(rig.in_flight[..], [(_, Op::Free(_))]));
}

#[test]
fn a_writer_waits_for_a_transfer_that_reads_its_replica() {
    let mut rig = Rig::new([1, 1, 0, 0], 1);
    let on_host = rig.ask_at(Place::Host, &[shared(0)], WaitPolicy::Capacity);
    rig.finish_all();
    rig.table.end(on_host);
    let prefetch =
        Prefetch { tier: rig.device, needed_in: 0, reuse: 0, scanning_since: None, decodes: true };
    let prefetch =
        rig.table.submit(Goal::Prefetch(prefetch), [shared(0)][..].into(), WaitPolicy::Nothing);
    rig.advance(prefetch);
    let writer = rig.ask_at(Place::Host, &[unique(0)], WaitPolicy::Capacity);
    assert!(!rig.is_ready(writer));
    rig.finish_all();
    assert!(rig.is_ready(writer));
}

#[test]
fn a_suspected_write_is_checked_before_its_replica_is_dropped() {
    for was_written in [false, true] {
        let mut rig = Rig::new([1, 2, 0, 0], 2);
        let hold = rig.hold(shared(0));
        rig.table.note_possible_write(0, (hold.serial, was_written));
        rig.release(hold);
        rig.touch(shared(1));
        let saved = rig.table.tiers[rig.device].stats.bytes_out;
        assert_eq!(saved, if was_written { PART as u64 } else { 0 });
    }
}
