//! Where the bytes of an object that was never written can be had again.

use std::sync::Arc;

use custrata_driver::Result;

use crate::core::BackingKind;

type Loader = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) enum Backing {
    /// The object's first holder writes all of it.
    #[default]
    None,
    Zeros,
    /// Zeros, also in place of what was written.
    Scratch,
    Loader(Arc<Loader>),
}

impl Backing {
    pub(crate) fn kind(&self) -> BackingKind {
        match self {
            Self::None => BackingKind::None,
            Self::Zeros => BackingKind::Zeros,
            Self::Scratch => BackingKind::Scratch,
            Self::Loader(_) => BackingKind::Loader,
        }
    }

    /// Writes the object into memory that may have held another.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::None => {}
            Self::Zeros | Self::Scratch => bytes.fill(0),
            Self::Loader(load) => {
                // A loader need not write every byte.
                bytes.fill(0);
                load(bytes)?;
            }
        }
        Ok(())
    }
}
