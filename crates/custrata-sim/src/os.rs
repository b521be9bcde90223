//! This crate's system calls.

use std::ptr;

/// Zeroed pages that take up memory only once they are touched.
#[derive(Debug)]
pub(crate) struct Pages {
    pub(crate) address: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn map(len: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a fresh anonymous mapping aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { address: start.expose_provenance(), len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is exactly the range that `map` made.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
