//! Access to another device's memory.
//!
//! A *grant* of access is a [`Resource`], which guards own and submissions use. So access is
//! disabled in the way that memory is freed: after the last guard is dropped and the last use is
//! done.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use custrata_sys::{CUdevice_P2PAttribute, CUresult};

use super::extensions::Extension;
use crate::base::sync::{AtomicU64, Mutex, Ordering};
use crate::core::tracking::{Block, Owner, Pending, Resource, Timeline, Use};
use crate::{Context, Device, Error, ErrorKind, Result};

/// What the link from one device to another can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PeerLink {
    /// Whether access can be enabled.
    pub access: bool,
    /// Whether all atomic operations work across it.
    pub native_atomics: bool,
    /// Whether CUDA arrays can be reached across it.
    pub array_access: bool,
    /// Its speed among the machine's links; lower is faster.
    pub performance_rank: i32,
}

impl Device {
    /// Whether this device's kernels can be given access to `peer`'s memory. A device is not its
    /// own peer.
    pub fn can_access(&self, peer: &Device) -> Result<bool> {
        let mut can = 0;
        if self.driver() == peer.driver() {
            // SAFETY: the pointer is to a live local.
            self.call(|driver| unsafe {
                driver.cuDeviceCanAccessPeer(&raw mut can, self.as_raw(), peer.as_raw())
            })?;
        }
        Ok(can != 0)
    }

    /// Whether each device [can access](Device::can_access) the other.
    pub fn can_access_both_ways(&self, peer: &Device) -> Result<bool> {
        Ok(self.can_access(peer)? && peer.can_access(self)?)
    }

    /// Describes the link to another device of the same driver.
    pub fn link_to(&self, peer: &Device) -> Result<PeerLink> {
        use CUdevice_P2PAttribute as A;
        if self == peer || self.driver() != peer.driver() {
            let message = format!("{self:?} has no link to {peer:?}; name another of its driver");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live local.
            self.call(|driver| unsafe {
                driver.cuDeviceGetP2PAttribute(
                    &raw mut value,
                    attribute,
                    self.as_raw(),
                    peer.as_raw(),
                )
            })
            .map(|()| value)
        };
        Ok(PeerLink {
            access: get(A::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)? != 0,
            native_atomics: get(A::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)? != 0,
            array_access: get(A::CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED)? != 0,
            performance_rank: get(A::CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK)?,
        })
    }
}

/// Lets one context's streams use another's plain device buffers. Guards are counted: access ends
/// once the last is dropped and the work that was queued under it is done.
///
/// Access that another library had enabled stays enabled.
#[derive(Clone, Debug)]
#[must_use = "access lasts only while a guard lives"]
pub struct PeerAccess {
    _grants: Vec<Arc<Resource>>,
}

/// A context's access to others, by their `memory_id`.
#[derive(Default)]
struct Peers {
    /// The grants that new work may use.
    grants: Mutex<HashMap<u64, Weak<Resource>>>,
    /// Incremented, under the lock of `grants`, whenever a grant is added.
    granted: AtomicU64,
    /// The peers that are enabled in the driver. The lock is held across its calls, and is taken
    /// before `grants`.
    enabled: Mutex<HashMap<u64, EnabledPeer>>,
}

struct EnabledPeer {
    /// Includes grants whose guards are gone and whose work is still running.
    grants: usize,
    /// False if another library enabled the access, which we then leave enabled.
    ours: bool,
}

impl Extension for Peers {}

impl Peers {
    fn grant_for(&self, peer: &Context) -> Option<Arc<Resource>> {
        self.grants.lock().get(&peer.0.memory_id)?.upgrade()
    }
}

struct GrantOwner {
    context: Context,
    peer: Context,
}

// SAFETY: a grant is no memory, and is revoked only after its work.
unsafe impl Owner for GrantOwner {
    fn context(&self) -> &Context {
        &self.context
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        let (context, peer) = (self.context.clone(), self.peer.clone());
        self.context.device().cleanup().defer(pending, move || context.revoke(&peer));
    }
}

impl Context {
    /// Lets this context's streams use the plain device buffers of `peer`, in launches and copies.
    /// For a pool's buffers, call `DevicePool::allow_peer` instead.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] unless this device [can access](Device::can_access) the other.
    pub fn enable_peer_access(&self, peer: &Context) -> Result<PeerAccess> {
        Ok(PeerAccess { _grants: vec![self.grant(peer)?] })
    }

    /// As [`Context::enable_peer_access`], in both directions or in neither.
    pub fn enable_peer_access_both_ways(&self, peer: &Context) -> Result<PeerAccess> {
        Ok(PeerAccess { _grants: vec![self.grant(peer)?, peer.grant(self)?] })
    }

    /// Whether a [`PeerAccess`] from this context to `peer` lives.
    pub fn has_peer_access(&self, peer: &Context) -> bool {
        let grants = self.extension::<Peers>().grants.lock();
        grants.get(&peer.0.memory_id).is_some_and(|grant| grant.strong_count() > 0)
    }

    fn grant(&self, peer: &Context) -> Result<Arc<Resource>> {
        if !self.device().can_access(peer.device())? {
            let (from, to) = (self.device(), peer.device());
            let message = format!("{from:?} is no peer of {to:?}; `copy_peer` needs no access");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (peers, id) = (self.extension::<Peers>(), peer.0.memory_id);
        let mut enabled = peers.enabled.lock();
        if let Some(grant) = peers.grant_for(peer) {
            return Ok(grant);
        }
        match enabled.get_mut(&id) {
            Some(entry) => entry.grants += 1,
            None => {
                _ = enabled
                    .insert(id, EnabledPeer { grants: 1, ours: self.enable_in_driver(peer)? })
            }
        }
        let owner = Arc::new(GrantOwner { context: self.clone(), peer: peer.clone() });
        // SAFETY: the revoker releases any block, and nothing has used the grant.
        let grant = unsafe { Resource::new(owner, Block::new(0, 0, id), Pending::new()) };
        let mut grants = peers.grants.lock();
        grants.retain(|_, grant| grant.strong_count() > 0);
        grants.insert(id, Arc::downgrade(&grant));
        peers.granted.fetch_add(1, Ordering::SeqCst);
        Ok(grant)
    }

    /// Returns false if the access was enabled already.
    fn enable_in_driver(&self, peer: &Context) -> Result<bool> {
        const WAS_ON: CUresult = CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
        // SAFETY: the peer is alive.
        match self.call_relaxed(|d| unsafe { d.cuCtxEnablePeerAccess(peer.as_raw(), 0) }) {
            Err(error) if error.status() == Some(WAS_ON) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn revoke(&self, peer: &Context) {
        let (mut enabled, id) = (self.extension::<Peers>().enabled.lock(), peer.0.memory_id);
        let Some(entry) = enabled.get_mut(&id) else { return };
        entry.grants -= 1;
        if entry.grants == 0 && enabled.remove(&id).is_some_and(|entry| entry.ours) {
            // SAFETY: the peer is alive, and no work of ours relies on the access.
            self.destroy_now(|driver| unsafe { driver.cuCtxDisablePeerAccess(peer.as_raw()) });
        }
    }
}

/// Holds the grants that a submission relies on, and records the submission as their use on drop.
pub(crate) struct HeldGrants<'a> {
    timeline: &'a Arc<Timeline>,
    grants: Vec<Arc<Resource>>,
}

impl Drop for HeldGrants<'_> {
    fn drop(&mut self) {
        self.grants.iter().for_each(|grant| grant.inherit(self.timeline.last_point().into()));
    }
}

impl Timeline {
    /// Checks that the stream can access every resource. Drop the result after the submission.
    #[inline]
    pub(crate) fn check_access(
        self: &Arc<Self>,
        uses: &[Use<'_>],
    ) -> Result<Option<HeldGrants<'_>>> {
        let context = self.context();
        let peers = context.extension::<Peers>();
        let granted = || peers.granted.load(Ordering::SeqCst);
        loop {
            let before = granted();
            // Captured work needs access only when it is replayed, and is checked again then.
            let held = (before != 0 && !self.is_captured()).then(|| self.hold_grants(uses));
            uses.iter().try_for_each(|used| used.resource.check_access(context))?;
            // If a grant was added meanwhile, the check may have relied on one that is not held.
            if granted() == before {
                return Ok(held);
            }
        }
    }

    fn hold_grants(self: &Arc<Self>, uses: &[Use<'_>]) -> HeldGrants<'_> {
        let owners = uses.iter().map(|used| used.resource.context());
        let peers = owners.filter(|owner| *owner != self.context());
        let grants =
            peers.filter_map(|peer| self.context().extension::<Peers>().grant_for(peer)).collect();
        HeldGrants { timeline: self, grants }
    }
}
