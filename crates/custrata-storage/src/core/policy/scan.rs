//! What a scan keeps on the device, and how far it fetches ahead.

use std::collections::HashMap;

use super::Id;

/// Small parts get a window of this many bytes, if that is at most this fraction of the budget.
const SMALL_PARTS_WINDOW: usize = 32 << 20;
const WINDOW_FRACTION: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ScanStep {
    pub(crate) bytes: usize,
    /// Steps until the same object comes again, if passes go on.
    pub(crate) comes_again_in: u64,
    /// Whether it stays on the device until then.
    pub(crate) keep: bool,
}

/// One pass over a list of objects.
///
/// The parts that stay are spread evenly among those that stream through. Keeping one run of
/// them would upload as little, but leave the link idle during that run's kernels.
#[derive(Debug)]
pub(crate) struct ScanPlan {
    pub(crate) steps: Vec<ScanStep>,
    /// The most bytes to have fetched and not yet used.
    pub(crate) ahead: usize,
}

impl ScanPlan {
    /// Each of the pipeline's `stages` works on a part, and one more part is queued.
    pub(crate) fn new(parts: &[(Id, usize)], budget: usize, stages: usize) -> Self {
        let mut next_place = HashMap::with_capacity(parts.len());
        let mut total = 0_u128;
        for (place, &(id, bytes)) in parts.iter().enumerate() {
            next_place.entry(id).or_insert_with(|| {
                total += bytes as u128;
                parts.len() + place
            });
        }
        let largest = parts.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0);
        let window = largest
            .saturating_mul(stages + 1)
            .max(SMALL_PARTS_WINDOW.min(budget / WINDOW_FRACTION));
        let kept =
            if total <= budget as u128 { total } else { budget.saturating_sub(window) as u128 };

        // Each byte earns `kept / total` of a byte of room, and a part stays once it is paid for.
        let mut earned = 0;
        let step = |(place, &(id, bytes)): (usize, &(Id, usize))| {
            let next = next_place.insert(id, place).unwrap_or(place);
            let keep = next < parts.len() || {
                earned = u128::saturating_add(earned, bytes as u128 * kept);
                let left =
                    (bytes as u128).checked_mul(total).and_then(|cost| earned.checked_sub(cost));
                left.map(|left| earned = left).is_some()
            };
            ScanStep { bytes, comes_again_in: (next - place) as u64, keep }
        };
        let mut steps: Vec<_> = parts.iter().enumerate().rev().map(step).collect();
        steps.reverse();
        Self { steps, ahead: window.min(budget).saturating_sub(largest) }
    }
}
