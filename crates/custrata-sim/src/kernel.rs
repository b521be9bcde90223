//! A launch as it runs, and kernels as Rust closures.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, mem};

use bytemuck::Pod;
use custrata_ptx::Permission;

use crate::contract::Contract;
use crate::entry::HOLDS_LOCK;
use crate::execution::{Execution, Fault, Span};
use crate::handles::RawHandle;
use crate::memory::Access;
use crate::{ViolationKind, builtin};

/// Safe code launches custrata's own kernels, so it must not be able to say what they do.
pub(crate) const RESERVED_PREFIX: &str = "custrata_";

pub(crate) type Kernel = Arc<dyn Fn(&mut Launch<'_>) -> Result<(), Fault> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Kernels {
    pub(crate) by_name: HashMap<String, Kernel>,
    pub(crate) fallback: Option<Kernel>,
    pub(crate) step_limit: u64,
}

impl Kernels {
    pub(crate) fn find(&self, name: &str) -> Option<Kernel> {
        if name == builtin::COPY_BATCH {
            return Some(Arc::new(builtin::copy_batch));
        }
        let fallback = self.fallback.as_ref().filter(|_| !name.starts_with(RESERVED_PREFIX));
        self.by_name.get(name).or(fallback).cloned()
    }
}

/// A launch as it was submitted.
#[derive(Clone)]
pub(crate) struct LaunchRequest {
    pub(crate) kernel: Kernel,
    pub(crate) name: Arc<str>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) cluster: [u32; 3],
    pub(crate) starts_early: bool,
    pub(crate) is_cooperative: bool,
    pub(crate) resident_blocks: usize,
    pub(crate) device: usize,
    pub(crate) module: RawHandle,
    pub(crate) contract: Option<Contract>,
    pub(crate) arguments: Vec<Vec<u8>>,
}

impl LaunchRequest {
    pub(crate) fn run(&self, execution: &mut Execution<'_>) -> Result<(), Fault> {
        let execution = Execution {
            state: execution.state,
            is_kernel: true,
            deferred_reports: None,
            ..*execution
        };
        let contract = self.contract.as_ref().zip(execution.replay_declared);
        let widened =
            contract.map(|(own, more)| Self { contract: Some(own.and(more)), ..self.clone() });
        let mut launch = Launch {
            request: widened.as_ref().unwrap_or(self),
            execution,
            is_early: self.starts_early,
        };
        HOLDS_LOCK.set(true);
        let outcome = catch_unwind(AssertUnwindSafe(|| (self.kernel)(&mut launch)));
        HOLDS_LOCK.set(false);
        outcome.unwrap_or_else(|_| Err(launch.misuse("panicked")))?;
        launch.forbid_early("ends");
        Ok(())
    }
}

/// What a kernel's closure sees. It is called once for the whole grid, and must not call the
/// driver or the simulator. Every access is checked, and a bad one returns the [`Fault`] that the
/// closure should pass on. The closure is the kernel, so the promise that a launch's `unsafe`
/// block makes is about it.
pub struct Launch<'a> {
    pub(crate) request: &'a LaunchRequest,
    pub(crate) execution: Execution<'a>,
    /// Whether the previous kernel of the stream may still be running.
    pub(crate) is_early: bool,
}

impl Launch<'_> {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.request.name
    }

    /// Blocks in x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.request.grid
    }

    /// Threads of a block in x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.request.block
    }

    /// Blocks of a cluster in x, y and z: one, in a launch without clusters.
    pub fn cluster(&self) -> [u32; 3] {
        self.request.cluster
    }

    /// Threads in the whole grid.
    pub fn threads(&self) -> usize {
        let extents = self.grid().into_iter().chain(self.block());
        extents.fold(1, |threads: usize, extent| threads.saturating_mul(extent as usize))
    }

    /// Dynamic shared memory of each block.
    pub fn shared_bytes(&self) -> usize {
        self.request.shared_bytes as usize
    }

    /// The number of parameters.
    pub fn arg_count(&self) -> usize {
        self.request.arguments.len()
    }

    /// A parameter, counted from 0. A pointer is a `u64`.
    pub fn arg<T: Pod>(&mut self, index: usize) -> Result<T, Fault> {
        let bytes = self.request.arguments.get(index);
        bytes.and_then(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok()).ok_or_else(|| {
            self.misuse(&format!("has no parameter {index} of {} bytes", size_of::<T>()))
        })
    }

    /// The address of a `__device__` or `__constant__` variable of the kernel's module.
    pub fn global(&mut self, name: &str) -> Result<u64, Fault> {
        let found = self.execution.state.global(self.request.module, name);
        let (address, _) = found.map_err(|status| {
            self.misuse(&format!("cannot have the variable `{name}`: {status:?}"))
        })?;
        Ok(address)
    }

    /// Stands for `cudaGridDependencySynchronize()`. A launch that starts early must call this
    /// before it ends, writes anything, or reads what unfinished work writes. Otherwise a race is
    /// reported.
    pub fn wait_for_previous(&mut self) {
        self.is_early = false;
    }

    pub(crate) fn forbid_early(&mut self, action: &str) {
        if mem::take(&mut self.is_early) {
            let what = format!("starts early, and {action} before `wait_for_previous`");
            self.execution.report(ViolationKind::Race, &what);
        }
    }

    pub(crate) fn check_early_read(&mut self, address: u64, spans: &[Span]) {
        let submitted_at = self.execution.operation.info.submitted_at;
        let is_being_written = |span: &Span| {
            let range = span.offset..span.offset + span.len;
            span.physical.shadow.lock().was_being_written(range, submitted_at)
        };
        if self.is_early && spans.iter().any(is_being_written) {
            self.forbid_early(&format!("reads {address:#x}"));
        }
    }

    /// Whether an allocation is a variable of the kernel's module, which need not be declared.
    pub(crate) fn is_variable(&self, base: u64) -> bool {
        self.execution
            .state
            .modules
            .get(self.request.module)
            .is_some_and(|module| module.has_variable_at(base))
    }

    fn check_contract(&mut self, address: u64, len: usize, access: Access) {
        let Some(contract) = self.request.contract.as_ref().filter(|_| len > 0) else { return };
        let Some(why) =
            contract.check_access(address..address + len as u64, access == Access::Write)
        else {
            return;
        };
        let region = self.execution.state.memory.region_at(address);
        if contract.at(address).0 != Permission::Undeclared
            || !region.is_some_and(|it| self.is_variable(it.base))
        {
            let what = format!("{access}s {len} bytes at {address:#x}, {why}");
            self.execution.report(ViolationKind::BrokenContract, &what);
        }
    }

    /// Reads `len` elements.
    pub fn read<T: Pod>(&mut self, address: u64, len: usize) -> Result<Vec<T>, Fault> {
        aligned::<T>(address)?;
        // Checked before the vector is made, which a wild length would abort.
        let spans = self.execution.resolve(address, len.saturating_mul(size_of::<T>()))?;
        self.check_early_read(address, &spans);
        self.check_contract(address, len * size_of::<T>(), Access::Read);
        let mut values = vec![T::zeroed(); len];
        self.execution.read(address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Writes elements.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> Result<(), Fault> {
        aligned::<T>(address)?;
        self.forbid_early("writes");
        self.execution.write(address, bytemuck::cast_slice(values))?;
        self.check_contract(address, size_of_val(values), Access::Write);
        Ok(())
    }

    /// Reads `len` elements, lets `change` work on them, and writes them back.
    pub fn update<T: Pod>(
        &mut self,
        address: u64,
        len: usize,
        change: impl FnOnce(&mut [T]),
    ) -> Result<(), Fault> {
        let mut values = self.read(address, len)?;
        change(&mut values);
        self.write(address, &values)
    }

    pub(crate) fn misuse(&mut self, what: &str) -> Fault {
        self.execution.report(ViolationKind::BadKernel, what);
        Fault::TRAP
    }
}

fn aligned<T>(address: u64) -> Result<(), Fault> {
    if address.is_multiple_of(align_of::<T>() as u64) { Ok(()) } else { Err(Fault::MISALIGNED) }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}<<<{:?}, {:?}>>>", self.name(), self.grid(), self.block())
    }
}
