//! One operation as it runs: its checked view of memory.

use std::ptr;
use std::sync::Arc;

use custrata_sys::CUresult;

use crate::ViolationKind;
use crate::contract::Contract;
use crate::memory::{Access, Physical, RegionKind};
use crate::schedule::{Operation, Work};
use crate::state::State;

/// Ends a kernel as a device fault does: every later call on its context fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the kernel faulted with {0}")]
pub struct Fault(pub(crate) CUresult);

impl Fault {
    /// What a kernel's `__trap()` causes.
    pub const TRAP: Self = Self(CUresult::CUDA_ERROR_LAUNCH_FAILED);
    pub(crate) const ILLEGAL_ADDRESS: Self = Self(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    pub(crate) const MISALIGNED: Self = Self(CUresult::CUDA_ERROR_MISALIGNED_ADDRESS);
}

/// A checked run of bytes within one allocation.
pub(crate) struct Span {
    pub(crate) physical: Arc<Physical>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// Where the span starts in the range asked for.
    pub(crate) position: usize,
}

impl Span {
    pub(crate) fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.physical.host_address + self.offset)
    }

    fn mark_unwritten(&self) {
        self.physical.shadow.lock().mark_unwritten(self.offset..self.offset + self.len);
    }
}

pub(crate) struct Execution<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) operation: &'a Operation,
    /// The id of the context.
    pub(crate) context: u64,
    /// Kernels reach only what is mapped for their device; copy engines reach any device.
    pub(crate) is_kernel: bool,
    /// While this is `Some`, reports are collected here, for the interpreter to add thread and
    /// line.
    pub(crate) deferred_reports: Option<Vec<(ViolationKind, String)>>,
    /// In a graph, the buffers that the graph's launch declared besides those of its nodes.
    pub(crate) replay_declared: Option<&'a Contract>,
}

fn describe(operation: &Operation, what: &str) -> String {
    let (info, space) = (&operation.info, if what.starts_with(':') { "" } else { " " });
    format!("{} on stream {}{space}{what}", info.label, info.queue)
}

impl Execution<'_> {
    pub(crate) fn run(state: &mut State, operation: &Operation, context: u64) {
        let Work::Device(work) = &operation.work else { return };
        state.fault_message = None;
        if state.check_fault(context).is_ok()
            && let Err(Fault(status)) = work(&mut Execution {
                state,
                operation,
                context,
                is_kernel: false,
                deferred_reports: None,
                replay_declared: None,
            })
        {
            let what = state.fault_message.take().unwrap_or_else(|| "faulted".into());
            if let Some(device) = state.context_by_id(context).map(|context| context.device) {
                state.devices[device]
                    .fault_cause
                    .get_or_insert((status, describe(operation, &what)));
            }
            state.fault_context(context, status);
        }
    }

    /// Reports a violation. `what` continues a sentence whose subject is the operation, or starts
    /// with a colon.
    pub(crate) fn report(&mut self, kind: ViolationKind, what: &str) {
        if let Some(held) = &mut self.deferred_reports {
            return held.push((kind, what.into()));
        }
        // Work goes on after these kinds, so they must not be given as the cause of a later fault.
        use ViolationKind::{BrokenContract, Race, UnwrittenRead};
        if !matches!(kind, BrokenContract | Race | UnwrittenRead) {
            self.state.fault_message = Some(what.into());
        }
        self.state.report(kind, describe(self.operation, what));
    }

    /// Finds the bytes of a range, and records the access.
    fn touch(&mut self, address: u64, len: usize, access: Access) -> Result<Vec<Span>, Fault> {
        let spans = self.resolve(address, len)?;
        for span in &spans {
            self.record(span, access, address);
        }
        Ok(spans)
    }

    /// Records an access to a span, and reports a race. `address` is for the message.
    pub(crate) fn record(&mut self, span: &Span, access: Access, address: u64) {
        let range = span.offset..span.offset + span.len;
        let conflict = span.physical.shadow.lock().record(range, access, self.operation);
        if let Some(conflict) = conflict {
            let what = format!(
                "{access}s {address:#x}, and no event or wait orders it against {} on stream {}",
                conflict.label, conflict.queue
            );
            self.report(ViolationKind::Race, &what);
        }
    }

    pub(crate) fn resolve(&mut self, address: u64, len: usize) -> Result<Vec<Span>, Fault> {
        let mut spans = Vec::new();
        let mut position = 0;
        while position < len {
            let at = address.saturating_add(position as u64);
            let submitted_at = self.operation.info.submitted_at;
            // A region created after the submission has only reused the address: the work meant
            // freed memory.
            let region = self.state.memory.region_at(at).filter(|r| r.created_at <= submitted_at);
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
            if let RegionKind::Managed { attached } = region.kind
                && !self.may_touch(attached)
            {
                let what = format!("touches {at:#x}, which is attached elsewhere ({attached:?})");
                self.report(ViolationKind::IllegalAddress, &what);
                return Err(Fault::ILLEGAL_ADDRESS);
            }
            if let RegionKind::Mapped { .. } = region.kind {
                let info = &self.operation.info;
                region.last_uses.lock().insert(info.queue, info.clone());
            }
            let offset = (at - region.base) as usize;
            let run = (region.len - offset).min(len - position);
            spans.push(Span { physical: region.physical.clone(), offset, len: run, position });
            position += run;
        }
        Ok(spans)
    }

    fn check_written(&mut self, spans: &[Span], address: u64) {
        let first = spans.iter().find_map(|span| {
            let gap = span.physical.unwritten(span.offset..span.offset + span.len).pop()?;
            Some(address + (span.position + gap.start - span.offset) as u64)
        });
        if let Some(at) = first.filter(|_| !self.state.allow_unwritten_reads) {
            self.report(
                ViolationKind::UnwrittenRead,
                &format!("reads {at:#x}, which is unwritten"),
            );
        }
    }

    pub(crate) fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let spans = self.touch(address, into.len(), Access::Read)?;
        self.check_written(&spans, address);
        for span in spans {
            let into = into[span.position..].as_mut_ptr();
            // SAFETY: the span lies within a live allocation, and within `into`.
            unsafe { ptr::copy(span.pointer(), into, span.len) };
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault> {
        for span in self.touch(address, from.len(), Access::Write)? {
            // SAFETY: the span lies within a live allocation, and within `from`.
            unsafe { ptr::copy(from[span.position..].as_ptr(), span.pointer(), span.len) };
        }
        Ok(())
    }

    /// Counts as a write, but leaves the bytes unwritten.
    pub(crate) fn discard(&mut self, address: u64, len: usize) -> Result<(), Fault> {
        self.touch(address, len, Access::Write)?.iter().for_each(Span::mark_unwritten);
        Ok(())
    }

    /// Repeats `pattern` over `len` bytes.
    pub(crate) fn fill(&mut self, address: u64, len: usize, pattern: &[u8]) -> Result<(), Fault> {
        let tile = pattern.repeat((len.min(1 << 16)).div_ceil(pattern.len()));
        for span in self.touch(address, len, Access::Write)? {
            // Spans start on whole patterns, as regions and fills are both aligned.
            for start in (0..span.len).step_by(tile.len()) {
                let run = tile.len().min(span.len - start);
                // SAFETY: the run lies within the span, and within `tile`.
                unsafe { ptr::copy(tile.as_ptr(), span.pointer().add(start), run) };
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
                // SAFETY: both spans lie within live allocations, and `target` within `source`.
                unsafe {
                    ptr::copy(source.pointer().add(target.position), target.pointer(), target.len);
                }
            }
            for gap in gaps {
                let gap_start = start + (gap.start - source.offset) as u64;
                self.resolve(gap_start, gap.len())?.iter().for_each(Span::mark_unwritten);
            }
        }
        Ok(())
    }
}
