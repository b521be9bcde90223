//! Counts the bytes of this process's temporary files and of this user's persistent ones.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{
    AtomicU64, Mutex, MutexGuard, Ordering, RwLock, RwLockWriteGuard,
};

use super::listing::ListingCache;
use super::os::{Os, Status};

#[derive(Debug)]
pub(super) struct Quota {
    pub(super) limit: u64,
    used: Arc<AtomicU64>,
    peak: AtomicU64,
    /// Locks the keys' file names, and is taken before `keys`. Threads that add new keys share it.
    names: RwLock<()>,
    keys: Mutex<KeyFiles>,
}

#[derive(Debug, Default)]
struct KeyFiles {
    /// The inode and the charge of the file that each key had when it was last seen.
    files: HashMap<u128, (u64, Arc<Charge>)>,
    listing: ListingCache,
}

/// One file's bytes of the quota. The file's key and its readers each hold the charge, as each of
/// them keeps the file on the disk.
#[derive(Debug)]
pub(super) struct Charge {
    used: Arc<AtomicU64>,
    bytes: AtomicU64,
}

impl Charge {
    /// Takes over the bytes of `other`, as the file grows.
    pub(super) fn absorb(&self, other: &Self) {
        self.bytes.fetch_add(other.bytes.swap(0, Ordering::Relaxed), Ordering::Relaxed);
    }

    /// Some of the file's bytes have been freed.
    pub(super) fn release(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}

impl Quota {
    pub(super) fn new(limit: u64) -> Self {
        let (names, keys) = (RwLock::new(()), Mutex::default());
        Self { limit, used: Arc::default(), peak: AtomicU64::new(0), names, keys }
    }

    pub(super) fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub(super) fn peak(&self) -> u64 {
        self.peak.load(Ordering::Relaxed)
    }

    /// Charges a new file, if the quota allows it.
    pub(super) fn reserve(&self, bytes: u64) -> Option<Arc<Charge>> {
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.limit);
        let before = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        Some(self.charged(before, bytes))
    }

    /// The charge of a file that is yet to grow, or is another user's.
    pub(super) fn empty_charge(&self) -> Arc<Charge> {
        self.charged(0, 0)
    }

    fn charged(&self, before: u64, bytes: u64) -> Arc<Charge> {
        self.peak.fetch_max(before.saturating_add(bytes), Ordering::Relaxed);
        Arc::new(Charge { used: Arc::clone(&self.used), bytes: AtomicU64::new(bytes) })
    }

    /// Hold this while looking at keys' files or changing them, so that no file is counted twice.
    pub(super) fn keys(&self) -> LockedKeys<'_> {
        let _names = self.names.write();
        LockedKeys { quota: self, known: self.keys.lock(), _names }
    }

    /// Counts a file under a new key, if `link` gives it that key's name. Unlike with
    /// [`keys`](Self::keys), a batch's threads do not sleep behind each other's system calls.
    pub(super) fn add_key(
        &self,
        key: u128,
        file: (u64, Arc<Charge>),
        link: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let _names = self.names.read();
        link().map(|()| drop(self.keys.lock().files.insert(key, file)))
    }
}

pub(super) struct LockedKeys<'a> {
    quota: &'a Quota,
    known: MutexGuard<'a, KeyFiles>,
    _names: RwLockWriteGuard<'a, ()>,
}

impl LockedKeys<'_> {
    /// Counts a key's existing file, once, whether or not it fits.
    pub(super) fn observe(&mut self, key: u128, file: Status) -> Arc<Charge> {
        let known = self.known.files.remove(&key);
        let same =
            known.filter(|(inode, known)| (*inode, known.bytes()) == (file.inode, file.size));
        let charge = same.map(|(_, charge)| charge).unwrap_or_else(|| {
            self.quota.charged(self.quota.used.fetch_add(file.size, Ordering::Relaxed), file.size)
        });
        self.assign(key, file.inode, Arc::clone(&charge));
        charge
    }

    /// Catches up with what other processes wrote and removed.
    pub(super) fn refresh(&mut self, os: &Os, folder: &Path) -> io::Result<()> {
        let Some(objects) = self.known.listing.refresh(os, folder)? else { return Ok(()) };
        let own = objects.iter().filter(|it| it.status.is_own_file());
        let present: HashMap<_, _> = own.map(|it| (it.number, it.status)).collect();
        self.known.files.retain(|key, _| present.contains_key(key));
        for (key, file) in present {
            self.observe(key, file);
        }
        Ok(())
    }

    pub(super) fn assign(&mut self, key: u128, inode: u64, charge: Arc<Charge>) {
        self.known.files.insert(key, (inode, charge));
    }

    pub(super) fn forget(&mut self, key: u128) {
        self.known.files.remove(&key);
    }
}
