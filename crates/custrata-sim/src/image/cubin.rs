//! Reads kernel signatures and variables out of a cubin. NVIDIA does not document the format; this
//! is what NVRTC's output shows.

use std::collections::{BTreeSet, HashMap};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, Rel64, Rela64};
use object::read::elf::{FileHeader, SectionHeader, Sym};

use super::{Code, Signature, Variable, number, part};

type Header = FileHeader64<LE>;

/// The ELF header's `e_machine`.
pub(super) const MACHINE: u8 = 190;
/// The symbol types of variables: the standard one, and NVIDIA's own.
const OBJECTS: [u8; 2] = [elf::STT_OBJECT, 13];
/// In a symbol's `st_other`.
const IS_KERNEL: u8 = 0x10;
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

/// Symbols and sections can all point at the same bytes. To keep parsing linear, the bytes that they
/// refer to are added up, and may come to this many times the image's size.
const MAX_READ_FACTOR: usize = 8;

/// The bytes that may still be read.
struct ReadBudget(usize);

impl ReadBudget {
    fn spend<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        self.0 = self.0.checked_sub(bytes.len())?;
        Some(bytes)
    }

    fn spend_on_name<'a>(&mut self, name: object::Result<&'a [u8]>) -> Option<&'a str> {
        str::from_utf8(self.spend(name.ok()?)?).ok()
    }
}

/// The length of an image, which ends with its program headers or its section headers.
pub(super) fn length(header: &[u8]) -> Option<usize> {
    let (header, _) = object::from_bytes::<Header>(header).ok()?;
    let end =
        |start: u64, size: u16, count: u16| start.checked_add(u64::from(size) * u64::from(count));
    let programs = end(header.e_phoff(LE), header.e_phentsize(LE), header.e_phnum(LE))?;
    let sections = end(header.e_shoff(LE), header.e_shentsize(LE), header.e_shnum(LE))?;
    Some(programs.max(sections) as usize)
}

/// `None` if the image is not a cubin.
pub(super) fn parse(image: &[u8]) -> Option<Code> {
    let mut budget = ReadBudget(MAX_READ_FACTOR * image.len());
    let header = Header::parse(image).ok().filter(|it| it.e_machine(LE) == MACHINE.into())?;
    let sections = header.sections(LE, image).ok()?;
    let (mut names, mut by_name, mut relocations) = (Vec::new(), HashMap::new(), BTreeSet::new());
    for section in sections.iter() {
        let name = budget.spend_on_name(sections.section_name(LE, section))?;
        names.push(name);
        by_name.insert(name, section);
        // Both kinds of relocation start with the offset that they patch.
        let entry_bytes = match section.sh_type(LE) {
            elf::SHT_REL => size_of::<Rel64<LE>>(),
            elf::SHT_RELA => size_of::<Rela64<LE>>(),
            _ => continue,
        };
        for entry in budget.spend(section.data(LE, image).ok()?)?.chunks_exact(entry_bytes) {
            relocations.insert((section.sh_info(LE) as usize, number(entry, 0, 8)?));
        }
    }
    // Version 8 of the ABI moved the target up a byte in the flags.
    let flags = header.e_flags(LE).to_le_bytes();
    let target = usize::from(flags[usize::from(header.e_ident().abi_version >= 8)]);
    let mut code = Code { target, ..Code::default() };
    let symbols = sections.symbols(LE, image, elf::SHT_SYMTAB).ok()?;
    for symbol in symbols.iter() {
        let name = budget.spend_on_name(symbols.symbol_name(LE, symbol))?;
        let index = usize::from(symbol.st_shndx(LE));
        let Some(&section) = names.get(index) else { continue };
        let is_constant = section == ".nv.constant3";
        if OBJECTS.contains(&symbol.st_type()) && (is_constant || section.starts_with(".nv.global"))
        {
            let (start, bytes) = (symbol.st_value(LE) as usize, symbol.st_size(LE) as usize);
            let data = sections.iter().as_slice()[index].data(LE, image).unwrap_or_default();
            let initial = budget.spend(part(data, start, bytes).unwrap_or_default())?.into();
            let own = (index, start)..(index, start.saturating_add(bytes));
            let holds_address = relocations.range(own).next().is_some();
            let name = name.into();
            code.variables.push(Variable { name, bytes, initial, is_constant, holds_address });
        } else if section.strip_prefix(".text.") == Some(name) {
            if symbol.st_other() & IS_KERNEL == 0 {
                code.defined.push(name.into());
                continue;
            }
            let attributes = by_name.get(&*format!(".nv.info.{name}"))?.data(LE, image).ok()?;
            let mut kernel = signature(name, budget.spend(attributes)?)?;
            let shared = by_name.get(&*format!(".nv.shared.{name}"));
            let reserved = if target >= 90 { RESERVED_SHARED_BYTES } else { 0 };
            kernel.static_shared_bytes =
                shared.map_or(0, |it| it.sh_size(LE) as usize).saturating_sub(reserved);
            code.kernels.push(kernel);
        }
    }
    Some(code)
}

/// Reads a kernel's `.nv.info` section, a list of attributes.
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
