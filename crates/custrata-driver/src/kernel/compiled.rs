//! The output of the linker or of NVRTC.

use std::fmt;
use std::sync::Arc;

use crate::{Context, JitOptions, Module, Result};

/// What the linker or NVRTC made. Clones are cheap.
///
/// Its bytes, from `as_ref`, can be saved, and later given to [`Context::load_module`] or
/// [`Context::link`].
#[derive(Clone)]
pub struct Compiled {
    pub(super) image: Arc<[u8]>,
    pub(super) log: Arc<str>,
    /// C++ names, each with its symbol.
    pub(super) symbols: Arc<[(String, String)]>,
}

impl Compiled {
    /// Loads it. Kernels and globals that the source named are found by those C++ names too.
    pub fn load(&self, context: &Context) -> Result<Module> {
        // SAFETY: NVIDIA's own tools made the image.
        unsafe { Module::load(context, &self.image, &JitOptions::new(), self.symbols.clone()) }
    }

    /// Warnings, and whatever else the compiler or the linker said.
    pub fn log(&self) -> &str {
        &self.log
    }
}

impl AsRef<[u8]> for Compiled {
    fn as_ref(&self) -> &[u8] {
        &self.image
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compiled({} bytes)", self.image.len())
    }
}
