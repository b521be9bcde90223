//! Peer access, which is one-way and has no count, and copies between contexts.

use std::ffi::{c_int, c_uint};

use custrata_sys::{CUcontext, CUdevice, CUdevice_P2PAttribute, CUdeviceptr, CUresult, CUstream};

use crate::ViolationKind;
use crate::entry::Out;
use crate::state::{Call, Status, require};

/// The limit of a machine without NVSwitch.
const MAX_PEERS: usize = 8;

impl Call<'_> {
    pub(crate) fn can_access(&self, from: usize, to: usize) -> bool {
        from != to
            && !self.devices[from].unreachable_peers.contains(&self.devices[to].physical_index)
    }

    pub(crate) fn cuDeviceCanAccessPeer(
        &mut self,
        can: Out<c_int>,
        from: CUdevice,
        to: CUdevice,
    ) -> Status {
        can.set(self.can_access(self.ordinal(from)?, self.ordinal(to)?).into())
    }

    pub(crate) fn cuDeviceGetP2PAttribute(
        &mut self,
        value: Out<c_int>,
        attribute: CUdevice_P2PAttribute,
        from: CUdevice,
        to: CUdevice,
    ) -> Status {
        use CUdevice_P2PAttribute as A;
        if from == to {
            return Err(CUresult::CUDA_ERROR_INVALID_DEVICE);
        }
        let linked = self.can_access(self.ordinal(from)?, self.ordinal(to)?);
        value.set(match attribute {
            A::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED
            | A::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
            | A::CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED => linked.into(),
            A::CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK
            | A::CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED => 0,
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        })
    }

    pub(crate) fn cuCtxEnablePeerAccess(&mut self, peer: CUcontext, flags: c_uint) -> Status {
        require(flags == 0)?;
        let ((peer, peer_device), device) = (self.named_context(peer)?, self.current()?.device);
        if !self.can_access(device, peer_device) {
            return Err(CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        }
        let mut peers = self.current()?.peers.clone();
        peers.retain(|&id| self.context_by_id(id).is_some());
        if peers.contains(&peer) {
            return Err(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        }
        if peers.len() == MAX_PEERS {
            return Err(CUresult::CUDA_ERROR_TOO_MANY_PEERS);
        }
        peers.push(peer);
        self.current()?.peers = peers;
        Ok(())
    }

    /// Queued work is not waited for, and faults if it relied on the access.
    pub(crate) fn cuCtxDisablePeerAccess(&mut self, peer: CUcontext) -> Status {
        let (peer, _) = self.named_context(peer)?;
        let peers = &mut self.current()?.peers;
        let place = peers.iter().position(|&id| id == peer);
        peers.remove(place.ok_or(CUresult::CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)?);
        Ok(())
    }

    pub(crate) unsafe fn cuMemcpyPeerAsync(
        &mut self,
        to: CUdeviceptr,
        target: CUcontext,
        from: CUdeviceptr,
        source: CUcontext,
        len: usize,
        stream: CUstream,
    ) -> Status {
        for (address, context) in [(to, target), (from, source)] {
            let (named, _) = self.named_context(context)?;
            let owner = self.memory.region_at(address).and_then(|region| region.context);
            if owner.is_some_and(|owner| owner != named) {
                let why = format!("was given {address:#x} with another context than its own");
                let status = CUresult::CUDA_ERROR_INVALID_VALUE;
                return Err(self.refuse(ViolationKind::WrongContext, &why, status));
            }
        }
        // SAFETY: the caller gives valid ranges.
        unsafe { self.copy(to, from, len, stream, false) }
    }
}
