//! The header of a persistent object's file. Released versions never change.

use custrata_driver::{Error, ErrorKind, Result};

use super::error::DiskError;
use super::os::File;
use super::{ALIGN, CHUNK};
use crate::TypeTag;

const MAGIC: &[u8; 8] = b"CUSTRATA";
const VERSION: u32 = 1;
const FIXED_LEN: usize = 64;
/// The limit on each of the key, the tag and the extension, in bytes.
const MAX_FIELD: usize = 64 << 10;
const MAX_CHUNKS: usize = 1 << 24;
const CHUNK_SIZES: std::ops::RangeInclusive<usize> = ALIGN..=4 << 20;

/// Where each field of the fixed part starts.
mod at {
    pub const VERSION: usize = 8;
    pub const FEATURES: usize = 12;
    pub const LEN: usize = 16;
    pub const WRITTEN: usize = 24;
    pub const CHUNK: usize = 32;
    pub const ELEMENT_SIZE: usize = 36;
    pub const KEY_LEN: usize = 40;
    pub const TAG_LEN: usize = 44;
    pub const EXTENSION_LEN: usize = 48;
    pub const BODY_SUM: usize = 56;
    pub const FIXED_SUM: usize = 60;
}

/// Refuses a key that is too long to store. Any other text is a key.
pub fn check_key(key: &str) -> Result<()> {
    check_field("key", key).map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))
}

fn check_field(field: &str, text: &str) -> Result<(), DiskError> {
    match text.len() {
        ..=MAX_FIELD => Ok(()),
        len => Err(DiskError::Invalid(format!(
            "the {field} has {len} bytes, and the limit is {MAX_FIELD}; use a shorter one"
        ))),
    }
}

/// The fields of a persistent object's header, other than its [`FileLayout`].
#[derive(Clone, Debug)]
pub(super) struct FileHeader {
    pub(super) key: String,
    pub(super) tag: TypeTag,
    /// Seconds since 1970.
    pub(super) written: u64,
}

/// Where an object's bytes are in its file, and what their checksums are.
#[derive(Debug)]
pub(super) struct FileLayout {
    pub(super) len: usize,
    pub(super) chunk: usize,
    pub(super) data_start: u64,
    pub(super) sums: Box<[u32]>,
}

impl FileLayout {
    /// The layout of a new file, as yet without checksums. A temporary object has no header.
    pub(super) fn plan(len: usize, header: Option<&FileHeader>) -> Result<Self, DiskError> {
        let chunks = len.div_ceil(CHUNK);
        if chunks > MAX_CHUNKS {
            let limit = MAX_CHUNKS as u64 * CHUNK as u64;
            let message = format!("it has {len} bytes, and the limit is {limit}; split it");
            return Err(DiskError::Invalid(message));
        }
        let mut data_start = 0;
        if let Some(FileHeader { key, tag, .. }) = header {
            check_field("key", key)?;
            check_field("tag", &tag.name)?;
            data_start = header_len(key.len() + tag.name.len(), chunks) as u64;
        }
        Ok(Self { len, chunk: CHUNK, data_start, sums: Box::default() })
    }

    pub(super) fn file_size(&self) -> u64 {
        self.data_start + (self.len as u64).next_multiple_of(ALIGN as u64)
    }
}

fn header_len(fields: usize, chunks: usize) -> usize {
    (FIXED_LEN + fields + 4 * chunks).next_multiple_of(ALIGN)
}

/// The file's bytes before the data. [`FileLayout::plan`] has checked that each value fits its
/// field.
pub(super) fn encode(header: &FileHeader, layout: &FileLayout) -> Vec<u8> {
    let FileHeader { key, tag, written } = header;
    let mut bytes = [&[0; FIXED_LEN][..], key.as_bytes(), tag.name.as_bytes()].concat();
    bytes.extend(layout.sums.iter().flat_map(|sum| sum.to_le_bytes()));
    bytes.resize(layout.data_start as usize, 0);

    let (fixed, body) = bytes.split_at_mut(FIXED_LEN);
    let mut put = |at: usize, field: &[u8]| fixed[at..][..field.len()].copy_from_slice(field);
    put(0, MAGIC);
    put(at::VERSION, &VERSION.to_le_bytes());
    put(at::LEN, &(layout.len as u64).to_le_bytes());
    put(at::WRITTEN, &written.to_le_bytes());
    put(at::CHUNK, &(layout.chunk as u32).to_le_bytes());
    put(at::ELEMENT_SIZE, &tag.element_size.to_le_bytes());
    put(at::KEY_LEN, &(key.len() as u32).to_le_bytes());
    put(at::TAG_LEN, &(tag.name.len() as u32).to_le_bytes());
    put(at::BODY_SUM, &crc32fast::hash(body).to_le_bytes());
    let (summed, sum) = fixed.split_at_mut(at::FIXED_SUM);
    sum.copy_from_slice(&crc32fast::hash(summed).to_le_bytes());
    bytes
}

/// Reads and checks the header of a buffered `file`. It never allocates more than the limits allow.
pub(super) fn decode(file: &File) -> Result<(FileHeader, FileLayout), DiskError> {
    let require = |holds: bool, flaw| if holds { Ok(()) } else { Err(DiskError::Malformed(flaw)) };
    let size = file.status()?.size;
    if size < FIXED_LEN as u64 {
        return Err(DiskError::Truncated);
    }
    // The file is long enough, so a read that ends early is no proof of damage.
    let mut fixed = [0; FIXED_LEN];
    file.read_at(0, &mut fixed).map_err(DiskError::Io)?;
    let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| fixed[at + i]));
    let long = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| fixed[at + i]));

    require(fixed.starts_with(MAGIC), "the signature is wrong")?;
    // A later version may give everything after this field another meaning.
    match word(at::VERSION) {
        0 => return Err(DiskError::Malformed("the version is 0")),
        VERSION => {}
        newer => return Err(DiskError::Newer(format!("version {newer}; this reads {VERSION}"))),
    }
    let intact = crc32fast::hash(&fixed[..at::FIXED_SUM]) == word(at::FIXED_SUM);
    require(intact, "the header fails its checksum")?;
    if let features @ 1.. = word(at::FEATURES) {
        return Err(DiskError::Newer(format!("it needs features {features:#x}")));
    }

    let [chunk, key_len, tag_len, extension_len] =
        [at::CHUNK, at::KEY_LEN, at::TAG_LEN, at::EXTENSION_LEN].map(|at| word(at) as usize);
    let len = usize::try_from(long(at::LEN)).unwrap_or(usize::MAX);
    require(chunk.is_power_of_two() && CHUNK_SIZES.contains(&chunk), "the chunk size is invalid")?;
    let chunks = len.div_ceil(chunk);
    require(chunks <= MAX_CHUNKS, "it has too many chunks")?;
    require(key_len.max(tag_len).max(extension_len) <= MAX_FIELD, "a field is too long")?;
    let header_len = header_len(key_len + tag_len + extension_len, chunks);
    let mut layout = FileLayout { len, chunk, data_start: header_len as u64, sums: Box::default() };
    if size < layout.file_size() {
        return Err(DiskError::Truncated);
    }

    let mut body = vec![0; header_len - FIXED_LEN];
    file.read_at(FIXED_LEN as u64, &mut body).map_err(DiskError::Io)?;
    require(crc32fast::hash(&body) == word(at::BODY_SUM), "the chunk table fails its checksum")?;
    let (key, rest) = body.split_at(key_len);
    let (name, rest) = rest.split_at(tag_len);
    let (sums, _) = rest[extension_len..].as_chunks();
    layout.sums = sums[..chunks].iter().copied().map(u32::from_le_bytes).collect();
    let text = |bytes| match str::from_utf8(bytes) {
        Ok(text) => Ok(text.to_owned()),
        Err(_) => Err(DiskError::Malformed("the key or the tag is not UTF-8")),
    };
    let tag = TypeTag { element_size: word(at::ELEMENT_SIZE), name: text(name)? };
    Ok((FileHeader { key: text(key)?, tag, written: long(at::WRITTEN) }, layout))
}
