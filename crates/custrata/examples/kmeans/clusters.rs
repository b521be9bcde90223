//! The host's half of Lloyd's algorithm: moving the centres.

use std::time::Duration;

use custrata::{Error, ErrorKind, Result};

use crate::matrix::Matrix;

/// The centres and their totals stay in memory, outside the budget.
const MAX_CENTRE_VALUES: usize = 1 << 27;

pub struct Clusters {
    columns: usize,
    centres: Vec<f64>,
    max_passes: u64,
    outcome: Outcome,
}

/// How the last pass assigned the rows.
#[derive(Default)]
pub struct Outcome {
    pub inertia: f64,
    pub counts: Vec<u64>,
    pub passes: u64,
    pub converged: bool,
    pub time: Duration,
}

impl Clusters {
    pub fn check_count(matrix: &Matrix, k: usize) -> Result<()> {
        let Matrix { rows, columns, .. } = *matrix;
        let most = rows.min(MAX_CENTRE_VALUES / columns);
        if !(1..=most).contains(&k) {
            let message =
                format!("--k is {k}, but {rows} rows of {columns} columns allow 1 to {most}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(())
    }

    pub fn new(centres: &[f32], columns: usize, max_passes: u64) -> Self {
        let centres = centres.iter().copied().map(f64::from).collect();
        Self { columns, centres, max_passes, outcome: Outcome::default() }
    }

    fn count(&self) -> usize {
        self.centres.len() / self.columns
    }

    pub fn centres(&self) -> &[f64] {
        &self.centres
    }

    /// The length of the kernel's `totals`; see `kernel.cu` for the layout.
    pub fn totals_len(&self) -> usize {
        self.count() * (self.columns + 1) + 1
    }

    pub fn is_finished(&self) -> bool {
        self.outcome.converged || self.outcome.passes >= self.max_passes
    }

    /// Moves each centre to the mean of its rows. A centre with no rows stays where it is.
    pub fn update(&mut self, totals: &[f64]) {
        let before = self.centres.clone();
        let clusters = totals.chunks_exact(self.columns + 1);
        self.outcome.counts = clusters.clone().map(|sums| sums[self.columns] as u64).collect();
        for (centre, sums) in self.centres.chunks_mut(self.columns).zip(clusters) {
            let count = sums[self.columns];
            for (value, sum) in centre.iter_mut().zip(sums).filter(|_| count > 0.0) {
                // Rounding hides the order of the GPU's additions, so that centres come to rest.
                *value = f64::from((sum / count) as f32);
            }
        }
        self.outcome.inertia = totals[totals.len() - 1];
        self.outcome.passes += 1;
        self.outcome.converged = self.centres == before;
    }

    pub fn outcome(self, time: Duration) -> Outcome {
        Outcome { time, ..self.outcome }
    }
}
