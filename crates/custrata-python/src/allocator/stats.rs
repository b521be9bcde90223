//! What a framework has allocated on one device, in the form that PyTorch reports.

use pyo3::IntoPyObject;

#[derive(Clone, Copy, Debug, Default, IntoPyObject)]
pub(super) struct Stat {
    current: usize,
    peak: usize,
    /// The sums of all rises and of all falls.
    allocated: usize,
    freed: usize,
}

#[derive(Clone, Copy, Debug, Default, IntoPyObject)]
pub(super) struct AllocatorStats {
    blocks: Stat,
    /// With each block rounded up.
    used_bytes: Stat,
    requested_bytes: Stat,
    /// The whole pool's, as last seen.
    reserved_bytes: Stat,
    pub(super) retries: u64,
    pub(super) refusals: u64,
}

impl Stat {
    #[inline]
    fn rise(&mut self, by: usize) {
        self.current += by;
        self.peak = self.peak.max(self.current);
        self.allocated = self.allocated.saturating_add(by);
    }

    #[inline]
    fn fall(&mut self, by: usize) {
        self.current -= by;
        self.freed = self.freed.saturating_add(by);
    }
}

impl AllocatorStats {
    #[inline]
    pub(super) fn count_in(&mut self, requested: usize, used: usize) {
        self.blocks.rise(1);
        self.requested_bytes.rise(requested);
        self.used_bytes.rise(used);
    }

    #[inline]
    pub(super) fn count_out(&mut self, requested: usize, used: usize) {
        self.blocks.fall(1);
        self.requested_bytes.fall(requested);
        self.used_bytes.fall(used);
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.current
    }

    pub(super) fn see_reserved(&mut self, bytes: usize) {
        let reserved = &mut self.reserved_bytes;
        reserved.fall(reserved.current.saturating_sub(bytes));
        reserved.rise(bytes - reserved.current);
    }

    fn each(&mut self) -> [&mut Stat; 4] {
        [
            &mut self.blocks,
            &mut self.used_bytes,
            &mut self.requested_bytes,
            &mut self.reserved_bytes,
        ]
    }

    pub(super) fn reset_peaks(&mut self) {
        self.each().into_iter().for_each(|stat| stat.peak = stat.current);
    }

    pub(super) fn reset_sums(&mut self) {
        self.each().into_iter().for_each(|stat| (stat.allocated, stat.freed) = (0, 0));
        (self.retries, self.refusals) = (0, 0);
    }
}
