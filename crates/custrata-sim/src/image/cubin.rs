//! Reads kernel signatures and variables out of a cubin. NVIDIA does not document the format; this
//! is what NVRTC's output shows.

use std::collections::HashMap;
use std::ffi::CStr;

use super::{Code, Signature, Variable, number, part};

/// The ELF header's `e_machine`.
pub(super) const MACHINE: u8 = 190;
const SECTION_BYTES: usize = 64;
const SYMBOL_BYTES: usize = 24;
const NO_BITS: usize = 8;
/// The kinds of symbol that are variables.
const OBJECTS: [usize; 2] = [1, 13];
/// In a symbol's `st_other`.
const IS_KERNEL: usize = 0x10;
/// From compute capability 9.0, a kernel's shared section starts with the driver's own bytes.
const RESERVED_SHARED_BYTES: usize = 1024;

// The attributes in a kernel's `.nv.info` section.
const MAX_THREADS: u8 = 0x05;
const REQUIRED_THREADS: u8 = 0x10;
const PARAMETER: u8 = 0x17;
const CLUSTER: u8 = 0x3d;
const NEEDS_CLUSTER: u8 = 0x3e;
const LARGE_PARAMETER: u8 = 0x45;
/// The format of an attribute whose value follows its size.
const SIZED: u8 = 4;

/// Symbols and sections can all point at the same bytes, so what they refer to is added up, and may
/// come to this many times the image's size.
const MOST_READINGS: usize = 8;

/// The bytes that may still be read.
struct Allowance(usize);

impl Allowance {
    fn spend<T: AsRef<[u8]>>(&mut self, read: T) -> Option<T> {
        self.0 = self.0.checked_sub(read.as_ref().len())?;
        Some(read)
    }
}

struct Section<'a> {
    name: &'a str,
    size: usize,
    /// Empty if they are all 0.
    bytes: &'a [u8],
}

/// Where the last of an ELF header's two tables ends.
pub(super) fn length(header: &[u8]) -> Option<usize> {
    let end = |start, entry| {
        let bytes = number(header, entry, 2)? * number(header, entry + 2, 2)?;
        number(header, start, 8)?.checked_add(bytes)
    };
    Some(end(32, 54)?.max(end(40, 58)?))
}

fn text(table: &[u8], at: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(table.get(at..)?).ok()?.to_str().ok()
}

fn sections<'a>(image: &'a [u8], allowance: &mut Allowance) -> Option<Vec<Section<'a>>> {
    let table = part(image, number(image, 40, 8)?, number(image, 60, 2)? * SECTION_BYTES)?;
    let contents = |header| part(image, number(header, 24, 8)?, number(header, 32, 8)?);
    let names = contents(table.chunks(SECTION_BYTES).nth(number(image, 62, 2)?)?)?;
    let section = |header| {
        let is_stored = number(header, 4, 4)? != NO_BITS;
        Some(Section {
            name: allowance.spend(text(names, number(header, 0, 4)?)?)?,
            size: number(header, 32, 8)?,
            bytes: contents(header).filter(|_| is_stored).unwrap_or_default(),
        })
    };
    table.chunks(SECTION_BYTES).map(section).collect()
}

/// `None` if the image is not a cubin.
pub(super) fn parse(image: &[u8]) -> Option<Code> {
    let mut allowance = Allowance(MOST_READINGS * image.len());
    let sections = sections(image, &mut allowance);
    let sections = sections.filter(|_| number(image, 18, 2) == Some(MACHINE.into()))?;
    let named: HashMap<_, _> = sections.iter().map(|section| (section.name, section)).collect();
    // Version 8 of the ABI moved the target up a byte in the flags.
    let target = number(image, if number(image, 8, 1)? < 8 { 48 } else { 49 }, 1)?;
    let mut code = Code { target, ..Code::default() };
    for symbol in named.get(".symtab")?.bytes.chunks_exact(SYMBOL_BYTES) {
        let name = allowance.spend(text(named.get(".strtab")?.bytes, number(symbol, 0, 4)?)?)?;
        let Some(section) = sections.get(number(symbol, 6, 2)?) else { continue };
        let (kind, is_constant) = (number(symbol, 4, 1)? & 0xf, section.name == ".nv.constant3");
        if OBJECTS.contains(&kind) && (is_constant || section.name.starts_with(".nv.global")) {
            let bytes = number(symbol, 16, 8)?;
            let initial = part(section.bytes, number(symbol, 8, 8)?, bytes).unwrap_or_default();
            let (name, initial) = (name.into(), allowance.spend(initial)?.into());
            code.variables.push(Variable { name, bytes, initial, is_constant });
        } else if section.name.strip_prefix(".text.") == Some(name) {
            if number(symbol, 5, 1)? & IS_KERNEL == 0 {
                code.defined.push(name.into());
                continue;
            }
            let attributes = named.get(&*format!(".nv.info.{name}"))?.bytes;
            let mut kernel = signature(name, allowance.spend(attributes)?)?;
            let shared = named.get(&*format!(".nv.shared.{name}")).map_or(0, |it| it.size);
            let reserved = if target >= 90 { RESERVED_SHARED_BYTES } else { 0 };
            kernel.static_shared_bytes = shared.saturating_sub(reserved);
            code.kernels.push(kernel);
        }
    }
    Some(code)
}

fn signature(name: &str, mut attributes: &[u8]) -> Option<Signature> {
    let mut kernel = Signature { name: name.into(), ..Signature::default() };
    while let [format, id, ..] = *attributes {
        let len = if format == SIZED { number(attributes, 2, 2)? } else { 0 };
        let value = part(attributes, 4, len)?;
        let extents = || Some([number(value, 0, 4)?, number(value, 4, 4)?, number(value, 8, 4)?]);
        match id {
            PARAMETER => kernel.parameters.push((number(value, 6, 2)?, number(value, 8, 4)? >> 18)),
            LARGE_PARAMETER => kernel.parameters.push((number(value, 6, 2)?, number(value, 8, 2)?)),
            MAX_THREADS | REQUIRED_THREADS => {
                kernel.max_threads = extents()?.into_iter().try_fold(1, usize::checked_mul);
            }
            CLUSTER => kernel.cluster = Some(extents()?.map(|blocks| blocks as u32)),
            NEEDS_CLUSTER => kernel.needs_cluster = true,
            _ => {}
        }
        attributes = &attributes[4 + len..];
    }
    kernel.parameters.sort_unstable();
    Some(kernel)
}
