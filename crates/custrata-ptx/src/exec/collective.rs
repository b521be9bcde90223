//! Shuffles, votes, matches and reductions. Their lanes may come from different instructions.

use super::warp::{Path, PathState};
use super::{Machine, Outcome};
use crate::FindingKind;
use crate::ir::{Collective, Exchange, Lanes, Op, WARP, lanes_in};

struct Operands<'a> {
    from: [&'a Lanes; 3],
    members: &'a Lanes,
    votes: u32,
}

fn collective_at<'a>(path: &Path<'a>) -> Option<&'a Collective> {
    match &path.frame.bound.code.instructions[path.pc as usize].op {
        Op::Collective(op) if path.state == PathState::AtWarp => Some(op),
        _ => None,
    }
}

/// Gives each lane the value of the source lane that it chooses. Returns a mask of the lanes whose
/// source is in range.
#[inline(always)]
fn shuffle(
    [a, b, c]: [&Lanes; 3],
    values: &mut Lanes,
    choose: impl Fn(i32, i32, i32) -> i32,
    goes_up: bool,
) -> u32 {
    let (mut sources, mut in_range) = ([0; WARP], 0);
    for (lane, source) in sources.iter_mut().enumerate() {
        let (own, segment) = (lane as i32, (c[lane] >> 8) as i32 & 31);
        let limit = own & segment | c[lane] as i32 & 31 & !segment;
        let chosen = choose(own, b[lane] as i32 & 31, segment);
        let is_in_range = if goes_up { chosen >= limit } else { chosen <= limit };
        *source = if is_in_range { chosen } else { own };
        in_range |= u32::from(is_in_range) << lane;
    }
    values.iter_mut().zip(sources).for_each(|(value, source)| *value = a[source as usize % WARP]);
    in_range
}

/// Finds the value that each of `lanes` gets, and gives their predicate.
fn exchange(kind: Exchange, lanes: u32, operands: &Operands<'_>, values: &mut Lanes) -> u32 {
    let Operands { from, members, votes } = *operands;
    match kind {
        Exchange::Up => return shuffle(from, values, |own, b, _| own - b, true),
        Exchange::Down => return shuffle(from, values, |own, b, _| own + b, false),
        Exchange::Butterfly => return shuffle(from, values, |own, b, _| own ^ b, false),
        Exchange::Index => {
            return shuffle(from, values, |own, b, segment| own & segment | b & !segment, false);
        }
        _ => {}
    }
    let (a, mut predicate, mut last) = (from[0], 0, None);
    for lane in lanes_in(lanes) {
        let group = members[lane] as u32 & lanes;
        let all = || lanes_in(group).map(|other| a[other]);
        let equal = |mask: u64| {
            lanes_in(group)
                .filter(|&other| (a[other] ^ a[lane]) & mask == 0)
                .map(|other| 1 << other)
                .sum::<u32>()
        };
        let (value, is_true) = match (kind, last) {
            (Exchange::MatchAny(mask), _) => (equal(mask).into(), false),
            (_, Some((same, result))) if same == group => result,
            (Exchange::MatchAll(mask), _) if equal(mask) == group => (group.into(), true),
            (Exchange::All, _) => (0, votes & group == group),
            (Exchange::Any, _) => (0, votes & group != 0),
            (Exchange::Uniform, _) => (0, votes & group == 0 || votes & group == group),
            (Exchange::Ballot, _) => ((votes & group).into(), false),
            (Exchange::Sum, _) => (all().fold(0, u64::wrapping_add), false),
            (Exchange::Least { sign }, _) => {
                (all().min_by_key(|it| (it ^ sign) as u32).unwrap_or(0), false)
            }
            (Exchange::Most { sign }, _) => {
                (all().max_by_key(|it| (it ^ sign) as u32).unwrap_or(0), false)
            }
            (Exchange::And, _) => (all().fold(u64::MAX, |a, b| a & b), false),
            (Exchange::Or, _) => (all().fold(0, |a, b| a | b), false),
            (Exchange::Xor, _) => (all().fold(0, |a, b| a ^ b), false),
            _ => (0, false),
        };
        last = Some((group, (value, is_true)));
        values[lane] = value;
        predicate |= u32::from(is_true) << lane;
    }
    predicate
}

impl<'a> Machine<'_, 'a> {
    /// Runs the instruction, if the path has all the lanes that it needs.
    pub(super) fn try_collective(
        &mut self,
        path: &Path<'a>,
        op: &Collective,
        values: &mut Box<Lanes>,
    ) -> bool {
        let (warp, frame) = (&*self.warp, &*path.frame);
        let members = warp.read(frame, op.members);
        let (mut needed, mut included) = (0, 0);
        if members.iter().fold(u64::MAX, |all, it| all & it) as u32 == u32::MAX {
            (needed, included) = (u32::MAX, path.lanes);
        } else {
            for lane in lanes_in(path.lanes) {
                needed |= members[lane] as u32;
                included |= members[lane] as u32 & 1 << lane;
            }
        }
        if needed & warp.live & !path.lanes != 0 || included != path.lanes {
            return false;
        }
        if op.kind == Exchange::Barrier {
            self.synchronise(path.lanes, &{ *members });
            return true;
        }
        let operands = Operands {
            from: op.from.map(|it| warp.read(frame, it)),
            members,
            votes: warp.test(frame, op.vote),
        };
        let predicate = exchange(op.kind, path.lanes, &operands, values);
        self.warp.write_by_swap(frame, op.to, path.lanes, values);
        self.warp.set(frame, op.to_predicate, path.lanes, predicate);
        true
    }

    fn synchronise(&mut self, mut lanes: u32, members: &Lanes) {
        while let Some(lane) = lanes_in(lanes).next() {
            let group = members[lane] as u32 & lanes;
            self.warp.order.barrier(&mut self.block.order, group, self.warp.live);
            lanes &= !group;
        }
    }

    pub(super) fn wait_for_members(&mut self, path: &mut Path<'a>, op: &Collective) -> Outcome {
        let members = self.warp.read(&path.frame, op.members);
        if let Some(lane) = lanes_in(path.lanes).find(|&lane| members[lane] >> lane & 1 == 0) {
            let what = format!("is not in its own mask of lanes, {:#x}", members[lane] as u32);
            return Err(self.finding(FindingKind::DivergentBarrier, path, 1 << lane, &what));
        }
        path.state = PathState::AtWarp;
        Ok(())
    }

    /// Completes each collective whose member lanes are all waiting, though on different paths.
    /// Called when no path can run.
    pub(super) fn complete_divergent_collectives(&mut self) {
        let kinds: Vec<_> =
            self.warp.paths.iter().filter_map(|path| Some(collective_at(path)?.kind)).collect();
        for kind in kinds {
            let waiting = |path: &Path<'a>| collective_at(path).filter(|op| op.kind == kind);
            let (mut inputs, mut votes, mut arrived) = ([[0; WARP]; 4], 0, 0);
            for path in &self.warp.paths {
                let Some(op) = waiting(path) else { continue };
                for (input, source) in
                    inputs.iter_mut().zip(op.from.into_iter().chain([op.members]))
                {
                    lanes_in(path.lanes)
                        .for_each(|lane| input[lane] = self.warp.read(&path.frame, source)[lane]);
                }
                votes |= self.warp.test(&path.frame, op.vote) & path.lanes;
                arrived |= path.lanes;
            }
            let ([a, b, c, members], live) = (&inputs, self.warp.live);
            let is_ready = |&lane: &usize| {
                let mut group = lanes_in(members[lane] as u32 & live);
                group.all(|other| {
                    arrived >> other & 1 == 1 && (members[other] ^ members[lane]) as u32 & live == 0
                })
            };
            let ready: u32 = lanes_in(arrived).filter(is_ready).map(|lane| 1 << lane).sum();
            if kind == Exchange::Barrier {
                self.synchronise(ready, members);
            }
            let mut values = [0; WARP];
            let predicate =
                exchange(kind, ready, &Operands { from: [a, b, c], members, votes }, &mut values);
            for mut path in std::mem::take(&mut self.warp.paths) {
                if let Some(op) = waiting(&path) {
                    let (lanes, next) = (path.lanes & ready, path.pc + 1);
                    self.warp.write(&path.frame, op.to, lanes, &values);
                    self.warp.set(&path.frame, op.to_predicate, lanes, predicate);
                    self.split(&mut path, lanes, next, PathState::Ready);
                }
                self.warp.paths.extend((path.lanes != 0).then_some(path));
            }
        }
    }
}
