//! Backings: where the bytes of an object that was never written come from, each time that no
//! tier has them.

mod file;
mod watch;

use std::sync::Arc;

use custrata_driver::Result;

pub(crate) use self::file::{FileRange, UserFile};
use crate::core::BackingKind;

pub(crate) type Loader = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) enum Backing {
    /// The object's first holder writes all of it.
    #[default]
    None,
    Zeros,
    Loader(Arc<Loader>),
    File(FileRange),
}

impl Backing {
    /// The backing that one transfer reads. `own` is the object's loader or file; `kind` is `Zeros`
    /// instead if the new replica will be overwritten.
    pub(crate) fn new(kind: BackingKind, own: &Self) -> Self {
        match kind {
            BackingKind::None => Self::None,
            BackingKind::Zeros | BackingKind::Scratch => Self::Zeros,
            BackingKind::Loader | BackingKind::File => own.clone(),
        }
    }

    /// Writes the object into `bytes`, which may still hold another object's data.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::None => {}
            Self::Zeros => bytes.fill(0),
            Self::Loader(load) => {
                // A loader need not write every byte.
                bytes.fill(0);
                load(bytes)?;
            }
            Self::File(range) => range.file.read(range.offset, [bytes])?,
        }
        Ok(())
    }
}
