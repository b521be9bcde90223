//! What every kind of pool can do besides allocating: ask others to free memory, and help to debug.

use std::io::Write;
use std::sync::Weak;

use custrata_driver::plumbing::sync::Mutex;

use crate::LabelUsage;

/// The byte that poisoning writes. Floats read it as NaN.
pub(crate) const POISON: u8 = 0xFF;

/// Frees memory of a pool that has run out.
pub trait Reclaim: Send + Sync {
    /// Tries to free `bytes`, and says whether it freed anything. The pool then tries again, and
    /// may ask again. No lock of the pool is held.
    fn reclaim(&self, bytes: usize) -> bool;
}

/// The reclaimers that a pool asks before it fails. A dropped reclaimer is skipped.
#[derive(Debug, Default)]
pub(crate) struct Reclaimers(Mutex<Vec<Weak<dyn Reclaim>>>);

impl Reclaimers {
    pub(crate) fn add(&self, reclaimer: Weak<dyn Reclaim>) {
        let mut reclaimers = self.0.lock();
        reclaimers.retain(|known| known.strong_count() > 0);
        reclaimers.push(reclaimer);
    }

    /// Asks each reclaimer in turn, until one frees something.
    pub(crate) fn reclaim(&self, bytes: usize) -> bool {
        let reclaimers = self.0.lock().clone();
        reclaimers.iter().filter_map(Weak::upgrade).any(|reclaimer| reclaimer.reclaim(bytes))
    }
}

/// Lists the blocks that outlive a pool, if there are any. `pool` reads like "device".
pub(crate) fn report_leaks(pool: &str, leaks: &[LabelUsage]) {
    if !leaks.is_empty() {
        let leaks: Vec<_> = leaks.iter().map(ToString::to_string).collect();
        let report = format!("blocks outlive their {pool} pool: {}", leaks.join(", "));
        tracing::warn!("{report}");
        // `eprintln!` would panic on a closed standard error.
        _ = writeln!(std::io::stderr(), "custrata: {report}");
    }
}
