//! A closure for the gather kernel, which stands for copies. Interpreted, it would check each
//! word by itself, and moving small objects would be many times slower than moving large ones.

use crate::{Fault, Launch};

pub(crate) const COPY_BATCH: &str = "custrata_copy_batch";

/// Carries out a table of copies, each given as its source, its destination and its bytes.
pub(crate) fn copy_batch(launch: &mut Launch<'_>) -> Result<(), Fault> {
    let (table, count) = (launch.arg(0)?, launch.arg::<u32>(1)?);
    let copies = launch.read::<[u64; 3]>(table, count as usize)?;
    copies.into_iter().try_for_each(|[from, to, len]| launch.execution.copy(from, to, len as usize))
}
