//! Where and how an object is to be acquired.

/// Marks an acquire whose guards are for GPU work.
#[derive(Debug)]
pub enum OnDevice {}

/// Marks an acquire whose guards are slices in host memory.
#[derive(Debug)]
pub enum OnHost {}

/// An object that is wanted for reading; see [`Stored::shared`](crate::Stored::shared).
#[derive(Clone, Debug)]
pub struct Shared<O>(pub(crate) O);

/// An object that is wanted for writing; see [`Stored::unique`](crate::Stored::unique).
#[derive(Clone, Debug)]
pub struct Unique<O>(pub(crate) O, pub(crate) bool);
