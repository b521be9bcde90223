//! Tells which sessions' locks this process can see.
//!
//! On some shared file systems `flock` reaches only one machine, so a free lock does not show that
//! a session is dead. A session's number therefore says where its process ran: its first 32 bits
//! mark a local file system, the next 48 stand for the kernel and the mount, and the rest are
//! random.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use super::names::key_number;
use super::os::{self, Os};

const LOCAL: u32 = 0x10ca_1f50;
const MOUNT_SHIFT: u32 = 48;
const LOCAL_SHIFT: u32 = 96;
const LOW_48_BITS: u128 = (1 << 48) - 1;

/// The machine and the mount through which this process uses one folder.
#[derive(Clone, Copy, Debug)]
pub(super) struct LockScope {
    /// The file system is one that a single kernel has mounted.
    is_local: bool,
    mount: u128,
}

impl LockScope {
    pub(super) fn of(os: &Os, folder: &Path) -> io::Result<Self> {
        let (device, is_local) = os.file_system(folder)?;
        Ok(Self::new(os::boot_id(), device, is_local))
    }

    fn new(boot_id: Option<&str>, device: u64, is_local: bool) -> Self {
        let hash = boot_id.map_or_else(random, |id| key_number(&format!("{device} {id}")) >> 80);
        Self { is_local, mount: hash & LOW_48_BITS }
    }

    pub(super) fn new_session_number(&self) -> u128 {
        let marker = if self.is_local { LOCAL } else { 0 };
        u128::from(marker) << LOCAL_SHIFT | self.mount << MOUNT_SHIFT | random() & LOW_48_BITS
    }

    /// Whether the process of session `number` would be seen to hold its lock, if it lived.
    pub(super) fn covers(&self, number: u128) -> bool {
        // Both must be local: a server's own disk may hold the sessions of its clients.
        let are_local = self.is_local && number >> LOCAL_SHIFT == LOCAL.into();
        are_local || number >> MOUNT_SHIFT & LOW_48_BITS == self.mount
    }
}

fn random() -> u128 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now())).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_lock_is_proof_only_under_one_kernel() {
        let (boot, other) = (Some("0f2a7c1e"), Some("0f2a7c1f"));
        let cases = [
            ((boot, 1, false), (boot, 1, false), true, "one mount of a shared file system"),
            ((boot, 1, false), (other, 1, false), false, "two machines"),
            ((boot, 1, false), (boot, 2, false), false, "two mounts"),
            ((boot, 1, true), (other, 2, true), true, "a local disk after a restart"),
            ((boot, 1, true), (other, 1, false), false, "a server and its client"),
            ((None, 1, false), (None, 1, false), false, "unknown machines"),
        ];
        for (first, second, is_proof, case) in cases {
            let [first, second] = [first, second].map(|it| LockScope::new(it.0, it.1, it.2));
            assert_eq!(first.covers(second.new_session_number()), is_proof, "{case}");
            assert_eq!(second.covers(first.new_session_number()), is_proof, "{case}");
        }
    }
}
