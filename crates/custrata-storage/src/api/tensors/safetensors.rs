//! Checkpoints in the `.safetensors` format: one file, or shards with an index.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use custrata_driver::sys::setting;
use custrata_driver::{Error, ErrorKind, Result};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::StoredTensor;
use crate::backing::UserFile;
use crate::{ElementType, Storage};

/// The format's own limit. It serves for an index too.
const LONGEST_HEADER: u64 = 100_000_000;
const EXTENSION: &str = ".safetensors";
const INDEX_EXTENSION: &str = ".safetensors.index.json";

type Tensors = BTreeMap<String, StoredTensor>;

#[derive(serde::Deserialize)]
struct Index {
    /// Each tensor's shard.
    weight_map: BTreeMap<String, PathBuf>,
}

impl Storage {
    /// Opens a `.safetensors` file, the `.json` index of its shards, or a folder with either, and
    /// gives the tensors by name. Each is a [range](crate::DataFile::range) of its file, so only
    /// headers are read now.
    ///
    /// Of a folder it takes `model.safetensors`, or else the index, or else every `.safetensors`
    /// file. Floats of 4 and 6 bits come as their packed bytes, of type [`U8`](ElementType::U8).
    pub fn open_safetensors(
        &self,
        path: impl AsRef<Path>,
    ) -> Result<BTreeMap<String, StoredTensor>> {
        match &setting::path(path)? {
            folder if folder.is_dir() => self.open_checkpoint_folder(folder),
            index if index.extension().is_some_and(|it| it == "json") => self.open_index(index),
            file => self.open_shard(file),
        }
    }

    fn open_checkpoint_folder(&self, folder: &Path) -> Result<Tensors> {
        let names =
            fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
        let mut names: Vec<_> = names.map_err(|error| UserFile::cannot_read(folder, error))?;
        // macOS leaves a hidden `._name` beside each file that it copies.
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort_unstable();
        let [files, indexes] = [EXTENSION, INDEX_EXTENSION].map(|end| {
            Vec::from_iter(
                names.iter().filter(|it| it.as_encoded_bytes().ends_with(end.as_bytes())),
            )
        });
        let usual = [EXTENSION, INDEX_EXTENSION].map(|end| format!("model{end}"));
        let usual = usual.iter().find_map(|usual| names.iter().find(|name| *name == &**usual));
        let refuse = |kind, flaw| Err(Error::new(kind, format!("{} {flaw}", folder.display())));
        match (usual, &indexes[..]) {
            (Some(name), _) | (None, &[name]) => return self.open_safetensors(folder.join(name)),
            (None, []) if files.is_empty() => {
                let flaw = format!("has no {EXTENSION} file; name the folder that has");
                return refuse(ErrorKind::NotFound, flaw);
            }
            (None, []) => {}
            (None, _) => {
                let flaw = format!("has the indexes {indexes:?}; name one of them");
                return refuse(ErrorKind::InvalidInput, flaw);
            }
        }
        let mut all = Tensors::new();
        for file in files {
            let tensors = self.open_shard(&folder.join(file))?;
            if let Some(name) = tensors.keys().find(|name| all.contains_key(*name)) {
                let flaw = format!("has {name:?} in {file:?} and in another file; name one file");
                return refuse(ErrorKind::InvalidInput, flaw);
            }
            all.extend(tensors);
        }
        Ok(all)
    }

    fn open_index(&self, path: &Path) -> Result<Tensors> {
        let file = UserFile::open(path)?;
        let refuse = |flaw| file.error(ErrorKind::InvalidInput, flaw);
        if file.len() > LONGEST_HEADER {
            return Err(refuse(format!("is too long for an index, at {} bytes", file.len())));
        }
        let text = file.read_up_to(0, LONGEST_HEADER)?;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let Index { weight_map } = serde_json::from_slice(text).map_err(|error| {
            refuse(format!("is not an index, which is UTF-8 JSON with a `weight_map`: {error}"))
        })?;
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        weight_map
            .into_iter()
            .for_each(|(name, shard)| shards.entry(shard).or_default().push(name));
        let mut all = Tensors::new();
        for (shard, names) in shards {
            // Symbolic links are followed, as a Hugging Face cache is made of them.
            if !shard.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
            {
                return Err(refuse(format!(
                    "names the shard {shard:?}, which is outside its folder"
                )));
            }
            let mut tensors = self.open_shard(&path.with_file_name(&shard))?;
            for name in names {
                let Some(tensor) = tensors.remove(&name) else {
                    let flaw =
                        format!("puts {name:?} in {shard:?}, which lacks it; get both again");
                    return Err(refuse(flaw));
                };
                all.insert(name, tensor);
            }
        }
        Ok(all)
    }

    fn open_shard(&self, path: &Path) -> Result<Tensors> {
        let file = self.open_file(path)?;
        let (header, data_start) = read_header(&file.file)?;
        // A working set reads its objects in the order of their creation. Creating them in the
        // file's order lets neighbours share a read.
        let tensors =
            header.offset_keys().into_iter().filter_map(|it| Some((header.info(&it)?, it)));
        let open = |(info, name): (&TensorInfo, String)| {
            let ((start, end), (element_type, shape)) = (info.data_offsets, layout(info));
            let bytes = file.range(data_start + start as u64, end - start)?;
            Ok((name, StoredTensor::new(bytes, element_type, shape)))
        };
        tensors.map(open).collect()
    }
}

/// The header, and where the data starts.
fn read_header(file: &UserFile) -> Result<(Metadata, u64)> {
    let start = file.read_up_to(0, 32)?;
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(length) = length.filter(|&length| length <= LONGEST_HEADER) else {
        let flaw = match start.starts_with(b"version https://git-lfs") {
            true => "is only a Git LFS pointer; run `git lfs pull`",
            false => "is not a .safetensors file; convert it to one",
        };
        return Err(file.error(ErrorKind::InvalidInput, flaw));
    };
    let data_start = size_of::<u64>() as u64 + length;
    file.require(data_start)?;
    let header: Metadata =
        serde_json::from_slice(&file.read_up_to(data_start - length, length)?)
            .map_err(|it| file.error(ErrorKind::InvalidInput, format!("has a bad header: {it}")))?;
    let end = data_start.saturating_add(header.data_len() as u64);
    file.require(end)?;
    if end < file.len() {
        let flaw = format!("has {} bytes after its last tensor; get it again", file.len() - end);
        return Err(file.error(ErrorKind::Corrupt, flaw));
    }
    Ok((header, data_start))
}

fn layout(TensorInfo { dtype, shape, data_offsets }: &TensorInfo) -> (ElementType, Vec<usize>) {
    let element_type = match dtype {
        Dtype::BOOL => ElementType::Bool,
        Dtype::U8 => ElementType::U8,
        Dtype::U16 => ElementType::U16,
        Dtype::U32 => ElementType::U32,
        Dtype::U64 => ElementType::U64,
        Dtype::I8 => ElementType::I8,
        Dtype::I16 => ElementType::I16,
        Dtype::I32 => ElementType::I32,
        Dtype::I64 => ElementType::I64,
        Dtype::F8_E4M3 => ElementType::F8E4M3,
        Dtype::F8_E4M3FNUZ => ElementType::F8E4M3Fnuz,
        Dtype::F8_E5M2 => ElementType::F8E5M2,
        Dtype::F8_E5M2FNUZ => ElementType::F8E5M2Fnuz,
        Dtype::F8_E8M0 => ElementType::F8E8M0,
        Dtype::F16 => ElementType::F16,
        Dtype::BF16 => ElementType::Bf16,
        Dtype::F32 => ElementType::F32,
        Dtype::F64 => ElementType::F64,
        Dtype::C64 => ElementType::Complex64,
        packed => {
            let row_bits = shape.last().and_then(|len| len.checked_mul(packed.bitsize()));
            let shape = match row_bits.filter(|bits| bits.is_multiple_of(8)) {
                Some(bits) => [&shape[..shape.len() - 1], &[bits / 8]].concat(),
                None => vec![data_offsets.1 - data_offsets.0],
            };
            return (ElementType::U8, shape);
        }
    };
    (element_type, shape.clone())
}
