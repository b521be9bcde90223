//! Other allocators' figures, as `peers/run.sh` has just measured them.

use std::{env, fs};

/// The figure of one peer for one case, from the file that `CUSTRATA_PEERS` names. Its lines are
/// `peer`, `case` and `value`, with tabs between.
pub fn figure(peer: &str, case: &str) -> Option<f64> {
    let table = fs::read_to_string(env::var_os("CUSTRATA_PEERS")?).ok()?;
    let key = format!("{peer}\t{case}\t");
    table.lines().find_map(|line| line.strip_prefix(&key)?.parse().ok())
}

/// The peers' figures for one case.
pub fn figures(case: &str) -> impl Iterator<Item = (&'static str, f64)> {
    let peers = ["pytorch", "pytorch-expandable", "rmm", "driver"].into_iter();
    peers.filter_map(move |peer| Some((peer, figure(peer, case)?)))
}
