//! Groups a plan's operations into jobs, and runs one.

use std::collections::VecDeque;
use std::sync::Arc;

use custrata_driver::plumbing::{Pending, Resource, interrupt};

use super::bulk::BulkJob;
use super::copier::Copier;
use super::copy::CopyTask;
use super::data::{Attributes, Data, Key};
use super::job_result::{JobResult, release, release_for_upload};
use super::queued::{Batch, BatchKind};
use super::sample::Sample;
use super::small::BATCH_BYTES;
use super::{EngineState, Link};
use crate::backing::Backing;
use crate::core::{
    BackingKind, Cost, Encoding, Garbage, Id, Memory, Op, Outcome, PossibleWrite, Purpose, Serial,
    Source, Ticket, TierId, Transfer,
};
use crate::error::contain_panic;

/// Operations that one thread runs in one go.
pub(super) struct Job {
    pub(super) cost: Cost,
    pub(super) runs_user_code: bool,
    garbage: Vec<Garbage<Data>>,
    checks: Vec<(Id, Vec<PossibleWrite<Data>>)>,
    /// Objects to measure, all on one device.
    samples: Option<(Arc<Link>, Vec<Sample>)>,
    swaps: Vec<(Arc<Link>, Sample, Serial)>,
    bulk: Option<BulkJob>,
    batches: Vec<Batch>,
    copies: Vec<CopyTask>,
}

impl Job {
    pub(super) fn new(cost: Cost) -> Self {
        let (garbage, checks, samples, swaps, bulk, batches, copies) = Default::default();
        Self { cost, runs_user_code: false, garbage, checks, samples, swaps, bulk, batches, copies }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.garbage.len() + self.checks.len() + self.batches.len() + self.copies.len() == 0
            && self.samples.is_none()
            && self.swaps.is_empty()
            && self.bulk.is_none()
    }

    pub(super) fn add_garbage(&mut self, garbage: Garbage<Data>) {
        self.runs_user_code |= matches!(garbage.memory, Data::Decoded(_));
        self.garbage.push(garbage);
    }

    pub(super) fn run(mut self, copier: &Copier) -> JobResult {
        let batched: usize = self.batches.iter().map(|batch| batch.copies.len()).sum();
        let mut outcomes = Vec::with_capacity(self.garbage.len() + batched + self.copies.len());
        let (mut drained, mut uploads) =
            (Vec::new(), self.batches.iter_mut().find(|it| it.kind != BatchKind::Download));
        for Garbage { tier, bytes, memory, is_handed_over } in self.garbage {
            outcomes.push(Outcome::Freed(tier, bytes));
            let Some(batch) = uploads.as_mut().filter(|_| is_handed_over) else {
                drained.push((tier, bytes, release(memory)));
                continue;
            };
            if let Err(memory) = if bytes == 0 { batch.recycle(memory) } else { Err(memory) } {
                batch.after.extend(release_for_upload(memory, (tier, bytes), &mut drained));
            }
        }
        for (id, possible_writes) in self.checks {
            let answer = |it: PossibleWrite<Data>| {
                let was_written = contain_panic(|| it.1.0.wait()).unwrap_or(true);
                // An interrupted check only assumes a write, so the check stays due.
                interrupt::check_without_asking().is_ok().then_some((it, was_written))
            };
            let answers = possible_writes.into_iter().filter_map(answer).collect();
            outcomes.push(Outcome::Verified(id, answers));
        }
        let mut plans = Vec::new();
        if let Some((link, samples)) = self.samples {
            for (Sample { id, .. }, (measure, plan)) in samples.iter().zip(link.measure(&samples)) {
                outcomes.push(Outcome::Measured(*id, measure));
                plans.extend(plan.map(|plan| (*id, plan)));
            }
        }
        for (link, packed, serial) in self.swaps {
            outcomes.push(Outcome::SwappedOut(packed.id, serial, link.swap_out(&packed)));
        }
        // The copies are dropped here: the table's reference to a source must be the last, or an
        // eviction would free nothing.
        for mut batch in self.batches {
            let (made, outcome) = copier.queue_batch(&mut batch);
            let mut transfers = batch.copies.into_iter().map(|(transfer, _)| transfer);
            let made = made.into_iter().zip(&mut transfers);
            outcomes.extend(made.map(|(made, transfer)| Outcome::Copied(transfer, Ok(made))));
            let Err(failure) = outcome else { continue };
            for transfer in transfers {
                drained.push((transfer.to, transfer.bytes, batch.after.clone()));
                outcomes.push(Outcome::Copied(transfer, Err(failure.clone())));
            }
        }
        let made = copier.run(&self.copies);
        for (CopyTask { transfer, after, .. }, made) in self.copies.into_iter().zip(made) {
            drained.extend(made.is_err().then_some((transfer.to, transfer.bytes, after)));
            outcomes.push(Outcome::Copied(transfer, made));
        }
        let mut done = JobResult { outcomes, drained, plans, bulk_upload: None };
        self.bulk.into_iter().for_each(|bulk| bulk.run(copier, &mut done));
        done
    }
}

impl EngineState {
    fn prepare(&self, transfer: Transfer, key: Option<&Key>, after: Pending) -> CopyTask {
        let entry = &self.table[transfer.id];
        let source = transfer.source.and_then(|serial| entry.replica(serial));
        let key = key
            .or(Attributes::of(entry).key.as_ref())
            .filter(|_| transfer.purpose == Purpose::Flush);
        CopyTask {
            transfer,
            number: entry.number,
            bytes: if transfer.is_packed { transfer.bytes } else { entry.bytes },
            source_bytes: source.map_or(0, |source| source.bytes),
            source: source.map_or(Data::Nothing, |source| source.memory.clone()),
            down: source
                .filter(|it| !it.is_swapped_out())
                .and_then(|source| self.link(source.tier).cloned()),
            up: self.link(transfer.to).cloned(),
            backing: match transfer.from {
                Source::Backing(kind) => Backing::new(kind, &Attributes::of(entry).backing),
                Source::Tier(_) => Backing::None,
            },
            codec: Attributes::of(entry).codec.clone(),
            is_immutable: entry.is_immutable(),
            key: key.cloned(),
            after,
        }
    }

    /// The link and the source of a copy that can go in a [`Batch`]. A graph's object goes alone.
    fn batchable(&self, transfer: Transfer) -> Option<(&Arc<Link>, &Arc<Resource>)> {
        let source = self.table[transfer.id].replica(transfer.source?)?;
        let is_plain = match transfer.recode {
            Some(_) => source.tier == transfer.to && source.tier.is_device(),
            None => transfer.route.cost == Cost::Queued && !source.memory.is_in_graph(),
        };
        let link = self.link(transfer.to).or(self.link(source.tier)).filter(|_| is_plain);
        link.zip(source.memory.resource())
    }

    fn sample(&self, id: Id, serial: Serial) -> (&Arc<Link>, Sample) {
        let entry = &self.table[id];
        let found = entry.replica(serial).and_then(|replica| {
            Some((self.link(replica.tier)?, replica.memory.resource()?.clone(), replica.bytes))
        });
        let Some((link, block, bytes)) = found else { unreachable!("it is a buffer on a device") };
        (link, Sample { id, block, bytes, element_type: entry.element_type })
    }

    pub(super) fn group(&mut self, ticket: Ticket, ops: Vec<Op<Data>>) -> VecDeque<Job> {
        let (mut queued, mut serial) = (Job::new(Cost::Queued), Job::new(Cost::Serial));
        let (mut parallel, mut after) = (Vec::new(), vec![None; self.tiers.len()]);
        // The jobs that small copies may still join: their route, their place and their bytes.
        let mut open = Vec::<(_, usize, usize)>::new();
        let most = ops.iter().filter(|op| matches!(op, Op::Copy(_))).count();
        queued.garbage.reserve(ops.len() - most);
        for op in ops {
            let transfer = match op {
                Op::Free(garbage) => {
                    queued.add_garbage(self.inflated_garbage(garbage));
                    continue;
                }
                Op::Upload(bulk) => {
                    let after = self.take_draining(bulk.to);
                    queued.bulk = Some(self.prepare_bulk(bulk, after));
                    continue;
                }
                Op::Verify(id, possible_writes) => {
                    serial.checks.push((id, possible_writes));
                    continue;
                }
                Op::Measure(id, serial_of_raw) => {
                    let (link, sample) = self.sample(id, serial_of_raw);
                    serial.samples.get_or_insert_with(|| (link.clone(), Vec::new())).1.push(sample);
                    continue;
                }
                Op::SwapOut(id, packed) => {
                    let (link, sample) = self.sample(id, packed);
                    serial.swaps.push((link.clone(), sample, packed));
                    continue;
                }
                Op::Copy(transfer) => transfer,
            };
            if transfer.from == Source::Tier(TierId::PINNED) {
                self.inflate(transfer.id);
            }
            let after =
                after[transfer.to.index()].get_or_insert_with(|| self.take_draining(transfer.to));
            if let Some((link, source)) = self.batchable(transfer) {
                let job =
                    if transfer.route.cost == Cost::Queued { &mut queued } else { &mut serial };
                let kind = BatchKind::of(&transfer);
                let joins = |it: &Batch| it.kind == kind && Arc::ptr_eq(&it.link, link);
                let batch = match job.batches.iter().position(joins) {
                    Some(known) => &mut job.batches[known],
                    None => {
                        job.batches.push_mut(Batch::new(link.clone(), kind, after.clone(), most))
                    }
                };
                if transfer.purpose == Purpose::Pack {
                    let task = self.tasks.get(&ticket);
                    batch.plans.extend(task.and_then(|task| task.plans.get(&transfer.id)));
                }
                batch.copies.push((transfer, source.clone()));
                continue;
            }
            let key = self.tasks.get(&ticket).and_then(|task| task.keys.get(&transfer.id));
            let copy = self.prepare(transfer, key, after.clone());
            let job = match transfer.route.cost {
                Cost::Queued => &mut queued,
                Cost::Serial => &mut serial,
                Cost::Parallel if copy.is_small() => {
                    let (route, bytes) = (copy.small_route(), copy.batch_bytes());
                    open.retain(|&(other, _, taken)| {
                        other != route || taken + bytes <= BATCH_BYTES
                    });
                    let known = open.iter().position(|&(other, ..)| other == route);
                    let (_, place, taken) = match known {
                        Some(known) => &mut open[known],
                        None => open.push_mut((route, parallel.len(), 0)),
                    };
                    *taken += bytes;
                    parallel
                        .resize_with(parallel.len().max(*place + 1), || Job::new(Cost::Parallel));
                    &mut parallel[*place]
                }
                Cost::Parallel => parallel.push_mut(Job::new(Cost::Parallel)),
            };
            job.runs_user_code |= transfer.from == Source::Backing(BackingKind::Loader)
                || self.table[transfer.id].encoding == Encoding::Value;
            job.copies.push(copy);
        }
        // Neighbours with one route make a batch.
        serial.copies.sort_by_key(CopyTask::small_route);
        [queued, serial].into_iter().filter(|job| !job.is_empty()).chain(parallel).collect()
    }
}
