//! The capacity that one plan has counted on.

use smallvec::{SmallVec, smallvec};

use super::policy::Id;
use super::{Shortage, TierId, Tiers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Capacity {
    Free,
    /// Operations have been started that will free it.
    Pending,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    /// What the plan's evictions will free.
    pub(super) coming: usize,
    /// What its copies will take, once they can start.
    pub(super) promised: usize,
}

/// What one plan has counted on, in each tier, beyond what the table records.
pub(super) struct Accounting {
    pub(super) accounts: SmallVec<[Account; 4]>,
    /// Objects that were taken from a tier's policy, and stay in the tier. True for
    /// decoded replicas.
    pub(super) passed: Vec<(TierId, Id, bool)>,
    /// The searches that failed, each with its distance. More bytes, or a greater distance, would
    /// fail too.
    pub(super) shortages: Vec<(u64, Shortage)>,
}

impl Accounting {
    pub(super) fn new(tiers: &Tiers) -> Self {
        let accounts = smallvec![Account::default(); tiers.ids().count()];
        Self { accounts, passed: Vec::new(), shortages: Vec::new() }
    }

    /// Leaves the objects that were passed over to the caller, to put back.
    pub(super) fn take_passed(&mut self) -> impl Iterator<Item = Id> {
        self.passed.drain(..).map(|(_, id, _)| id)
    }

    pub(super) fn promise(&mut self, tier: TierId, bytes: usize) {
        self.accounts[tier.index()].promised += bytes;
    }

    pub(super) fn expect(&mut self, tier: TierId, bytes: usize) {
        self.accounts[tier.index()].coming += bytes;
    }
}
