//! Where the simulator answers otherwise on purpose. The manual lists each.

use std::fmt;

use super::harness::Answer::{Number, Status};
use super::*;

#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    question: &'static str,
    pub real: Answer,
    pub simulated: Answer,
}

/// As a row of the manual's table.
impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {} | {} | {} |", self.question, self.real, self.simulated)
    }
}

macro_rules! differences {
    ($($name:ident $question:literal $real:expr, $simulated:expr;)*) => {
        $(pub const $name: &Difference =
            &Difference { question: $question, real: $real, simulated: $simulated };)*
        const ALL: &[&Difference] = &[$($name),*];
    };
}

differences! {
    WITH_NO_CONTEXT "Submitting to a stream, or freeing, with no context current"
        Status(SUCCESS), Status(INVALID_CONTEXT);
    IN_ANOTHER_CONTEXT "Submitting to a stream with another context current"
        Status(SUCCESS), Status(INVALID_HANDLE);
    UNDEFINED_FLAG "A capture mode, or a split's flag, that the header does not define"
        Status(SUCCESS), Status(INVALID_VALUE);
    UNMAPPING_NOTHING "Unmapping addresses that are not mapped"
        Status(SUCCESS), Status(INVALID_VALUE);
    HANDLE_OF_AN_INTERIOR "An interprocess handle for the middle of an allocation"
        Status(SUCCESS), Status(INVALID_VALUE);
    ATTACHING_TO_LEGACY "Attaching managed memory to the legacy stream alone"
        Status(SUCCESS), Status(INVALID_VALUE);
    PART_OF_AN_ELEMENT "Copying part of an array's element" Status(SUCCESS), Status(INVALID_VALUE);
    BLENDED_INTEGERS "A texture that filters integers" Status(SUCCESS), Status(INVALID_VALUE);
    UNFLAGGED_SURFACE "A surface on an array without the surface flag"
        Status(SUCCESS), Status(INVALID_VALUE);
    MIXED_SPLITS "Describing SMs from two splits together"
        Status(SUCCESS), Status(INVALID_RESOURCE_CONFIGURATION);
    CUBEMAP "A cubemap array" Status(SUCCESS), Status(NOT_SUPPORTED);
    MEMORY_NODE "`cuMemAllocAsync` on a capturing stream" Status(SUCCESS), Status(NOT_SUPPORTED);
    SMALLEST_GROUPS "Groups of 8 in a split of 132 SMs, which depends on the chip"
        Number(15), Number(16);
}

#[test]
fn the_manual_lists_each_difference_and_no_other() {
    let manual = include_str!("../../../../../docs/simulator.md");
    let table = manual.lines().skip_while(|line| !line.starts_with("| Question |")).skip(2);
    let listed: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    let rows: Vec<_> = ALL.iter().map(ToString::to_string).collect();
    assert!(listed == rows, "the table should read:\n{}", rows.join("\n"));
}
