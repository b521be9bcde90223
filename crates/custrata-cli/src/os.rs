//! What the operating system says of this machine.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The room left in the file system of `folder`, if that keeps count.
pub fn free_disk_bytes(folder: &Path) -> Option<usize> {
    let path = CString::new(folder.as_os_str().as_bytes()).ok()?;
    let mut facts = MaybeUninit::uninit();
    // SAFETY: `path` ends in a nul, and `facts` is read only after the call has filled it.
    let facts = unsafe {
        (libc::statvfs(path.as_ptr(), facts.as_mut_ptr()) == 0).then(|| facts.assume_init())
    };
    let facts = facts.filter(|facts| facts.f_blocks > 0)?;
    usize::try_from(facts.f_bavail.checked_mul(facts.f_frsize)?).ok()
}
