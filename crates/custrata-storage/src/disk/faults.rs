//! Makes file operations fail on demand, for tests of this crate and of those above it.

use std::fmt;
use std::sync::Arc;

/// A call to the file system that is about to be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named for its system call")]
pub enum Operation {
    MakeFolder,
    RemoveFolder,
    List,
    Stat,
    Open { direct: bool },
    Lock,
    Allocate,
    Punch,
    Read { direct: bool },
    Write { direct: bool },
    Sync,
    Link,
    Rename,
    Remove,
}

/// What happens in place of an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It fails with this `errno`.
    Errno(i32),
    /// A read or a write moves at most this many bytes. Other operations are unaffected.
    Short(usize),
}

/// Sees every operation of a [`Folder`](super::Folder) first.
#[derive(Clone)]
pub struct FaultHook(pub(super) Arc<dyn Fn(Operation) -> Option<Fault> + Send + Sync>);

impl FaultHook {
    /// `decide` returns `None` to let the operation happen.
    pub fn new(decide: impl Fn(Operation) -> Option<Fault> + Send + Sync + 'static) -> Self {
        Self(Arc::new(decide))
    }
}

impl fmt::Debug for FaultHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultHook")
    }
}
