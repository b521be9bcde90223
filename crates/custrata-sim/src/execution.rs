//! One operation as it runs: its checked view of memory.

use std::sync::Arc;
use std::{fmt, ptr};

use custrata_sys::CUresult;

use crate::ViolationKind;
use crate::contract::Contract;
use crate::memory::{Access, Kind, Physical};
use crate::schedule::{Operation, Work};
use crate::state::State;

/// Ends a kernel as a device fault does: every later call on its context fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub(crate) CUresult);

impl Fault {
    /// What a kernel's `__trap()` causes.
    pub const TRAP: Self = Self(CUresult::CUDA_ERROR_LAUNCH_FAILED);
    pub(crate) const ILLEGAL_ADDRESS: Self = Self(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    pub(crate) const MISALIGNED: Self = Self(CUresult::CUDA_ERROR_MISALIGNED_ADDRESS);
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the kernel faulted with {}", self.0)
    }
}

impl std::error::Error for Fault {}

/// A checked run of bytes within one allocation.
pub(crate) struct Piece {
    pub(crate) physical: Arc<Physical>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// Where the piece starts in the range asked for.
    pub(crate) position: usize,
}

impl Piece {
    pub(crate) fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.physical.host_address + self.offset)
    }

    fn forget(&self) {
        self.physical.shadow.lock().forget(self.offset..self.offset + self.len);
    }
}

pub(crate) struct Execution<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) operation: &'a Operation,
    /// The id of the context.
    pub(crate) context: u64,
    /// Kernels reach only what is mapped for their device; copy engines reach any device.
    pub(crate) is_kernel: bool,
    /// While it is `Some`, reports go here instead.
    pub(crate) held_reports: Option<Vec<(ViolationKind, String)>>,
    /// In a graph, the buffers that its launch declared besides those of its nodes.
    pub(crate) replay_declared: Option<&'a Contract>,
}

fn describe(operation: &Operation, what: &str) -> String {
    let (stamp, space) = (&operation.stamp, if what.starts_with(':') { "" } else { " " });
    format!("{} on stream {}{space}{what}", stamp.label, stamp.lane)
}

impl Execution<'_> {
    pub(crate) fn run(state: &mut State, operation: &Operation, context: u64) {
        let Work::Device(work) = &operation.work else { return };
        state.last_report = None;
        if state.check_fault(context).is_ok()
            && let Err(Fault(status)) = work(&mut Execution {
                state,
                operation,
                context,
                is_kernel: false,
                held_reports: None,
                replay_declared: None,
            })
        {
            let what = state.last_report.take().unwrap_or_else(|| "faulted".into());
            if let Some(device) = state.context_by_id(context).map(|context| context.device) {
                state.devices[device]
                    .fault_cause
                    .get_or_insert((status, describe(operation, &what)));
            }
            state.fault_context(context, status);
        }
    }

    /// `what` is a predicate, or a colon and a sentence.
    pub(crate) fn report(&mut self, kind: ViolationKind, what: &str) {
        if let Some(held) = &mut self.held_reports {
            return held.push((kind, what.into()));
        }
        // Work goes on after these, so they are not the cause of a later fault.
        use ViolationKind::{BrokenContract, Race, UnwrittenRead};
        if !matches!(kind, BrokenContract | Race | UnwrittenRead) {
            self.state.last_report = Some(what.into());
        }
        self.state.report(kind, describe(self.operation, what));
    }

    /// Finds the bytes of a range, and records the access.
    fn touch(&mut self, address: u64, len: usize, access: Access) -> Result<Vec<Piece>, Fault> {
        let pieces = self.resolve(address, len)?;
        for piece in &pieces {
            self.record(piece, access, address);
        }
        Ok(pieces)
    }

    /// Records an access to a piece, and reports a race. `address` is for the message.
    pub(crate) fn record(&mut self, piece: &Piece, access: Access, address: u64) {
        let range = piece.offset..piece.offset + piece.len;
        let rival = piece.physical.shadow.lock().record(range, access, self.operation);
        if let Some(rival) = rival {
            let what = format!(
                "{access}s {address:#x}, and no event or wait orders it against {} on stream {}",
                rival.label, rival.lane
            );
            self.report(ViolationKind::Race, &what);
        }
    }

    pub(crate) fn resolve(&mut self, address: u64, len: usize) -> Result<Vec<Piece>, Fault> {
        let mut pieces = Vec::new();
        let mut position = 0;
        while position < len {
            let at = address.saturating_add(position as u64);
            let submitted_at = self.operation.stamp.submitted_at;
            // A region newer than the work has taken over the address of the one that it meant.
            let region = self.state.memory.region_at(at).filter(|r| r.born_at <= submitted_at);
            let Some(region) = region else {
                let (kind, state) = match self.state.memory.was_freed(at) {
                    true => (ViolationKind::UseAfterFree, "was freed"),
                    false => (ViolationKind::IllegalAddress, "is not allocated"),
                };
                self.report(kind, &format!("touches {at:#x}, which {state}"));
                return Err(Fault::ILLEGAL_ADDRESS);
            };
            if !self.state.can_reach(self.context, region, self.is_kernel) {
                let what = format!("touches {at:#x}, to which its context has no access");
                self.report(ViolationKind::IllegalAddress, &what);
                return Err(Fault::ILLEGAL_ADDRESS);
            }
            if let Kind::Managed { attached } = region.kind
                && !self.may_touch(attached)
            {
                let what = format!("touches {at:#x}, which is attached elsewhere ({attached:?})");
                self.report(ViolationKind::IllegalAddress, &what);
                return Err(Fault::ILLEGAL_ADDRESS);
            }
            if let Kind::Mapped { .. } = region.kind {
                let stamp = &self.operation.stamp;
                region.last_uses.lock().insert(stamp.lane, stamp.clone());
            }
            let offset = (at - region.base) as usize;
            let run = (region.len - offset).min(len - position);
            pieces.push(Piece { physical: region.physical.clone(), offset, len: run, position });
            position += run;
        }
        Ok(pieces)
    }

    fn check_written(&mut self, pieces: &[Piece], address: u64) {
        let first = pieces.iter().find_map(|piece| {
            let gap = piece.physical.unwritten(piece.offset..piece.offset + piece.len).pop()?;
            Some(address + (piece.position + gap.start - piece.offset) as u64)
        });
        if let Some(at) = first.filter(|_| !self.state.allow_unwritten_reads) {
            self.report(
                ViolationKind::UnwrittenRead,
                &format!("reads {at:#x}, which is unwritten"),
            );
        }
    }

    pub(crate) fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let pieces = self.touch(address, into.len(), Access::Read)?;
        self.check_written(&pieces, address);
        for piece in pieces {
            let into = into[piece.position..].as_mut_ptr();
            // SAFETY: the piece lies within a live allocation, and within `into`.
            unsafe { ptr::copy(piece.pointer(), into, piece.len) };
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault> {
        for piece in self.touch(address, from.len(), Access::Write)? {
            // SAFETY: the piece lies within a live allocation, and within `from`.
            unsafe { ptr::copy(from[piece.position..].as_ptr(), piece.pointer(), piece.len) };
        }
        Ok(())
    }

    /// Counts as a write, but leaves the bytes unwritten.
    pub(crate) fn discard(&mut self, address: u64, len: usize) -> Result<(), Fault> {
        self.touch(address, len, Access::Write)?.iter().for_each(Piece::forget);
        Ok(())
    }

    /// Repeats `pattern` over `len` bytes.
    pub(crate) fn fill(&mut self, address: u64, len: usize, pattern: &[u8]) -> Result<(), Fault> {
        let tile = pattern.repeat((len.min(1 << 16)).div_ceil(pattern.len()));
        for piece in self.touch(address, len, Access::Write)? {
            // Pieces start on whole patterns, as regions and fills are both aligned.
            for start in (0..piece.len).step_by(tile.len()) {
                let run = tile.len().min(piece.len - start);
                // SAFETY: the run lies within the piece, and within `tile`.
                unsafe { ptr::copy(tile.as_ptr(), piece.pointer().add(start), run) };
            }
        }
        Ok(())
    }

    /// Unwritten bytes stay so in a copy between devices; reaching the host, they are reported.
    pub(crate) fn copy(&mut self, from: u64, to: u64, len: usize) -> Result<(), Fault> {
        let sources = self.touch(from, len, Access::Read)?;
        if self.state.memory.region_at(to).is_some_and(|region| region.physical.device.is_none()) {
            self.check_written(&sources, from);
        }
        for source in sources {
            let gaps = source.physical.unwritten(source.offset..source.offset + source.len);
            let start = to + source.position as u64;
            for target in self.touch(start, source.len, Access::Write)? {
                // SAFETY: both pieces lie within live allocations, and `target` within `source`.
                unsafe {
                    ptr::copy(source.pointer().add(target.position), target.pointer(), target.len);
                }
            }
            for gap in gaps {
                let gap_start = start + (gap.start - source.offset) as u64;
                self.resolve(gap_start, gap.len())?.iter().for_each(Piece::forget);
            }
        }
        Ok(())
    }
}
