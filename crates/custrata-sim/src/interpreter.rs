//! Runs a kernel's PTX against the simulator's memory.
//!
//! The interpreter checks the threads of one launch against each other. What the launch touched is
//! recorded once, at its end, and checked against other streams as for any work.

use std::io::{self, Write};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use custrata_ptx::{Finding, FindingKind, Host, Kernel, Permission, Region};
use custrata_sys::{CUdevice_attribute, CUresult};

use crate::ViolationKind;
use crate::execution::{Fault, Span};
use crate::kernel::Launch;
use crate::memory::{Access, Physical, RegionKind};

/// What the cooperative groups library expects of the driver: a size, and a counter.
const WORKSPACE_BYTES: usize = 8;

struct Adapter<'l, 'a> {
    launch: &'l mut Launch<'a>,
    /// Each region's first address and bytes, indexed by its id.
    regions: Vec<(u64, Span)>,
    /// The bases of allocations that the kernel reaches without a pointer of the user's.
    implied: Vec<u64>,
}

/// How a finding is reported, and what it does to the context if it stops the kernel. A trap or an
/// assertion is the kernel's own decision, and no violation.
fn meaning(kind: FindingKind) -> (Option<ViolationKind>, CUresult) {
    use {CUresult as R, FindingKind as F, ViolationKind as V};
    match kind {
        F::OutOfBounds => (Some(V::IllegalAddress), R::CUDA_ERROR_ILLEGAL_ADDRESS),
        F::Misaligned => (Some(V::IllegalAddress), R::CUDA_ERROR_MISALIGNED_ADDRESS),
        F::UseAfterFree => (Some(V::UseAfterFree), R::CUDA_ERROR_ILLEGAL_ADDRESS),
        F::StaleHandle => (Some(V::StaleHandle), R::CUDA_ERROR_ILLEGAL_ADDRESS),
        F::UnwrittenRead => (Some(V::UnwrittenRead), R::CUDA_ERROR_LAUNCH_FAILED),
        F::Race => (Some(V::Race), R::CUDA_ERROR_LAUNCH_FAILED),
        F::BrokenContract => (Some(V::BrokenContract), R::CUDA_ERROR_LAUNCH_FAILED),
        F::DivergentBarrier => (Some(V::DivergentBarrier), R::CUDA_ERROR_LAUNCH_TIMEOUT),
        F::Unsupported => (Some(V::BadKernel), R::CUDA_ERROR_ILLEGAL_INSTRUCTION),
        F::StepLimit => (Some(V::BadKernel), R::CUDA_ERROR_LAUNCH_TIMEOUT),
        F::Trap => (None, R::CUDA_ERROR_LAUNCH_FAILED),
        F::Assert => (None, R::CUDA_ERROR_ASSERT),
    }
}

pub(crate) fn run(kernel: Kernel<'_>, launch: &mut Launch<'_>) -> Result<(), Fault> {
    let (request, state) = (launch.request, &*launch.execution.state);
    let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    let shape = custrata_ptx::Launch {
        grid: request.grid,
        block: request.block,
        cluster: request.cluster,
        shared_bytes: request.shared_bytes,
        arguments: &request.arguments,
        buffers: request.contract.as_ref().map_or(&[], |contract| &contract.buffers),
        multiprocessors: state.devices[request.device].attribute(count) as u32,
        resident_blocks: request.resident_blocks,
        step_limit: state.kernels.step_limit,
        seed: state.schedule.seed ^ launch.execution.operation.info.tick,
        workspace: if request.is_cooperative { new_workspace(launch)? } else { 0 },
    };
    let mut adapter = Adapter { launch, regions: Vec::new(), implied: vec![shape.workspace] };
    let outcome = kernel.run(&shape, &mut adapter);
    let execution = &mut launch.execution;
    execution.state.memory.remove(shape.workspace);
    outcome.map_err(|Finding { kind, message }| {
        let remedy = match kind {
            FindingKind::StepLimit => {
                "; if it does end, raise `Builder::step_limit` or CUSTRATA_SIM_STEP_LIMIT"
            }
            FindingKind::Unsupported => "; `register_kernel` can give the kernel a closure instead",
            _ => "",
        };
        let (violation, status) = meaning(kind);
        let what = format!(": {message}{remedy}");
        match violation {
            Some(violation) => execution.report(violation, &what),
            None => execution.state.fault_message = Some(what),
        }
        if kind == FindingKind::Assert {
            _ = writeln!(io::stderr(), "kernel `{}`: {message}", request.name);
        }
        Fault(status)
    })
}

fn new_workspace(launch: &mut Launch<'_>) -> Result<u64, Fault> {
    let (state, context) = (&mut *launch.execution.state, launch.execution.context);
    let physical = Physical::on_host(WORKSPACE_BYTES).map_err(|_| Fault::TRAP)?;
    let address =
        state.memory.take_addresses(WORKSPACE_BYTES, WORKSPACE_BYTES).map_err(|_| Fault::TRAP)?;
    state.add_region(address, RegionKind::Plain, Arc::new(physical), Some(context));
    state.memory.regions.entry(address).and_modify(|region| region.created_at = 0);
    Ok(address)
}

impl<'a> Adapter<'_, 'a> {
    /// Turns the report of a failure into a finding, to which the interpreter adds the thread and line.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Launch<'a>) -> Result<T, Fault>,
    ) -> Result<T, Finding> {
        self.launch.execution.deferred_reports = Some(Vec::new());
        let outcome = work(self.launch);
        let mut held = self.launch.execution.deferred_reports.take().unwrap_or_default();
        let outcome = outcome.map_err(|fault| {
            let (kind, what) =
                held.pop().unwrap_or((ViolationKind::IllegalAddress, fault.to_string()));
            let kind = match kind {
                ViolationKind::UseAfterFree => FindingKind::UseAfterFree,
                ViolationKind::StaleHandle => FindingKind::StaleHandle,
                ViolationKind::BadKernel => FindingKind::Unsupported,
                _ => FindingKind::OutOfBounds,
            };
            Finding::new(kind, what)
        });
        held.into_iter().for_each(|(kind, what)| self.launch.execution.report(kind, &what));
        outcome
    }

    fn part(&self, region: usize, offsets: Range<usize>) -> (u64, Span) {
        let (start, whole) = &self.regions[region];
        let (physical, offset) = (whole.physical.clone(), whole.offset + offsets.start);
        (start + offsets.start as u64, Span { physical, offset, len: offsets.len(), position: 0 })
    }

    /// A pointer to bytes of a region, after checking their bounds. The adapter keeps the memory
    /// alive.
    fn pointer(&self, region: usize, offset: usize, len: usize) -> *mut u8 {
        let span = &self.regions[region].1;
        assert!(offset <= span.len && len <= span.len - offset);
        span.pointer().wrapping_add(offset)
    }
}

impl Host for Adapter<'_, '_> {
    fn map(&mut self, address: u64) -> Result<Region, Finding> {
        let span = self.attempt(|launch| {
            launch.execution.resolve(address, 1)?.pop().ok_or(Fault::ILLEGAL_ADDRESS)
        });
        let span = span.map_err(|mut finding| {
            finding.message.drain(..finding.message.find("which").unwrap_or(0));
            finding
        })?;
        let base = address - span.offset as u64;
        let (permission, around) =
            match self.launch.request.contract.as_ref().map(|it| it.at(address)) {
                Some((Permission::Undeclared, gap))
                    if self.implied.contains(&base) || self.launch.is_variable(base) =>
                {
                    (Permission::ReadWrite, gap)
                }
                Some(declared) => declared,
                None => (Permission::ReadWrite, 0..u64::MAX),
            };
        let addresses = around.start.max(base)..around.end.min(base + span.physical.len as u64);
        let (offset, len) =
            ((addresses.start - base) as usize, (addresses.end - addresses.start) as usize);
        self.regions.push((addresses.start, Span { offset, len, ..span }));
        Ok(Region { id: self.regions.len() - 1, addresses, permission })
    }

    fn read(&mut self, region: usize, offset: usize, into: &mut [u8]) {
        if self.launch.is_early {
            let (address, span) = self.part(region, offset..offset + into.len());
            self.launch.check_early_read(address, &[span]);
        }
        // SAFETY: `pointer` checked the source, and `into` is as long.
        unsafe {
            ptr::copy(self.pointer(region, offset, into.len()), into.as_mut_ptr(), into.len())
        };
    }

    fn write(&mut self, region: usize, offset: usize, from: &[u8]) {
        self.launch.forbid_early("writes");
        // SAFETY: `pointer` checked the destination, and `from` is as long.
        unsafe { ptr::copy(from.as_ptr(), self.pointer(region, offset, from.len()), from.len()) };
    }

    fn unwritten(&mut self, region: usize, offsets: Range<usize>) -> Vec<Range<usize>> {
        let Span { physical, offset, .. } = &self.regions[region].1;
        let gaps = physical.unwritten(offset + offsets.start..offset + offsets.end);
        gaps.into_iter().map(|gap| gap.start - offset..gap.end - offset).collect()
    }

    fn touched(&mut self, region: usize, offsets: Range<usize>, access: custrata_ptx::Access) {
        let (address, span) = self.part(region, offsets);
        let access =
            if access == custrata_ptx::Access::Read { Access::Read } else { Access::Write };
        self.launch.execution.record(&span, access, address);
    }

    fn variable(&mut self, index: usize) -> Result<u64, Finding> {
        let address = self.launch.execution.state.variable(self.launch.request.module, index);
        address.map_err(|status| {
            Finding::new(FindingKind::OutOfBounds, format!("its variables cannot be had: {status}"))
        })
    }

    fn sample(&mut self, texture: u64, at: &[f64], level: f32) -> Result<[u32; 4], Finding> {
        self.attempt(|launch| launch.sample_bits(texture, at, level))
    }

    fn surface(
        &mut self,
        surface: u64,
        at: &[i32],
        bytes: usize,
        clamps: bool,
    ) -> Result<Option<u64>, Finding> {
        let address = self.attempt(|launch| launch.surface_bytes(surface, at, bytes, clamps))?;
        let region =
            address.and_then(|address| self.launch.execution.state.memory.region_at(address));
        self.implied
            .extend(region.map(|region| region.base).filter(|base| !self.implied.contains(base)));
        Ok(address)
    }

    fn wait_for_previous(&mut self) {
        self.launch.wait_for_previous();
    }

    fn print(&mut self, text: &str) {
        let mut output = io::stdout().lock();
        _ = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    }

    fn report(&mut self, Finding { kind, message }: Finding) {
        let execution = &mut self.launch.execution;
        let is_allowed =
            kind == FindingKind::UnwrittenRead && execution.state.allow_unwritten_reads;
        if let Some(violation) = meaning(kind).0.filter(|_| !is_allowed) {
            execution.report(violation, &format!(": {message}"));
        }
    }
}
