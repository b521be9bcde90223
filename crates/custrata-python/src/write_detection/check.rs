//! The answers that the storage gets when it asks whether a consumer wrote.

use std::sync::{Arc, Weak};

use custrata::Slice;
use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, Resource};
use custrata::storage::WriteCheck;

use super::hash::{Digest, Hasher, Occasion};

/// The check for memory that was not hashed.
pub(super) struct AssumeWritten;

impl WriteCheck for AssumeWritten {
    fn poll(&self) -> Option<bool> {
        Some(true)
    }

    fn wait(&self) -> bool {
        true
    }
}

/// Compares the hash from before a loan with one from after it.
pub(super) struct Comparison {
    before: Arc<Digest>,
    after: Mutex<After>,
}

enum After {
    /// The second hash will be taken if the storage asks.
    Deferred(Replica),
    Started(Arc<Digest>),
    /// A later loan of the same memory answers for this one too.
    Superseded,
    Unknown,
}

#[derive(Clone)]
struct Replica {
    hasher: Arc<Hasher>,
    /// A weak reference, since otherwise an eviction would free nothing.
    resource: Weak<Resource>,
    len: usize,
}

impl Replica {
    fn hash(&self, occasion: Occasion) -> After {
        let Some(resource) = self.resource.upgrade() else { return After::Unknown };
        // SAFETY: the resource holds `len` bytes, which the host never refers to.
        let bytes = unsafe { Slice::from_resource(&resource, 0, self.len) };
        self.hasher.start(bytes, occasion).map_or(After::Unknown, After::Started)
    }
}

impl Comparison {
    /// `whole` is all of a stored object. Its second hash is taken only if the storage asks.
    pub(super) fn deferred(
        before: Arc<Digest>,
        hasher: &Arc<Hasher>,
        whole: Slice<'_, u8>,
    ) -> Arc<Self> {
        let resource = Arc::downgrade(whole.as_use().resource);
        let replica = Replica { hasher: hasher.clone(), resource, len: whole.len() };
        Arc::new(Self { before, after: Mutex::new(After::Deferred(replica)) })
    }

    /// Queues the second hash, if it is still deferred.
    pub(super) fn start(&self, occasion: Occasion) {
        let mut after = self.after.lock();
        if let After::Deferred(replica) = &*after {
            *after = replica.hash(occasion);
        }
    }

    /// Keeps the second hash from starting, since the memory is about to be writable again.
    /// Returns the hash that the next comparison can start from, if there is one.
    ///
    /// `may_supersede` says that the storage still holds this check, and will get another for the
    /// same memory before it can evict that.
    pub(super) fn close(&self, may_supersede: bool) -> Option<Arc<Digest>> {
        let mut after = self.after.lock();
        match &*after {
            After::Started(digest) => Some(digest.clone()),
            After::Deferred(_) => {
                *after = if may_supersede { After::Superseded } else { After::Unknown };
                may_supersede.then(|| self.before.clone())
            }
            After::Superseded | After::Unknown => None,
        }
    }

    fn differs(&self, after: &Digest) -> bool {
        !matches!((self.before.wait(), after.wait()), (Ok(before), Ok(after)) if before == after)
    }
}

impl WriteCheck for Comparison {
    fn poll(&self) -> Option<bool> {
        match &*self.after.try_lock()? {
            After::Deferred(_) => None,
            After::Started(after) => {
                (after.is_ready() && self.before.is_ready()).then(|| self.differs(after))
            }
            After::Superseded => Some(false),
            After::Unknown => Some(true),
        }
    }

    /// Releases the lock during each wait, so that a new loan is not held up.
    fn wait(&self) -> bool {
        loop {
            let after = self.after.lock();
            match &*after {
                After::Deferred(replica) => {
                    let writes = replica.resource.upgrade().map(|r| r.conflicts(Access::Read));
                    drop(after);
                    // A hash that had to wait on its stream would hold up downloads. The hash is
                    // ordered after the writes anyway, so a failure here loses nothing.
                    _ = writes.unwrap_or_default().wait();
                    self.start(Occasion::Demand);
                }
                After::Started(digest) => {
                    let digest = digest.clone();
                    drop(after);
                    return self.differs(&digest);
                }
                After::Superseded => return false,
                After::Unknown => return true,
            }
        }
    }
}
