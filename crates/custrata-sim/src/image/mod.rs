//! What an image of GPU code declares.

mod cubin;

use std::collections::HashSet;
use std::ffi::CStr;
use std::slice;
use std::sync::Arc;

use custrata_ptx::Module;
use custrata_sys::CUresult;

const ELF: &[u8] = b"\x7fELF";
const FATBIN: &[u8] = b"\x50\xed\x55\xba";
const ELF_HEADER_BYTES: usize = 64;
/// How deep fatbins and linked images may lie within each other.
const MAX_NESTING: usize = 16;
/// The ELF identification bytes that mark the output of [`pack`].
const LINKED: &[u8] = b"\x7fELFcustrata-sim";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) name: Arc<str>,
    /// The offset and the size of each parameter.
    pub(crate) parameters: Vec<(usize, usize)>,
    pub(crate) static_shared_bytes: usize,
    /// From `__launch_bounds__`.
    pub(crate) max_threads: Option<usize>,
    /// From `__cluster_dims__`.
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) needs_cluster: bool,
    /// Its index in [`Code::ptx`], unless it is machine code.
    pub(crate) ptx_kernel: Option<usize>,
}

/// A `__device__` or `__constant__` variable of a cubin.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) bytes: usize,
    /// Its first bytes; the rest are 0.
    pub(crate) initial: Vec<u8>,
    pub(crate) is_constant: bool,
    /// Whether a relocation puts an address in its first value. Relocations are not applied.
    pub(crate) holds_address: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Code {
    /// The lowest compute capability, as `10 * major + minor`.
    pub(crate) target: usize,
    /// The kernels of its cubins, and after [`Code::resolved`] those of its PTX too.
    pub(crate) kernels: Vec<Signature>,
    pub(crate) variables: Vec<Variable>,
    /// All its PTX, linked by [`Code::resolved`].
    pub(crate) ptx: Arc<Module>,
    unlinked: Vec<Module>,
    /// The device functions that its cubins define.
    defined: Vec<String>,
}

/// A status, and the text for the error log.
pub(crate) type LoadFailure = (CUresult, String);

fn malformed() -> LoadFailure {
    (CUresult::CUDA_ERROR_INVALID_IMAGE, String::new())
}

/// The product of three extents.
pub(crate) fn volume(extents: [u32; 3]) -> usize {
    extents.into_iter().fold(1, |product: usize, extent| product.saturating_mul(extent as usize))
}

/// A little-endian number.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(part(bytes, at, width)?.iter().rfold(0, |high, &low| high << 8 | usize::from(low)))
}

fn part(bytes: &[u8], at: usize, len: usize) -> Option<&[u8]> {
    bytes.get(at..)?.get(..len)
}

/// The image at `start`, as far as its header says or, for text, up to its NUL.
///
/// # Safety
/// `start` points to a whole image, which outlives the result.
pub(crate) unsafe fn at<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: by the caller's promise, as each length comes from the image. The headers of binary
    // images contain a NUL too.
    let (text, first) = unsafe {
        (CStr::from_ptr(start.cast()).to_bytes(), |len| slice::from_raw_parts(start, len))
    };
    let len = if text.starts_with(FATBIN) {
        number(first(16), 8, 8).and_then(|payload| payload.checked_add(16))
    } else if text.starts_with(ELF) {
        cubin::length(first(ELF_HEADER_BYTES))
    } else {
        None
    };
    len.map_or(text, first)
}

/// What the linker gives out: its inputs, behind an ELF header that says where they end.
pub(crate) fn pack(inputs: &[Vec<u8>], device: usize) -> Vec<u8> {
    let mut image = LINKED.to_vec();
    image.resize(ELF_HEADER_BYTES, 0);
    for input in inputs {
        image.extend((input.len() as u64).to_le_bytes().iter().chain(input));
    }
    let end = image.len() as u64;
    image[18] = cubin::MACHINE;
    image[40..48].copy_from_slice(&end.to_le_bytes());
    image[48] = device as u8;
    image
}

/// Reads an image for a device of this compute capability.
pub(crate) fn read(image: &[u8], device: usize) -> Result<Code, LoadFailure> {
    read_nested(image, device, 0)
}

fn read_nested(image: &[u8], device: usize, depth: usize) -> Result<Code, LoadFailure> {
    if depth > MAX_NESTING {
        let log = format!("its images are nested more than {MAX_NESTING} deep");
        return Err((CUresult::CUDA_ERROR_INVALID_IMAGE, log));
    }
    if image.starts_with(FATBIN) {
        return read_fatbin(image, device, depth);
    }
    if image.starts_with(ELF) {
        let code = match image.starts_with(LINKED) {
            true => read_linked(image, device, depth)?,
            false => cubin::parse(image).ok_or_else(malformed)?,
        };
        let runs = code.target / 10 == device / 10 && code.target <= device;
        return runs.then_some(code).ok_or((CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU, String::new()));
    }
    let (text, invalid) = (String::from_utf8_lossy(image), CUresult::CUDA_ERROR_INVALID_PTX);
    match Module::parse(&text).map(|module| (module.target() as usize, module)) {
        Ok((target, module)) if target <= device => {
            Ok(Code { target, unlinked: vec![module], ..Code::default() })
        }
        Ok((target, _)) => Err((invalid, format!("sm_{target} is newer than sm_{device}"))),
        Err(error) if text.contains(".version") => Err((invalid, error.to_string())),
        Err(_) => Err(malformed()),
    }
}

fn read_linked(image: &[u8], device: usize, depth: usize) -> Result<Code, LoadFailure> {
    let mut whole = Code { target: number(image, 48, 1).ok_or_else(malformed)?, ..Code::default() };
    let mut rest = image.get(ELF_HEADER_BYTES..).filter(|_| whole.target <= device).unwrap_or(&[]);
    while !rest.is_empty() {
        let input = number(rest, 0, 8).and_then(|len| part(rest, 8, len)).ok_or_else(malformed)?;
        let code = read_nested(input, whole.target, depth + 1)?;
        whole.kernels.extend(code.kernels);
        whole.variables.extend(code.variables);
        whole.defined.extend(code.defined);
        whole.unlinked.extend(code.unlinked);
        rest = &rest[8 + input.len()..];
    }
    Ok(whole)
}

/// Takes the first entry that suits the device. PTX comes before machine code, as it can be run.
fn read_fatbin(image: &[u8], device: usize, depth: usize) -> Result<Code, LoadFailure> {
    let mut rest = image.get(16..).ok_or_else(malformed)?;
    let mut refusal = (CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU, String::new());
    let mut binary = None;
    while !rest.is_empty() {
        let header = number(rest, 4, 4).filter(|&bytes| bytes > 0).ok_or_else(malformed)?;
        let entry = number(rest, 8, 8).and_then(|len| part(rest, header, len));
        let entry = entry.ok_or_else(malformed)?;
        if number(rest, 16, 4) != Some(0) {
            refusal.1 = "the simulator cannot read a compressed fatbin; use --no-compress".into();
        } else {
            match read_nested(entry, device, depth + 1) {
                Ok(code) if code.unlinked.is_empty() => _ = binary.get_or_insert(code),
                Ok(code) => return Ok(code),
                Err((_, log)) if !log.is_empty() => refusal.1 = log,
                Err(_) => {}
            }
        }
        rest = &rest[header + entry.len()..];
    }
    binary.ok_or(refusal)
}

impl Code {
    /// Links its PTX. Fails, with `status`, if that calls a function that nothing defines.
    pub(crate) fn resolved(mut self, status: CUresult) -> Result<Self, LoadFailure> {
        let in_driver = |name: &str| {
            ["vprintf", "malloc", "free"].contains(&name)
                || ["__", "cuda"].iter().any(|prefix| name.starts_with(prefix))
        };
        let defined: HashSet<_> = self.defined.iter().map(String::as_str).collect();
        let ptx = Module::link(self.unlinked.drain(..));
        if let Some(name) =
            ptx.undefined_functions().find(|name| !in_driver(name) && !defined.contains(name))
        {
            return Err((status, format!("undefined reference to '{name}'")));
        }
        self.kernels.extend(ptx.kernels().map(|kernel| Signature {
            name: kernel.name().into(),
            parameters: kernel.parameters(),
            // Finding this takes a walk of the call graph, so `Function::new` fills it in.
            static_shared_bytes: 0,
            max_threads: kernel.max_threads(),
            cluster: kernel.cluster(),
            needs_cluster: kernel.needs_cluster(),
            ptx_kernel: Some(kernel.index()),
        }));
        Ok(Self { ptx: Arc::new(ptx), ..self })
    }

    pub(crate) fn kernel_names(&self) -> impl Iterator<Item = &str> {
        let unlinked = self.unlinked.iter().flat_map(Module::kernels).map(|kernel| kernel.name());
        self.kernels.iter().map(|kernel| &*kernel.name).chain(unlinked)
    }
}
