//! Messages that name the thread and the line.

use super::warp::Path;
use super::{BoundFunction, Grid, Machine, coordinates};
use crate::syntax::Statement;
use crate::{Finding, FindingKind};

/// The most reports of each kind in a launch, as a single mistake tends to show in many places.
const MAX_REPORTS: usize = 16;

impl<'a> BoundFunction<'a> {
    /// Only an empty function has an instruction with no statement, and nothing fails there.
    pub(super) fn statement(&self, pc: u32) -> &'a Statement {
        &self.function.statements[self.code.instructions[pc as usize].statement as usize]
    }
}

impl<'a> Grid<'a> {
    /// The function of a site, and the instruction in it.
    pub(super) fn locate(&self, site: u32) -> (&BoundFunction<'a>, u32) {
        let bound = &self.functions[self.functions.partition_point(|it| it.first_site <= site) - 1];
        (bound, site - bound.first_site)
    }

    /// Names the first of some lanes of a warp, at a site.
    pub(super) fn describe_thread(&self, (warp, lanes, site): (u32, u32, u32)) -> String {
        let warps = self.thread_indices.len() as u32;
        let [x, y, z] = coordinates(warp % warps * 32 + lanes.trailing_zeros(), self.launch.block);
        let [i, j, k] = coordinates(warp / warps, self.launch.grid);
        let thread = format!("thread ({x}, {y}, {z}) of block ({i}, {j}, {k})");
        match self.locate(site) {
            (bound, _) if bound.function.statements.is_empty() => thread,
            (bound, pc) => format!("{thread} at {}", bound.function.describe(bound.statement(pc))),
        }
    }

    /// Whether this pair of sites is new, and the limit not yet reached. Each kind has its own
    /// limit, so that findings which the host ignores hide no others.
    pub(super) fn should_report(&self, kind: FindingKind, site: u32, other: u32) -> bool {
        !self.reported.contains(&(kind, site.min(other), site.max(other)))
            && self.reported.iter().filter(|report| report.0 == kind).count() < MAX_REPORTS
    }

    /// Reports a mistake once for each pair of sites.
    pub(super) fn report(
        &mut self,
        kind: FindingKind,
        place: (u32, u32, u32),
        other: u32,
        what: impl FnOnce() -> String,
    ) {
        if self.should_report(kind, place.2, other) {
            self.reported.insert((kind, place.2.min(other), place.2.max(other)));
            let message = format!("{} {}", self.describe_thread(place), what());
            self.host.report(Finding::new(kind, message));
        }
    }
}

impl Machine<'_, '_> {
    #[cold]
    pub(super) fn finding(
        &self,
        kind: FindingKind,
        path: &Path<'_>,
        lanes: u32,
        what: &str,
    ) -> Finding {
        let place = self.grid.describe_thread((self.warp.order.warp, lanes, path.site()));
        Finding::new(kind, format!("{place} {what}"))
    }
}
