//! Stored objects from files that say what they hold.

#[cfg(feature = "npy")]
mod npy;
#[cfg(feature = "safetensors")]
mod safetensors;

use std::any::type_name;

use custrata_driver::{Error, ErrorKind, Pod, Result};

use crate::backing::UserFile;
use crate::{ElementType, Stored};

/// A stored array with a shape and a type, in C order. Clones are the same object.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    bytes: Stored<u8>,
    element_type: ElementType,
    shape: Vec<usize>,
}

impl StoredTensor {
    fn new(bytes: Stored<u8>, element_type: ElementType, shape: Vec<usize>) -> Self {
        bytes.set_element_type(Some(element_type));
        Self { bytes, element_type, shape }
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The numbers that it holds.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The object, as bytes.
    pub fn as_bytes(&self) -> &Stored<u8> {
        &self.bytes
    }

    /// The same object as elements of `T`, which must be its numbers or arrays of them.
    pub fn typed<T: Pod>(&self) -> Result<Stored<T>> {
        let Self { bytes, element_type, shape } = self;
        if ElementType::of::<T>() == Some(element_type.real())
            && bytes.len().is_multiple_of(size_of::<T>())
        {
            return Ok(bytes.cast());
        }
        let message = format!(
            "the tensor is {element_type}{shape:?}, not of `{}`; use its own type, or `as_bytes`",
            type_name::<T>()
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

impl UserFile {
    /// The `len` bytes from `offset`, or those of them that there are.
    fn read_up_to(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len().saturating_sub(offset)) as usize];
        self.read(offset, [&mut bytes[..]]).map(|()| bytes)
    }

    /// Refuses a file that is shorter than its header says.
    fn require(&self, len: u64) -> Result<()> {
        if len > self.len() {
            let flaw = format!("is cut short, at {} of {len} bytes; get it again", self.len());
            return Err(self.error(ErrorKind::Corrupt, flaw));
        }
        Ok(())
    }
}
