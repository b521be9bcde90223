//! Where the bytes of an object that was never written can be had again.

use std::sync::Arc;

use custrata_driver::Result;

use crate::core::BackingKind;

pub(crate) type Loader = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) enum Backing {
    /// The object's first holder writes all of it.
    #[default]
    None,
    Zeros,
    Loader(Arc<Loader>),
}

impl Backing {
    pub(crate) fn new(kind: BackingKind, loader: Option<&Arc<Loader>>) -> Self {
        match (kind, loader) {
            (BackingKind::None, _) => Self::None,
            (BackingKind::Loader, Some(loader)) => Self::Loader(loader.clone()),
            _ => Self::Zeros,
        }
    }

    /// Writes the object into memory that may have held another.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::None => {}
            Self::Zeros => bytes.fill(0),
            Self::Loader(load) => {
                // A loader need not write every byte.
                bytes.fill(0);
                load(bytes)?;
            }
        }
        Ok(())
    }
}
