//! The user's file, as bytes for the parts.

use std::path::Path;

use custrata::storage::{ElementType, Storage, Stored};
use custrata::{MIB, Result, Runtime};

use super::invalid_input;

/// At most this much of a `.npy` file is in memory at a time.
const PIECE: usize = 64 * MIB;

/// The file's tensors, by their type.
pub struct Source {
    types: Vec<Tensors>,
    /// A second storage for the file, so that the measured one's budgets and counts are the parts'.
    _storage: Storage,
}

/// The tensors of one type, which are read in turn, and then again.
pub struct Tensors {
    pub element_type: ElementType,
    tensors: Vec<Stored<u8>>,
    bytes: usize,
    /// The bytes given out so far.
    taken: usize,
    /// The tensor to read next, and the offset in it.
    index: usize,
    offset: usize,
}

impl Source {
    pub fn open(gpu: &Runtime, path: &Path) -> Result<Self> {
        let builder = Storage::builder(gpu.device_pool(), gpu.pinned_pool());
        let storage = builder.pinned_budget(0).host_budget(usize::MAX).build()?;
        let mut all = if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("npy")) {
            storage.open_npy(path, PIECE)?
        } else {
            storage.open_safetensors(path)?.into_values().collect()
        };
        all.retain(|tensor| !tensor.as_bytes().is_empty());
        all.sort_by_key(|tensor| tensor.element_type().name());
        let of_one_type = all.chunk_by(|a, b| a.element_type() == b.element_type());
        let types = Vec::from_iter(of_one_type.map(|tensors| Tensors {
            element_type: tensors[0].element_type(),
            bytes: tensors.iter().map(|tensor| tensor.as_bytes().len()).sum(),
            tensors: tensors.iter().map(|tensor| tensor.as_bytes().clone()).collect(),
            taken: 0,
            index: 0,
            offset: 0,
        }));
        if types.is_empty() {
            return invalid_input(format!(
                "{} holds no elements; choose another file",
                path.display()
            ));
        }
        Ok(Self { types, _storage: storage })
    }

    pub fn bytes(&self) -> usize {
        self.types.iter().map(|tensors| tensors.bytes).sum()
    }

    /// The type for the next part of `len` bytes, chosen so that each type keeps its share of the file.
    pub fn next_type(&mut self, len: usize) -> &mut Tensors {
        let progress = |it: &Tensors| (it.taken + len / 2) as f64 / it.bytes as f64;
        let behind = self.types.iter_mut().min_by(|a, b| progress(a).total_cmp(&progress(b)));
        behind.expect("a source has a type")
    }
}

impl Tensors {
    pub fn fill(&mut self, mut part: &mut [u8]) -> Result<()> {
        self.taken += part.len();
        while !part.is_empty() {
            let tensor = &self.tensors[self.index];
            let len = part.len().min(tensor.len() - self.offset);
            let (run, rest) = part.split_at_mut(len);
            run.copy_from_slice(&tensor.read_host()?[self.offset..][..len]);
            // Each part starts with a whole element.
            self.offset = (self.offset + len).next_multiple_of(self.element_type.size());
            if self.offset == tensor.len() {
                // A small file stays in memory, as it is about to be read again.
                if self.bytes > PIECE {
                    tensor.evict()?;
                }
                (self.index, self.offset) = ((self.index + 1) % self.tensors.len(), 0);
            }
            part = rest;
        }
        Ok(())
    }
}
