//! Random programs on the table, whose operations end or fail in any order.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Action {
    Ask { members: BTreeMap<Id, (bool, bool)>, on_host: bool },
    Finish(prop::sample::Index),
    Fail(prop::sample::Index),
    Take(prop::sample::Index),
    Release(prop::sample::Index),
    Cancel(prop::sample::Index),
    Wait,
}

const OBJECTS: Id = 7;

fn actions(writers: f64, hosts: f64, most: usize) -> impl Strategy<Value = Vec<Action>> {
    let access = (prop::bool::weighted(writers), any::<bool>());
    let members = prop::collection::btree_map(0..OBJECTS, access, 1..=3);
    let index = any::<prop::sample::Index>;
    let action = prop_oneof![
        3 => (members, prop::bool::weighted(hosts)).prop_map(|(members, on_host)| Action::Ask { members, on_host }),
        8 => index().prop_map(Action::Finish),
        1 => index().prop_map(Action::Fail),
        3 => index().prop_map(Action::Take),
        4 => index().prop_map(Action::Release),
        1 => index().prop_map(Action::Cancel),
        1 => Just(Action::Wait),
    ];
    prop::collection::vec(action, 0..most)
}

struct Program {
    rig: Rig,
    asked: Vec<(Ticket, Place)>,
    holds: Vec<Hold>,
    values: [u32; OBJECTS as usize],
}

impl Program {
    fn new(rig: Rig) -> Self {
        Self { rig, asked: Vec::new(), holds: Vec::new(), values: [0; _] }
    }

    fn take(&mut self, index: usize) {
        let (ticket, place) = self.asked[index];
        let members = self.rig.table.members_of(ticket).to_vec();
        let Some(holds) = self.rig.try_take(ticket, place) else { return };
        self.asked.remove(index);
        for ((hold, cell), member) in holds.into_iter().zip(members) {
            let conflicts = |it: &Hold| it.id == hold.id && (it.is_unique || hold.is_unique);
            assert!(!self.holds.iter().any(conflicts) && place.includes(hold.tier));
            let value = &mut self.values[hold.id as usize];
            assert!(cell.0.get() == *value || (member.overwrites && cell.0.get() == 0));
            *value += u32::from(hold.is_unique);
            cell.0.set(*value);
            self.holds.push(hold);
        }
    }

    fn act(&mut self, action: Action) {
        let Self { rig, asked, holds, .. } = self;
        match action {
            Action::Ask { members, on_host } => {
                let members = members.into_iter().map(|(id, (is_unique, overwrites))| Member {
                    overwrites: is_unique && overwrites,
                    ..Member::new(id, is_unique)
                });
                let place = if on_host { Place::Host } else { rig.on_device() };
                asked.push((
                    rig.ask_at(place, &Vec::from_iter(members), WaitPolicy::Capacity),
                    place,
                ));
            }
            Action::Finish(at) if !rig.in_flight.is_empty() => {
                rig.finish(at.index(rig.in_flight.len()), None);
            }
            Action::Fail(at) if !rig.in_flight.is_empty() => {
                let failure = Failure::Object(Error::new(ErrorKind::Io, "on purpose"));
                rig.finish(at.index(rig.in_flight.len()), Some(failure));
            }
            Action::Take(at) if !asked.is_empty() => self.take(at.index(self.asked.len())),
            Action::Release(at) if !holds.is_empty() => {
                rig.table.release(holds.swap_remove(at.index(holds.len())));
            }
            Action::Cancel(at) if !asked.is_empty() => {
                let (ticket, _) = asked.remove(at.index(asked.len()));
                if !rig.table.cancel(ticket) {
                    rig.table.end(ticket);
                }
            }
            Action::Wait => {
                rig.time += FIRST_GRACE;
                rig.table.set_time(rig.time);
                rig.table.tick(true);
            }
            _ => {}
        }
        self.rig.run_deferred();
    }
}

proptest! {
    #[test]
    fn in_any_order_values_are_right_budgets_hold_and_every_request_ends(
        actions in actions(0.5, 0.5, 300),
    ) {
        check(Rig::new([3, 1, 2, 100], OBJECTS as usize), actions)?;
    }

    #[test]
    fn values_budgets_and_requests_hold_with_bulk_uploads(actions in actions(0.3, 0.3, 300)) {
        check(Rig::new([3, 6, 2, 100], OBJECTS as usize), actions)?;
    }

    #[test]
    fn values_budgets_and_requests_hold_while_objects_are_packed(actions in actions(0.1, 0.15, 900), device in 3..6_usize) {
        let mut rig = Rig::packing(0, [device, 1, 2, 100], OBJECTS as usize);
        // Zeros are never uploaded.
        (0..OBJECTS).for_each(|id| rig.touch(unique(id)));
        check(rig, actions)?;
    }

    #[test]
    fn a_bulk_upload_leaves_the_table_as_single_transfers_do(actions in actions(0.3, 0.3, 300)) {
        let history = |allows_bulk| {
            ALLOWS_BULK.set(allows_bulk);
            let mut program = Program::new(Rig::new([4, 6, 2, 100], OBJECTS as usize));
            Vec::from_iter(actions.iter().map(|action| {
                program.act(action.clone());
                program.rig.finish_all_in_jobs();
                let table = &program.rig.table;
                let tiers = table.tiers.ids().map(|it| (table.tiers[it].stats, table.objects_in(it)));
                (Vec::from_iter(tiers), program.rig.states.clone())
            }))
        };
        for (single, bulk) in history(false).into_iter().zip(history(true)) {
 prop_assert_eq!(single, bulk);
 }
    }
}

/// Time stands still at the end, so a lost wake-up cannot hide behind a barrier's fall.
fn check(rig: Rig, actions: Vec<Action>) -> Result<(), TestCaseError> {
    let mut program = Program::new(rig);
    actions.into_iter().for_each(|action| program.act(action));
    loop {
        program.holds.drain(..).for_each(|hold| program.rig.table.release(hold));
        program.rig.finish_all();
        let is_ready = |&(ticket, _): &(Ticket, Place)| program.rig.is_ready(ticket);
        let Some(next) = program.asked.iter().position(is_ready) else { break };
        program.take(next);
    }
    let Program { rig, asked, .. } = program;
    for (ticket, _) in asked {
        let state = &rig.states[&ticket];
        prop_assert!(
            matches!(state, State::Refused(why) if why.contains("on purpose")),
            "{state:?}"
        );
    }
    for tier in rig.table.tiers.ids() {
        let state = &rig.table.tiers[tier];
        let objects = rig.table.entries.iter().filter(|it| it.listed_in(tier).is_some());
        let replicas =
            objects.clone().flat_map(|it| it.replicas.iter()).filter(|it| it.tier == tier);
        let size = |it: &Replica<Cell>| if it.encoding == Encoding::Packed { PACKED } else { PART };
        prop_assert_eq!(state.stats.bytes, replicas.map(size).sum::<usize>());
        prop_assert_eq!(state.stats.logical_bytes, objects.count() * PART);
        prop_assert_eq!((state.in_transit(), state.holders), (0, 0));
        prop_assert!(state.stats.peak_bytes <= state.stats.budget);
    }
    Ok(())
}
