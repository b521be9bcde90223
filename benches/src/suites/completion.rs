//! completion

use custrata::Result;

use crate::bench::Bench;

pub fn run(_bench: &mut Bench) -> Result<()> {
    Ok(())
}
