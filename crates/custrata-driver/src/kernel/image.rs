//! Reads an image of GPU code without the driver: its kind, its length and its kernels' parameters.

use std::collections::HashMap;
use std::sync::Arc;

use custrata_sys::CUjitInputType;

use super::cubin::{self, field};
use crate::{Error, ErrorKind, Result};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// In an ELF header's `e_machine`.
const CUDA_MACHINE: u64 = 190;
const ELF_HEADER_BYTES: u64 = 64;
const FATBIN_HEADER_BYTES: u64 = 16;

/// A copy of an image, as the driver takes it.
pub(super) struct Image {
    /// The image with a NUL appended: the driver takes no length, and reads what it does not
    /// recognise as text.
    pub(super) bytes: Vec<u8>,
    pub(super) kind: CUjitInputType,
}

impl Image {
    /// Refuses an image that is shorter than its header says, which the driver would read past.
    pub(super) fn new(name: &str, bytes: &[u8]) -> Result<Self> {
        use CUjitInputType as Kind;
        let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
        let table_end = |start, entry_size| {
            let size = field(bytes, entry_size, 2).saturating_mul(field(bytes, entry_size + 2, 2));
            field(bytes, start, 8).saturating_add(size)
        };
        let (kind, least) = match bytes {
            [0x7f, b'E', b'L', b'F', ..] => {
                let is_cubin = field(bytes, 18, 2) == CUDA_MACHINE;
                let kind =
                    if is_cubin { Kind::CU_JIT_INPUT_CUBIN } else { Kind::CU_JIT_INPUT_OBJECT };
                (kind, table_end(32, 54).max(table_end(40, 58)).max(ELF_HEADER_BYTES))
            }
            [0x50, 0xed, 0x55, 0xba, ..] => (
                Kind::CU_JIT_INPUT_FATBINARY,
                field(bytes, 6, 2).max(FATBIN_HEADER_BYTES).saturating_add(field(bytes, 8, 8)),
            ),
            _ if bytes.starts_with(b"!<arch>\n") => (Kind::CU_JIT_INPUT_LIBRARY, 1),
            _ => (Kind::CU_JIT_INPUT_PTX, 1),
        };
        if (bytes.len() as u64) < least {
            let message =
                format!("{name} is cut short after {} bytes; build or save it again", bytes.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { bytes: [bytes, &[0]].concat(), kind })
    }

    pub(super) fn signatures(&self) -> Option<Signatures> {
        match self.kind {
            CUjitInputType::CU_JIT_INPUT_CUBIN => {
                cubin::parameter_sizes(&self.bytes).map(Signatures::Cubin)
            }
            _ => self.ptx().map(Signatures::Ptx),
        }
    }

    /// The text without its line comments, if it is PTX.
    fn ptx(&self) -> Option<Arc<str>> {
        let text = (self.kind == CUjitInputType::CU_JIT_INPUT_PTX).then_some(&self.bytes)?;
        let text = String::from_utf8_lossy(text);
        let code = text.lines().flat_map(|line| [line.split("//").next().unwrap_or(line), "\n"]);
        // Block comments could hide or fake a kernel, and no compiler writes them.
        Some(code.collect::<String>()).filter(|code| !code.contains("/*")).map(Arc::from)
    }
}

/// What an image says of its kernels' parameters.
pub(super) enum Signatures {
    Ptx(Arc<str>),
    Cubin(HashMap<String, Box<[usize]>>),
}

impl Signatures {
    /// The sizes of the kernel's parameters, unless they are declared in some unusual way.
    pub(super) fn parameter_sizes(&self, kernel: &str) -> Option<Box<[usize]>> {
        match self {
            Self::Ptx(text) => parameter_sizes(text, kernel),
            Self::Cubin(kernels) => kernels.get(kernel).cloned(),
        }
    }
}

/// The sizes of a kernel's parameters as the image declares them, for the fuzzer.
pub fn declared_parameter_sizes(image: &[u8], kernel: &str) -> Result<Option<Box<[usize]>>> {
    Ok(Image::new("the image", image)?.signatures().and_then(|all| all.parameter_sizes(kernel)))
}

fn parameter_sizes(ptx: &str, kernel: &str) -> Option<Box<[usize]>> {
    let mut entries = ptx.split(".entry").skip(1);
    let list = entries.find_map(|entry| {
        entry.trim_start().strip_prefix(kernel)?.trim_start().strip_prefix('(')
    })?;
    let parameters = list.split_once(')')?.0.split(',');
    parameters.filter(|parameter| !parameter.trim().is_empty()).map(parameter_size).collect()
}

/// The size of `.param [.align N] .TYPE [qualifiers] name[COUNT]`.
fn parameter_size(declaration: &str) -> Option<usize> {
    let (head, count) = match declaration.split_once('[') {
        Some((head, tail)) => (head, tail.trim_end().strip_suffix(']')?.trim().parse().ok()?),
        None => (declaration, 1),
    };
    let bits =
        |word: &str| word.strip_prefix('.')?.strip_prefix(['b', 's', 'u', 'f'])?.parse().ok();
    let bits: usize = head.split_whitespace().find_map(bits)?;
    (bits / 8).checked_mul(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameter_sizes_are_read_from_ptx() {
        let text = "// .entry k(.param .u8 a)\r\n.entry k2() {}\r\n.visible .entry k(\r\n\
            .param .u64 .ptr .global .align 4 a, // first, and (only) pointer\r\n\
            .param .align 16 .b8 b[24], .param .f32 c) {} .entry odd(.param .texref t) {}";
        let ptx = Image::new("it", text.as_bytes()).unwrap().ptx().unwrap();
        let sizes = |kernel| parameter_sizes(&ptx, kernel).map(Vec::from);
        assert_eq!([sizes("k"), sizes("k2")], [Some(vec![8, 24, 4]), Some(vec![])]);
        assert_eq!([sizes("odd"), sizes("absent")], [None, None]);
    }
}
