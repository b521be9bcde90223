//! The order of a graph's work, and the resources that it uses. It makes no driver call. Each
//! submission or node is a *step*. Steps are grouped into *chains*, in which each step depends on
//! the one before, so that a dependency on a chain's later step makes those on its earlier steps
//! redundant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use custrata_sys::CUgraphNode_st;
use smallvec::SmallVec;

use crate::base::handle::{Raw, fresh_id};
use crate::core::tracking::{Access, GraphRef, Resource, Use};

/// Steps, by their place in the plan.
pub(super) type Steps = SmallVec<[usize; 2]>;
pub(super) type Nodes = SmallVec<[Raw<CUgraphNode_st>; 1]>;

/// A step depends only on steps that were added earlier.
pub(super) struct Plan {
    pub(super) id: u64,
    steps: Vec<Step>,
    /// The last step of each chain.
    chain_ends: Vec<usize>,
    /// By the address of the `Resource`, which is the order in which replay locks are taken.
    held: BTreeMap<usize, ResourceUses>,
}

struct Step {
    after: Steps,
    chain: usize,
    /// The step's last driver nodes. A step with none only joins the steps in `after`.
    nodes: Nodes,
    uses: SmallVec<[(usize, Access); 4]>,
}

struct ResourceUses {
    graph_ref: GraphRef,
    /// The number of uses with each access.
    uses: [usize; 3],
    last_write: Option<usize>,
    later_reads: Vec<usize>,
}

impl ResourceUses {
    fn strongest_access(&self) -> Option<Access> {
        let accesses = [Access::Write, Access::Read, Access::Hold];
        accesses.into_iter().find(|&access| self.uses[access as usize] > 0)
    }
}

fn key(resource: &Arc<Resource>) -> usize {
    Arc::as_ptr(resource).addr()
}

fn conflict(one: Access, other: Access) -> bool {
    one.max(other) == Access::Write && one.min(other) != Access::Hold
}

impl Plan {
    pub(super) fn new() -> Self {
        Self { id: fresh_id(), steps: Vec::new(), chain_ends: Vec::new(), held: BTreeMap::new() }
    }

    /// The steps that a new step depends on: `given`, and the steps that `uses` conflict with.
    ///
    /// Only the last of each chain is kept, so that work on one stream stays a straight line,
    /// which is what the driver replays fastest.
    pub(super) fn order(&self, given: &[usize], uses: &[Use<'_>]) -> Steps {
        let mut after = Steps::from_slice(given);
        for used in uses.iter().filter(|used| used.access != Access::Hold) {
            let Some(held) = self.held.get(&key(used.resource)) else { continue };
            after.extend(held.last_write);
            if used.access == Access::Write {
                after.extend_from_slice(&held.later_reads);
            }
        }
        let chain = |step: usize| self.steps[step].chain;
        let own = given.first().or(after.iter().max()).map(|&step| chain(step));
        after.sort_unstable_by_key(|&step| (Some(chain(step)) != own, chain(step), Reverse(step)));
        after.dedup_by_key(|step| chain(*step));
        after
    }

    /// The driver's nodes that stand for `steps`, each once.
    pub(super) fn nodes(&self, steps: &[usize]) -> Nodes {
        let (mut nodes, mut seen) = (Nodes::new(), BTreeSet::new());
        let mut unvisited = BTreeSet::from_iter(steps.iter().copied());
        while let Some(step) = unvisited.pop_last().map(|step| &self.steps[step]) {
            nodes.extend(step.nodes.iter().copied().filter(|node| seen.insert(node.get())));
            if step.nodes.is_empty() {
                unvisited.extend(step.after.iter().copied());
            }
        }
        nodes
    }

    /// Adds a step that depends on what [`Plan::order`] gave for these uses.
    pub(super) fn push(&mut self, after: Steps, nodes: Nodes, uses: &[Use<'_>]) -> usize {
        let step = self.steps.len();
        let extended = after.first().map(|&first| (self.steps[first].chain, first));
        let chain = match extended.filter(|&(chain, first)| self.chain_ends[chain] == first) {
            Some((chain, _)) => chain,
            None => {
                self.chain_ends.push(step);
                self.chain_ends.len() - 1
            }
        };
        self.chain_ends[chain] = step;
        self.steps.push(Step { after, chain, nodes, uses: SmallVec::new() });
        self.set_uses(step, uses);
        for used in uses {
            self.held.entry(key(used.resource)).and_modify(|held| match used.access {
                Access::Hold => {}
                Access::Read => held.later_reads.push(step),
                Access::Write => (held.last_write, held.later_reads) = (Some(step), Vec::new()),
            });
        }
        step
    }

    /// Replaces a step's uses, and releases the resources that no step uses any more.
    pub(super) fn set_uses(&mut self, step: usize, uses: &[Use<'_>]) {
        for used in uses {
            let held = self.held.entry(key(used.resource)).or_insert_with(|| ResourceUses {
                graph_ref: GraphRef::new(used.resource),
                uses: [0; 3],
                last_write: None,
                later_reads: Vec::new(),
            });
            held.uses[used.access as usize] += 1;
        }
        let uses = uses.iter().map(|used| (key(used.resource), used.access)).collect();
        for (key, access) in std::mem::replace(&mut self.steps[step].uses, uses) {
            let Some(held) = self.held.get_mut(&key) else { continue };
            held.uses[access as usize] -= 1;
            if held.strongest_access().is_none() {
                self.held.remove(&key);
            }
        }
    }

    /// A step that would race with `step` if that had these uses.
    pub(super) fn racing_step(&self, step: usize, uses: &[Use<'_>]) -> Option<usize> {
        let present = &self.steps[step].uses;
        let added: Vec<_> = (uses.iter().map(|used| (key(used.resource), used.access)))
            .filter(|&(key, access)| !present.iter().any(|&(k, a)| k == key && a >= access))
            .filter(|&(key, access)| {
                let others = self.held.get(&key).and_then(ResourceUses::strongest_access);
                others.is_some_and(|others| conflict(others, access))
            })
            .collect();
        if added.is_empty() {
            return None;
        }
        let ordered = self.ordered_against(step);
        let conflicts_with_added = |&(key, access): &(usize, Access)| {
            added.iter().any(|&(k, a)| k == key && conflict(a, access))
        };
        (0..self.steps.len()).find(|&other| {
            !ordered[other] && self.steps[other].uses.iter().any(conflicts_with_added)
        })
    }

    /// For each step, whether it is `step`, comes before it or comes after it.
    fn ordered_against(&self, step: usize) -> Vec<bool> {
        let mut ordered = vec![false; self.steps.len()];
        ordered[step] = true;
        for later in step + 1..self.steps.len() {
            ordered[later] = self.steps[later].after.iter().any(|&before| ordered[before]);
        }
        for earlier in (0..=step).rev() {
            if ordered[earlier] {
                self.steps[earlier].after.iter().for_each(|&before| ordered[before] = true);
            }
        }
        ordered
    }

    /// Every resource once, with its strongest access, in the order of their replay locks.
    pub(super) fn resources(&self) -> impl Iterator<Item = (&GraphRef, Access)> {
        self.held.values().filter_map(|held| Some((&held.graph_ref, held.strongest_access()?)))
    }
}
