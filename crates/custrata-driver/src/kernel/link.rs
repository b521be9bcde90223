//! Linking several inputs into one cubin.

use std::ffi::CString;
use std::sync::Arc;
use std::{ptr, slice};

use custrata_sys::{CUjitInputType, CUlinkState};

use super::image::Image;
use super::jit::JitArguments;
use crate::{Compiled, Context, Error, ErrorKind, JitOptions, Result};

/// Destroys the linker when dropped.
struct Linker<'a>(&'a Context, CUlinkState);

impl Drop for Linker<'_> {
    fn drop(&mut self) {
        // SAFETY: the linker is ours, and its output has been copied.
        self.0.destroy_now(|driver| unsafe { driver.cuLinkDestroy(self.1) });
    }
}

impl Context {
    /// Links named inputs into a cubin for this device. Each is PTX, or a cubin, fatbin, object
    /// file or static library of relocatable device code. The names are only for messages.
    ///
    /// # Errors
    /// Where an input is at fault, the detail is a [`CompileError`](crate::CompileError).
    ///
    /// # Safety
    /// As for [`Context::load_module`], for each input.
    pub unsafe fn link(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
        options: &JitOptions,
    ) -> Result<Compiled> {
        let mut images = Vec::new();
        for (name, bytes) in inputs {
            let name = format!("{:?}", name.as_ref());
            images.push((Image::new(&name, bytes.as_ref())?, name));
        }
        if images.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "linking needs at least one input"));
        }
        let (mut jit, mut raw) = (JitArguments::new(options)?, ptr::null_mut());
        let (count, keys, values) = jit.as_raw();
        // SAFETY: `jit` outlives the linker, and the output is a live local.
        self.call_relaxed(|d| unsafe { d.cuLinkCreate(count, keys, values, &raw mut raw) })?;
        let linker = Linker(self, raw);

        for (Image { bytes, kind }, name) in &mut images {
            // Quoting has escaped any NUL.
            let label = CString::new(name.trim_matches('"')).unwrap_or_default();
            // Only the length of PTX includes the appended NUL.
            let padding = usize::from(*kind != CUjitInputType::CU_JIT_INPUT_PTX);
            let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len() - padding);
            // SAFETY: the linker is alive, the bytes are ours, and the caller vouches for them.
            let added = self.call_relaxed(|driver| unsafe {
                let (keys, values) = (ptr::null_mut(), ptr::null_mut());
                driver.cuLinkAddData(linker.1, *kind, start, len, label.as_ptr(), 0, keys, values)
            });
            added.map_err(|error| jit.explain(&format!("link {name}"), error))?;
        }
        let (mut start, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the linker is alive, and the outputs are live locals.
        self.call_relaxed(|d| unsafe { d.cuLinkComplete(linker.1, &raw mut start, &raw mut len) })
            .map_err(|error| jit.explain("link the inputs", error))?;
        // SAFETY: the cubin is valid while the linker lives.
        let image = unsafe { slice::from_raw_parts(start.cast::<u8>(), len) }.into();
        Ok(Compiled { image, log: jit.log().into(), symbols: Arc::default() })
    }
}
