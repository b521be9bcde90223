//! Finds the bytes behind addresses, checks each access to them, and moves them.

use std::ops::Range;

use super::call::STACK_START;
use super::warp::Path;
use super::{Grid, Machine, Outcome};
use crate::check::{AccessKind, AccessRecord, Accessor, Conflict, Run, Shadow};
use crate::ir::{LOCAL_WINDOW, Lanes, PARAMETER_WINDOW, SHARED_WINDOW, Scope, Space, WINDOW_MASK};
use crate::{Access, Finding, FindingKind, Permission, Region};

/// Shared variables start at multiples of this, with at least as much between them, so that an overrun
/// from one does not land in the next.
const SHARED_GAP: u64 = 1024;
/// More than any device has.
const MAX_SHARED_BYTES: usize = 1 << 20;
/// A parameter with a smaller value is taken not to be a pointer.
const MIN_POINTER: u64 = 1 << 32;

pub(super) struct SharedVariable {
    name: String,
    address: u64,
    pub(super) bytes: usize,
}

/// A block's bytes for each [`SharedVariable`].
#[derive(Default)]
pub(super) struct SharedMemory(Vec<(Vec<u8>, Shadow)>);

pub(super) struct Mapped {
    region: Region,
    /// Offsets in the shadow count from `origin`, which is aligned for any access.
    shadow: Shadow,
    origin: u64,
}

/// An access that each of some lanes makes.
#[derive(Clone, Copy)]
pub(super) struct AccessRequest {
    pub(super) space: Space,
    /// A power of two.
    pub(super) size: usize,
    pub(super) kind: AccessKind,
    pub(super) scope: Option<Scope>,
    /// See [`crate::ir::Address`].
    pub(super) origins: u64,
    /// The instruction that the access counts as.
    pub(super) site: u32,
}

/// Where an element lies: a region's or a shared variable's index, if any, and an offset.
#[derive(Clone, Copy)]
pub(super) enum Location {
    Global(usize, usize),
    Shared(usize, usize),
    Local(usize),
    Parameter(usize),
}

/// Adjacent elements: the first is touched by `lanes`, and each next one by the next lane.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) location: Location,
    pub(super) address: u64,
    pub(super) lanes: u32,
    pub(super) count: usize,
}

#[inline(always)]
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rfold(0, |high, &low| high << 8 | u64::from(low))
}

impl SharedMemory {
    pub(super) fn reset(&mut self, variables: &[SharedVariable]) {
        if self.0.is_empty() {
            self.0.extend(variables.iter().map(|it| (vec![0xa5; it.bytes], Shadow::default())));
        }
        self.0.iter_mut().for_each(|(_, shadow)| shadow.clear());
    }
}

impl Grid<'_> {
    pub(super) fn lay_out_parameters(&mut self) {
        for ((offset, size), argument) in
            self.kernel.parameters().into_iter().zip(self.launch.arguments)
        {
            self.parameters.resize(offset, 0);
            self.parameters.extend(argument);
            self.parameters.resize(offset + size, 0);
        }
        let words = self.parameters.chunks(8).take(63).enumerate();
        let pointers = words.filter(|(_, word)| little_endian(word) >= MIN_POINTER);
        self.pointers = pointers.fold(1 << 63, |pointers, (index, _)| pointers | 1 << index);
        let buffers = self.launch.buffers;
        let bounds = self.parameters.chunks(8).take(63).map(little_endian).map(|pointer| {
            let own = buffers.iter().find(|buffer| buffer.start == pointer)?.clone();
            // The word may also be the end pointer of the buffer before.
            let around = buffers.iter().filter(|it| (it.start..=it.end).contains(&pointer));
            Some(
                around
                    .fold(own, |all, buffer| all.start.min(buffer.start)..all.end.max(buffer.end)),
            )
        });
        self.bounds = bounds.collect();
    }

    /// All `.extern` variables are the dynamic memory, which comes last.
    pub(super) fn lay_out_shared_memory(&mut self) -> Outcome {
        let dynamic_bytes = self.launch.shared_bytes as usize;
        if self.kernel.static_shared_bytes().saturating_add(dynamic_bytes) > MAX_SHARED_BYTES {
            return Err(Finding::new(
                FindingKind::Unsupported,
                "needs more shared memory than a device has",
            ));
        }
        let variables = &self.kernel.module.variables;
        let (dynamic, fixed): (Vec<usize>, Vec<usize>) =
            self.kernel.footprint().shared.iter().partition(|&&index| variables[index].is_extern);
        let fixed = fixed.iter().map(|index| {
            (
                std::slice::from_ref(index),
                format!("`{}`", variables[*index].name),
                variables[*index].bytes,
            )
        });
        let mut end = 0;
        for (indices, name, bytes) in
            fixed.chain([(&dynamic[..], "the dynamic memory".into(), dynamic_bytes)])
        {
            let alignments = indices.iter().map(|&index| variables[index].alignment as u64);
            let address =
                (end + SHARED_GAP).next_multiple_of(alignments.fold(SHARED_GAP, u64::max));
            end = address + 2 * bytes as u64;
            self.shared_addresses.extend(indices.iter().map(|&index| (index, address)));
            self.shared.push(SharedVariable { name, address, bytes });
        }
        Ok(())
    }

    /// Tells the host what the launch touched.
    pub(super) fn commit(&mut self) {
        for Mapped { region, shadow, origin } in &self.regions {
            let skew = (region.addresses.start - origin) as usize;
            for access in [Access::Read, Access::Write] {
                shadow.for_each_touched(access, |it| {
                    self.host.touched(region.id, it.start - skew..it.end - skew, access)
                });
            }
        }
    }

    #[inline(always)]
    fn region_at(&mut self, address: u64) -> Outcome<usize> {
        if !self
            .regions
            .get(self.last_region)
            .is_some_and(|it| it.region.addresses.contains(&address))
        {
            let index = self.regions.partition_point(|it| it.region.addresses.end <= address);
            if self.regions.get(index).is_none_or(|it| it.region.addresses.start > address) {
                let region = self.host.map(address)?;
                let origin = region.addresses.start & !63;
                self.regions.insert(index, Mapped { region, shadow: Shadow::default(), origin });
            }
            self.last_region = index;
        }
        Ok(self.last_region)
    }

    /// The buffer that an address must stay in, if it is computed from one pointer parameter.
    #[inline(always)]
    fn buffer_of(&self, origins: u64) -> Option<Range<u64>> {
        let pointers = origins & self.pointers;
        self.bounds
            .get(pointers.trailing_zeros() as usize)
            .filter(|_| pointers.is_power_of_two())?
            .clone()
    }
}

fn describe(request: &AccessRequest, space: Space, address: u64) -> String {
    let verb = if request.kind.writes() { "writes" } else { "reads" };
    let space = match space {
        Space::Shared => "shared address ",
        Space::Local => "local address ",
        Space::Parameter => "parameter offset ",
        _ => "",
    };
    format!("{verb} {} bytes at {space}{address:#x}", request.size)
}

impl<'a> Machine<'_, 'a> {
    /// The next span among the lanes that are left. Lanes that read the same address share a span.
    #[inline(always)]
    pub(super) fn next_span(
        &mut self,
        path: &Path<'a>,
        request: &AccessRequest,
        addresses: &Lanes,
        left: u32,
    ) -> Outcome<Span> {
        let lane = left.trailing_zeros() as usize;
        let (address, adjacent) = (addresses[lane], (left >> lane).trailing_ones() as usize);
        let rest = &addresses[lane..lane + adjacent];
        let mut span = self.locate(path, request, address, lane)?;
        if matches!(span.location, Location::Local(_)) {
            span.count = 1;
        } else if rest.get(1) == Some(&address) && !request.kind.writes() {
            let same = rest.iter().take_while(|&&other| other == address).count();
            (span.lanes, span.count) = (u32::MAX >> (32 - same) << lane, 1);
        } else {
            let rest = &rest[..span.count.min(adjacent)];
            let gaps = || {
                rest.iter()
                    .zip(&rest[1..])
                    .map(|(low, high)| high.wrapping_sub(*low) ^ request.size as u64)
            };
            // Without a branch for each lane, the usual case is a few vector instructions.
            let are_all_adjacent = gaps().next().is_none_or(|gap| gap == 0)
                && gaps().fold(0, |any, gap| any | gap) == 0;
            span.count = if are_all_adjacent {
                rest.len()
            } else {
                1 + gaps().take_while(|&gap| gap == 0).count()
            };
        }
        Ok(span)
    }

    /// One lane's element, as a span with as many elements as fit in its memory.
    #[inline(always)]
    pub(super) fn locate(
        &mut self,
        path: &Path<'a>,
        request: &AccessRequest,
        address: u64,
        lane: usize,
    ) -> Outcome<Span> {
        let (space, address) = match (request.space, address & WINDOW_MASK) {
            (Space::Generic, SHARED_WINDOW) => (Space::Shared, address & !WINDOW_MASK),
            (Space::Generic, LOCAL_WINDOW) => (Space::Local, address & !WINDOW_MASK),
            (Space::Generic | Space::Parameter, PARAMETER_WINDOW) => {
                (Space::Parameter, address & !WINDOW_MASK)
            }
            (Space::Parameter, _) => (Space::Local, address),
            (space, _) => (space, address),
        };
        let (grid, at) = (&mut *self.grid, address as usize);
        let (location, available) = match space {
            Space::Shared => {
                let index =
                    grid.shared.partition_point(|it| it.address <= address).saturating_sub(1);
                let offset = address.wrapping_sub(grid.shared[index].address) as usize;
                (Location::Shared(index, offset), grid.shared[index].bytes.saturating_sub(offset))
            }
            Space::Local if at < STACK_START => (Location::Local(at), 0),
            Space::Local => (Location::Local(at), path.frame.local_end().saturating_sub(at)),
            Space::Parameter if request.kind.writes() => (Location::Parameter(at), 0),
            Space::Parameter => (Location::Parameter(at), grid.parameters.len().saturating_sub(at)),
            _ => match grid.region_at(address) {
                Ok(index) => {
                    let Range { start, end } = grid.regions[index].region.addresses;
                    (Location::Global(index, (address - start) as usize), (end - address) as usize)
                }
                Err(refusal) => {
                    return Err(self.refuse(path, request, (space, address, lane), refusal));
                }
            },
        };
        if available < request.size || at & (request.size - 1) != 0 {
            let refusal = self.explain(location, address, request);
            return Err(self.refuse(path, request, (space, address, lane), refusal));
        }
        Ok(Span {
            location,
            address,
            lanes: 1 << lane,
            count: available >> request.size.trailing_zeros(),
        })
    }

    #[cold]
    fn explain(&self, location: Location, address: u64, request: &AccessRequest) -> Finding {
        if !address.is_multiple_of(request.size as u64) {
            return Finding::new(
                FindingKind::Misaligned,
                format!("which is not a multiple of {}", request.size),
            );
        }
        let why = match location {
            Location::Global(..) => "which runs past the end of its buffer".into(),
            Location::Shared(index, offset) => {
                let SharedVariable { name, bytes, .. } = &self.grid.shared[index];
                format!("which is at offset {} from {name}, of {bytes} bytes", offset as isize)
            }
            Location::Local(_) => "which is outside its stack".into(),
            Location::Parameter(_) if request.kind.writes() => {
                "but a kernel's parameters are read-only".into()
            }
            Location::Parameter(_) => "which is past its parameters".into(),
        };
        Finding::new(FindingKind::OutOfBounds, why)
    }

    #[cold]
    fn refuse(
        &self,
        path: &Path<'a>,
        request: &AccessRequest,
        (space, address, lane): (Space, u64, usize),
        why: Finding,
    ) -> Finding {
        self.finding(
            why.kind,
            path,
            1 << lane,
            &format!("{}, {}", describe(request, space, address), why.message),
        )
    }

    #[inline(always)]
    pub(super) fn read_bytes(&mut self, span: &Span, into: &mut [u8]) {
        let (from, offset) = match span.location {
            Location::Global(index, offset) => {
                return self.grid.host.read(self.grid.regions[index].region.id, offset, into);
            }
            Location::Shared(index, offset) => (&self.block.shared.0[index].0, offset),
            Location::Local(offset) => {
                (&self.warp.local[span.lanes.trailing_zeros() as usize], offset)
            }
            Location::Parameter(offset) => (&self.grid.parameters, offset),
        };
        into.copy_from_slice(&from[offset..][..into.len()]);
    }

    #[inline(always)]
    pub(super) fn write_bytes(&mut self, span: &Span, from: &[u8]) {
        let (into, offset) = match span.location {
            Location::Global(index, offset) => {
                return self.grid.host.write(self.grid.regions[index].region.id, offset, from);
            }
            Location::Shared(index, offset) => (&mut self.block.shared.0[index].0, offset),
            Location::Local(offset) => {
                (&mut self.warp.local[span.lanes.trailing_zeros() as usize], offset)
            }
            Location::Parameter(_) => return,
        };
        into[offset..][..from.len()].copy_from_slice(from);
    }

    fn run_of(&self, request: &AccessRequest, span: &Span, offset: usize) -> Run {
        let scope = if request.scope == Some(Scope::Block) { AccessRecord::BLOCK_SCOPE } else { 0 };
        let (warp, time) = (self.warp.order.warp, self.block.order.now);
        let record = AccessRecord { warp, lanes: span.lanes, time, site: request.site | scope };
        Run { offset, size: request.size, count: span.count, kind: request.kind, record }
    }

    /// Checks and records an access, before it is made. `stored` has the bytes of a plain store, and
    /// `needs_value` says that the memory must have been written.
    pub(super) fn check(
        &mut self,
        request: &AccessRequest,
        span: &Span,
        stored: Option<&[u8]>,
        needs_value: bool,
    ) {
        let offset = match span.location {
            Location::Global(index, _) => (span.address - self.grid.regions[index].origin) as usize,
            Location::Shared(_, offset) => offset,
            Location::Local(_) | Location::Parameter(_) => return,
        };
        let (run, grid) = (self.run_of(request, span, offset), &mut *self.grid);
        let accessor =
            (Accessor { block: &self.block.order, warp: &self.warp.order }, grid.has_partial_sync);
        let unwritten = match span.location {
            Location::Global(index, _) => {
                let Mapped { region, shadow, origin } = &mut grid.regions[index];
                let (skew, end) = (
                    (region.addresses.start - *origin) as usize,
                    (region.addresses.end - *origin) as usize,
                );
                let unwritten = shadow.access(run, accessor, &mut grid.conflicts, &mut |page| {
                    let gaps = grid.host.unwritten(
                        region.id,
                        page.start.max(skew) - skew..page.end.min(end) - skew,
                    );
                    gaps.into_iter().map(|gap| gap.start + skew..gap.end + skew).collect()
                });
                let permission = region.permission;
                self.check_contract(request, span, permission);
                unwritten
            }
            Location::Shared(index, _) => self.block.shared.0[index].1.access(
                run,
                accessor,
                &mut grid.conflicts,
                &mut |page| vec![page],
            ),
            Location::Local(_) | Location::Parameter(_) => None,
        };
        if let Some(at) = unwritten.filter(|_| needs_value) {
            self.report(
                FindingKind::UnwrittenRead,
                request,
                span,
                (at - offset, request.site),
                "which nothing has written",
            );
        }
        if !self.grid.conflicts.is_empty() {
            self.report_races(request, span, offset, stored);
        }
    }

    /// Checks a write to shared memory that will be recorded later.
    pub(super) fn check_ahead(&mut self, request: &AccessRequest, span: &Span) {
        if let Location::Shared(index, offset) = span.location {
            let run = self.run_of(request, span, offset);
            let accessor = Accessor { block: &self.block.order, warp: &self.warp.order };
            self.block.shared.0[index].1.check(&run, accessor, &mut self.grid.conflicts);
            // Only the values can tell whether two writes conflict.
            self.grid.conflicts.retain(|conflict| !conflict.kind.writes());
            self.report_races(request, span, offset, None);
        }
    }

    #[inline(always)]
    fn check_contract(&mut self, request: &AccessRequest, span: &Span, permission: Permission) {
        let end = span.address + (span.count * request.size) as u64;
        let (at, why) = match (self.grid.buffer_of(request.origins), permission) {
            (Some(buffer), _) if span.address < buffer.start || end > buffer.end => {
                let at = if span.address < buffer.start {
                    0
                } else {
                    buffer.end.saturating_sub(span.address)
                };
                (
                    at as usize,
                    format!(
                        "which is outside the buffer of {} bytes at {:#x} that its pointer came from",
                        buffer.end - buffer.start,
                        buffer.start
                    ),
                )
            }
            (_, Permission::Undeclared) => (
                0,
                "which is in no buffer that the launch declares; pass it, or wrap it in `Indirect`"
                    .into(),
            ),
            (_, Permission::Read) if request.kind.writes() => {
                (0, "which the launch declares as read-only; pass it as `&mut`".into())
            }
            _ => return,
        };
        self.report(FindingKind::BrokenContract, request, span, (at, request.site), &why);
    }

    /// Reports the element that holds byte `at` of a span.
    #[cold]
    fn report(
        &mut self,
        kind: FindingKind,
        request: &AccessRequest,
        span: &Span,
        (at, other): (usize, u32),
        why: &str,
    ) {
        let element = at / request.size;
        let space = if matches!(span.location, Location::Shared(..)) {
            Space::Shared
        } else {
            Space::Global
        };
        let what = || {
            format!(
                "{}, {why}",
                describe(request, space, span.address + (element * request.size) as u64)
            )
        };
        self.grid.report(
            kind,
            (self.warp.order.warp, span.lanes << element, request.site),
            other,
            what,
        );
    }

    #[inline(never)]
    fn report_races(
        &mut self,
        request: &AccessRequest,
        span: &Span,
        start: usize,
        stored: Option<&[u8]>,
    ) {
        let mut old = [0; 1024];
        if let Some(stored) = stored {
            self.read_bytes(span, &mut old[..stored.len()]);
        }
        let mut conflicts = std::mem::take(&mut self.grid.conflicts);
        for Conflict { offsets, lanes, kind, earlier } in conflicts.drain(..) {
            let (bytes, other) = (
                offsets.start - start..offsets.end - start,
                earlier.site & !AccessRecord::BLOCK_SCOPE,
            );
            let is_same_value =
                kind.writes() && stored.is_some_and(|new| new[bytes.clone()] == old[bytes.clone()]);
            if is_same_value || !self.grid.should_report(FindingKind::Race, request.site, other) {
                continue;
            }
            let accessor = Accessor { block: &self.block.order, warp: &self.warp.order };
            let Some((lane, other_lane)) = accessor.unordered(&earlier, lanes) else { continue };
            let (access, other_thread) = (
                if kind.writes() { "write" } else { "read" },
                self.grid.describe_thread((earlier.warp, 1 << other_lane, other)),
            );
            let why = format!("and nothing orders that against the {access} by {other_thread}");
            let span = Span { lanes: 1 << lane >> (bytes.start / request.size), ..*span };
            self.report(FindingKind::Race, request, &span, (bytes.start, other), &why);
        }
        self.grid.conflicts = conflicts;
    }
}
