//! Dividing a device among instances.

use std::cmp::Reverse;

use super::Instance;
use crate::{Error, ErrorKind, GreenContext, Result, Runtime, SmGroup};

const MAX_PARTS: usize = 1024;

/// Where an instance's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// On a plain stream, which competes for all of the device's SMs.
    WholeDevice,
    /// On the SMs of a green context.
    GreenContext,
}

impl Instance {
    /// Where the instance's kernels run. This tells whether [`Runtime::partition`] honoured the
    /// weights.
    pub fn placement(&self) -> Placement {
        if self.stream().is_green() { Placement::GreenContext } else { Placement::WholeDevice }
    }
}

impl Runtime {
    /// Creates an instance for each of 1 to 1,024 positive weights. Each has SMs of its own, as
    /// near to its share as the hardware's groups allow, and at least one group.
    ///
    /// All get plain streams instead if the driver or the device has no green contexts, if there
    /// are more weights than groups, or if the runtime is not in the primary context.
    /// [`Instance::placement`] says which, and a `tracing` warning says why.
    pub fn partition<W: Copy + Into<f64>>(&self, weights: &[W]) -> Result<Vec<Instance>> {
        match self.green_contexts(&shares(weights)?) {
            Ok(parts) => parts.iter().map(|part| self.instance_on(&part.new_stream()?)).collect(),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => {
                tracing::warn!("partitioning into plain streams, which ignore weights: {reason}");
                weights.iter().map(|_| self.instance()).collect()
            }
            Err(error) => Err(error),
        }
    }

    fn green_contexts(&self, shares: &[f64]) -> Result<Vec<GreenContext>> {
        let unsupported = |reason: String| Err(Error::new(ErrorKind::Unsupported, reason));
        if !self.context().is_primary() {
            return unsupported("green contexts belong to the primary context".into());
        }
        let split = self.device().split_sms(1)?;
        let (groups, parts) = (split.groups(), shares.len());
        if groups.len() < parts {
            return unsupported(format!(
                "{} groups of SMs cannot make {parts} parts",
                groups.len()
            ));
        }
        // The remainder's SMs have weaker guarantees than a group's, so each part starts with a
        // whole group. The rest go, largest first, to the part that is furthest below its share.
        let (firsts, rest) = groups.split_at(parts);
        let mut parts: Vec<_> = firsts.iter().map(|group| vec![group]).collect();
        let mut rest: Vec<_> = rest.iter().chain(split.remainder()).collect();
        rest.sort_by_key(|group| Reverse(group.sm_count()));

        let total: f64 = groups.iter().chain(split.remainder()).map(sms).sum();
        for group in rest {
            let deficit = |part: &Vec<&SmGroup>, share: f64| {
                share * total - part.iter().copied().map(sms).sum::<f64>()
            };
            let deficits =
                parts.iter_mut().zip(shares).map(|(part, &share)| (deficit(part, share), part));
            if let Some((_, part)) = deficits.max_by(|a, b| a.0.total_cmp(&b.0)) {
                part.push(group);
            }
        }
        parts.into_iter().map(GreenContext::new).collect()
    }
}

fn sms(group: &SmGroup) -> f64 {
    group.sm_count() as f64
}

/// The weights as fractions of their sum.
fn shares<W: Copy + Into<f64>>(weights: &[W]) -> Result<Vec<f64>> {
    let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
    if !(1..=MAX_PARTS).contains(&weights.len()) {
        return invalid(format!(
            "a partition takes 1 to {MAX_PARTS} weights, not {}",
            weights.len()
        ));
    }
    let weights: Vec<f64> = weights.iter().map(|&weight| weight.into()).collect();
    if let Some(bad) = weights.iter().find(|weight| !(weight.is_finite() && **weight > 0.0)) {
        return invalid(format!("{bad} is not a valid weight; each must be finite and above zero"));
    }
    // Divide by the largest weight first, so that the sum cannot overflow.
    let largest = weights.iter().copied().fold(0.0, f64::max);
    let sum: f64 = weights.iter().map(|weight| weight / largest).sum();
    Ok(weights.iter().map(|weight| weight / largest / sum).collect())
}
