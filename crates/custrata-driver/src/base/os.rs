//! Calls to the operating system: mapping host memory, and the size of a disk.
//!
//! Memory is given back through `libc`, as `rustix` would bypass the C library. MPI and UCX hook
//! `munmap` and `madvise` there, to forget the pages that they have registered with a network card.

use std::path::Path;
use std::sync::Arc;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub use rustix::param::page_size;

use super::host_memory::{Allowance, available_memory};
use super::threads::copy_pool;
use crate::{Error, ErrorKind, Result};

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// The size of the file system that holds `path` and its free bytes, if it reports them.
pub fn disk_total_and_free(path: &Path) -> Option<(usize, usize)> {
    let facts = rustix::fs::statvfs(path).ok().filter(|facts| facts.f_blocks > 0)?;
    let bytes = |blocks| usize::try_from(facts.f_frsize.checked_mul(blocks)?).ok();
    bytes(facts.f_blocks).zip(bytes(facts.f_bavail))
}

/// Zeroed, resident memory, in huge pages where the system has them. It is freed on drop.
#[derive(Debug)]
pub struct Pages {
    start: usize,
    bytes: usize,
    /// Shared with the parts that were split off. Unmapping each part by itself would cut the
    /// mapping up, and a process may only have about 65,000 mappings.
    mapping: Arc<Mapping>,
}

/// A range of whole pages, which is unmapped on drop.
#[derive(Debug)]
struct Mapping {
    start: usize,
    bytes: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: these whole pages are ours alone.
            unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.bytes) };
        }
    }
}

impl Pages {
    /// Maps at least `bytes`, aligned to a huge page, and faults them in on several threads.
    pub fn new(bytes: usize) -> Result<Self> {
        let pages = Self::map(bytes).map_err(|cause| {
            let message = format!(
                "the host has no room for {bytes} bytes ({cause}); free buffers, or trim the pools"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        prefer_huge_pages(pages.start, pages.bytes);
        let page = page_size();
        copy_pool::for_each_piece(pages.bytes, HUGE_PAGE, |piece| {
            for offset in piece.step_by(page) {
                // SAFETY: the byte is in the mapping, and no other thread has this piece.
                unsafe { pages.as_ptr().add(offset).write_volatile(0) };
            }
        });
        Ok(pages)
    }

    fn map(bytes: usize) -> io::Result<Self> {
        static ALLOWANCE: Allowance = Allowance::new();
        if !ALLOWANCE.take(bytes, available_memory) {
            return Err(io::Error::other("more than the machine or the cgroup has left"));
        }
        let bytes = bytes.next_multiple_of(page_size());
        let padded = bytes + HUGE_PAGE;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so nothing is replaced.
        let mapping =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, access, MapFlags::PRIVATE) }?;
        let first = mapping.expose_provenance();
        let start = first.next_multiple_of(HUGE_PAGE);
        drop(Mapping { start: first, bytes: start - first });
        drop(Mapping { start: start + bytes, bytes: first + HUGE_PAGE - start });
        Ok(Self { start, bytes, mapping: Arc::new(Mapping { start, bytes }) })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// Splits off the pages after the first `bytes`, rounded up to whole pages.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let kept = bytes.min(self.bytes).next_multiple_of(page_size());
        let mapping = self.mapping.clone();
        let rest = Self { start: self.start + kept, bytes: self.bytes - kept, mapping };
        self.bytes = kept;
        rest
    }

    /// Leaves the pages out of forked children. A write after a fork could otherwise give this
    /// process a copy that the GPU does not see.
    pub(crate) fn keep_from_children(&self) {
        advise(self.start, self.bytes, Advice::LinuxDontFork);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.bytes == 0 || Arc::strong_count(&self.mapping) == 1 {
            return;
        }
        // The kernel would otherwise fill the hole again, to make a huge page.
        advise(self.mapping.start, self.mapping.bytes, Advice::LinuxNoHugepage);
        // This splits the huge pages at the hole's ends, which would otherwise stay allocated.
        let page = page_size();
        for end in [self.start, self.start + self.bytes - page] {
            advise(end, page, Advice::LinuxCold);
        }
        // SAFETY: these whole pages are ours alone, and nothing reads them again.
        let discard = |advice| unsafe { libc::madvise(self.as_ptr().cast(), self.bytes, advice) };
        // `MADV_DONTNEED` is refused in a process that has locked its memory.
        _ = discard(libc::MADV_DONTNEED) == 0 || discard(libc::MADV_DONTNEED_LOCKED) == 0;
    }
}

/// Asks for the aligned part of a range to be faulted in as huge pages.
pub(crate) fn prefer_huge_pages(start: usize, bytes: usize) {
    let (first, end) = (start.next_multiple_of(HUGE_PAGE), (start + bytes) / HUGE_PAGE * HUGE_PAGE);
    if first < end {
        advise(first, end - first, Advice::LinuxHugepage);
    }
}

/// Ignores a refusal, which only costs speed.
fn advise(start: usize, bytes: usize, advice: Advice) {
    // SAFETY: none of the advice given through this function changes what the process reads there.
    _ = unsafe { mm::madvise(ptr::without_provenance_mut(start), bytes, advice) };
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::{c_int, c_void};

    use super::*;

    thread_local!(static LAST_UNMAPPED: Cell<usize> = const { Cell::new(0) });

    /// Replaces the C library's function in this test program, as a memory hook does.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn munmap(start: *mut c_void, bytes: usize) -> c_int {
        LAST_UNMAPPED.set(start.addr());
        // SAFETY: by the caller's promise.
        unsafe { libc::syscall(libc::SYS_munmap, start, bytes) as c_int }
    }

    #[test]
    fn a_hook_in_the_c_library_sees_pages_go() {
        let pages = Pages::new(1).unwrap();
        let start = pages.start;
        drop(pages);
        assert_eq!(LAST_UNMAPPED.get(), start);
    }
}
