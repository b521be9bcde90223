//! Compiling CUDA C++ at run time.

mod includes;
mod library;
mod program;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use custrata_sys::Version;

use self::library::{Library, Target};
use crate::base::sync::Mutex;
use crate::{Compiled, Context, Device, Error, ErrorKind, Module, Result};

/// The most bytes of sources and compiled code that one [`Nvrtc`] caches.
const CACHE_BYTES: usize = 64 << 20;

/// CUDA C++, and how to compile it. It converts from text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct CudaSource {
    file_name: String,
    text: String,
    /// Names, each with its text.
    headers: Vec<(String, String)>,
    options: Vec<String>,
    exposed: Vec<String>,
}

impl CudaSource {
    /// A source with no headers and NVRTC's default options.
    pub fn new(text: impl Into<String>) -> Self {
        let (file_name, text) = ("source.cu".into(), text.into());
        Self { file_name, text, headers: Vec::new(), options: Vec::new(), exposed: Vec::new() }
    }

    /// The name of the source in logs and profilers.
    pub fn file_name(self, name: impl Into<String>) -> Self {
        Self { file_name: name.into(), ..self }
    }

    /// Makes `#include "name"` give `text`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Adds one of NVRTC's options, such as `-DTILE=16` or `--use_fast_math`. With `-arch=...`, the
    /// code is for that architecture instead of the device's.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Instantiates a kernel or variable that is not `extern "C"`, such as `reduce<float>` or
    /// `&physics::gravity`, and lets the module find it by this same text.
    pub fn expose(mut self, name: impl Into<String>) -> Self {
        self.exposed.push(name.into());
        self
    }

    fn names_target(&self) -> bool {
        let is_target = |option: &String| {
            ["-arch", "--gpu-architecture"].iter().any(|name| option.trim_start().starts_with(name))
        };
        self.options.iter().any(is_target)
    }

    fn bytes(&self) -> usize {
        self.text.len() + self.headers.iter().map(|(_, text)| text.len()).sum::<usize>()
    }
}

impl From<&str> for CudaSource {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for CudaSource {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

/// NVIDIA's run-time compiler. Clones are cheap, and share a cache.
#[derive(Clone)]
pub struct Nvrtc {
    loaded: Arc<(Library, Mutex<Cache>)>,
    /// Whether another installed library may compile for a device that this one cannot.
    is_installed: bool,
}

/// A source, the device's compute capability as `10 * major + minor`, and the fingerprint of the
/// files that the source includes.
type CacheKey = Arc<(CudaSource, u32, Option<u64>)>;

#[derive(Default)]
struct Cache {
    compiled: HashMap<CacheKey, Compiled>,
    oldest_first: VecDeque<(CacheKey, usize)>,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, key: CacheKey, compiled: &Compiled) {
        let bytes = key.0.bytes() + compiled.image.len() + compiled.log.len();
        if self.compiled.insert(key.clone(), compiled.clone()).is_none() {
            self.oldest_first.push_back((key, bytes));
            self.bytes += bytes;
        }
        while self.bytes > CACHE_BYTES
            && let Some((oldest, bytes)) = self.oldest_first.pop_front()
        {
            self.compiled.remove(&oldest);
            self.bytes -= bytes;
        }
    }
}

impl Nvrtc {
    /// The installed compiler, which is loaded once for the process.
    ///
    /// If `CUSTRATA_NVRTC` is set, it names the only library tried. Otherwise `libnvrtc.so.13` and
    /// `.12` are sought in `CUDA_HOME`, in `CUDA_PATH`, on the loader's path and in
    /// `/usr/local/cuda`. For a GPU or a driver that is too old for the first one found, the first
    /// that suits it compiles instead.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported), with each place tried and why it failed.
    pub fn load() -> Result<Self> {
        Self::installed(None)
    }

    fn installed(device: Option<Target>) -> Result<Self> {
        static LOADED: Mutex<Vec<(PathBuf, Nvrtc)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        let suits = |nvrtc: &Self| {
            device.map_or(Ok(()), |device| nvrtc.loaded.0.architecture_for(device).map(drop))
        };
        if let Some((_, known)) = loaded.iter().find(|(_, known)| suits(known).is_ok()) {
            return Ok(known.clone());
        }
        let mut attempts = String::new();
        for path in library::installed() {
            let known = loaded.iter().find(|(at, _)| *at == path).map(|(_, known)| known.clone());
            let open = || {
                // SAFETY: whoever set up the machine and the environment vouches for the library,
                // as they do for everything else on the loader's path.
                let library = unsafe { Library::open(&path) }.map_err(|error| error.to_string())?;
                let nvrtc =
                    Self { loaded: Arc::new((library, Mutex::default())), is_installed: true };
                loaded.push((path.clone(), nvrtc.clone()));
                Ok(nvrtc)
            };
            match known.map_or_else(open, Ok).and_then(|nvrtc| suits(&nvrtc).map(|()| nvrtc)) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(problem) => attempts += &format!("\n  {problem}"),
            }
        }
        Err(not_found(device, &attempts))
    }

    /// The compiler in the library at `path`, with a cache of its own.
    ///
    /// # Safety
    /// The library, and any `libnvrtc-builtins` beside it, is sound to load, and its `nvrtc*`
    /// symbols behave as NVIDIA's do.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: by the caller's promise.
        let library = unsafe { Library::open(path.as_ref()) };
        let library = library.map_err(|error| not_found(None, &format!("\n  {error}")))?;
        Ok(Self { loaded: Arc::new((library, Mutex::default())), is_installed: false })
    }

    /// The CUDA version that it belongs to.
    pub fn version(&self) -> Version {
        self.loaded.0.version
    }

    /// Compiles a cubin for the device or, if the device is newer than the compiler, PTX.
    ///
    /// The last 64 MiB of sources and results are cached. A source is compiled again if a file that
    /// it includes from disk has changed, and always if a macro names an included file.
    ///
    /// # Errors
    /// If the source does not compile, the detail is a [`CompileError`](crate::CompileError).
    pub fn compile(&self, source: impl Into<CudaSource>, device: &Device) -> Result<Compiled> {
        let (device, (library, _)) = (Target::of(device)?, &*self.loaded);
        let source = source.into();
        if self.is_installed && !source.names_target() && library.architecture_for(device).is_err()
        {
            return Self::installed(Some(device))?.compile_for(source, device);
        }
        self.compile_for(source, device)
    }

    fn compile_for(&self, source: CudaSource, device: Target) -> Result<Compiled> {
        let files = includes::fingerprint(&source);
        let (key, (library, cache)) = ((source, device.capability, files), &*self.loaded);
        if let Some(known) = cache.lock().compiled.get(&key) {
            return Ok(known.clone());
        }
        let compiled = program::compile(library, &key.0, device)?;
        // A file may have changed during the compilation.
        if files.is_some() && includes::fingerprint(&key.0) == files {
            cache.lock().insert(Arc::new(key), &compiled);
        }
        Ok(compiled)
    }
}

fn not_found(device: Option<Target>, attempts: &str) -> Error {
    let message = format!(
        "no usable NVRTC library was found; {}, and name its libnvrtc.so in CUSTRATA_NVRTC if need \
         be. Tried:{attempts}",
        library::advice(device)
    );
    Error::new(ErrorKind::Unsupported, message)
}

impl Context {
    /// Compiles CUDA C++ with the [installed compiler](Nvrtc::load), and loads it.
    pub fn compile(&self, source: impl Into<CudaSource>) -> Result<Module> {
        let device = Target::of(self.device())?;
        Nvrtc::installed(Some(device))?.compile_for(source.into(), device)?.load(self)
    }
}

impl fmt::Debug for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nvrtc({})", self.version())
    }
}
