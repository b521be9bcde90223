//! The simulator as a test sees it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use custrata_sys::{CUdevice_attribute, CUresult, Driver, Function, Version};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::api::context::Context;
use crate::devices::{self, Device};
use crate::entry::{self, HOLDS_LOCK, Selector};
use crate::injection::PlannedFailure;
use crate::kernel::RESERVED_PREFIX;
use crate::state::{Instance, State};
use crate::violation::Listener;
use crate::{Fault, Launch, Violation, ViolationKind};

/// A mapping's access rights are one bit for each device, in a `u64`.
pub(crate) const MAX_DEVICES: usize = 64;
/// How long background threads may stay silent before what they hold counts as leaked.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Configures a [`Simulator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    devices: usize,
    visible: Option<String>,
    unlinked: Vec<(usize, usize)>,
    is_wsl: bool,
    memory: usize,
    attributes: HashMap<u32, i32>,
    seed: u64,
    step_limit: u64,
    version: Version,
    missing: Vec<&'static str>,
    allow_unwritten_reads: bool,
    on_violation: Option<Listener>,
}

impl Builder {
    /// The number of devices. The default is 1.
    ///
    /// # Panics
    /// If it is over 64.
    pub fn devices(self, count: usize) -> Self {
        assert!(count <= MAX_DEVICES, "at most {MAX_DEVICES} devices can be simulated");
        Self { devices: count, ..self }
    }

    /// Hides and renumbers devices as this value of `CUDA_VISIBLE_DEVICES` would: numbers or
    /// `GPU-` UUIDs, separated by commas. The list ends at the first entry that names no device,
    /// and naming one twice hides them all. Each device keeps its UUID and its PCI address.
    pub fn visible_devices(self, list: &str) -> Self {
        Self { visible: Some(list.to_owned()), ..self }
    }

    /// Makes one device unable to access another, both numbered as if none were hidden. By
    /// default every device can access every other. Between the two, only `cuMemcpyPeerAsync`
    /// copies mapped memory.
    pub fn without_peer_access(mut self, from: usize, to: usize) -> Self {
        self.unlinked.push((from, to));
        self
    }

    /// Behaves as the driver does under WSL 2. A full device answers "not ready", and
    /// `cuMemSetAccess` fails on memory that was created for GPUDirect RDMA.
    pub fn wsl(self) -> Self {
        Self { is_wsl: true, ..self }
    }

    /// The memory of each device, which is only committed where it is touched. The default is
    /// an H100's 79 GiB.
    pub fn device_memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// Overrides one of the H100's attributes, given by its number in `cuda.h`.
    pub fn attribute(mut self, id: u32, value: i32) -> Self {
        self.attributes.insert(id, value);
        self
    }

    /// Chooses the order in which unordered work runs, and in which warps take turns. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Fails a kernel once its warps have run this many instructions with no block finishing. The
    /// default is 100 million, which takes a few seconds.
    pub fn step_limit(self, steps: u64) -> Self {
        Self { step_limit: steps, ..self }
    }

    /// The driver's version; it lacks every newer function. The default is 13.0.
    pub fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    /// Leaves out one function, named like `cuMemcpyBatchAsync`.
    ///
    /// # Panics
    /// If no function has that name, so that a misspelt test cannot pass.
    pub fn without_function(mut self, name: &str) -> Self {
        self.missing.push(known(name));
        self
    }

    /// Stops reporting [`ViolationKind::UnwrittenRead`].
    pub fn allow_unwritten_reads(self) -> Self {
        Self { allow_unwritten_reads: true, ..self }
    }

    /// Calls `notify` at each violation as it happens. It must not call the driver or the
    /// simulator.
    pub fn on_violation(self, notify: impl Fn(&Violation) + Send + Sync + 'static) -> Self {
        Self { on_violation: Some(Listener(Arc::new(notify))), ..self }
    }

    /// Starts the simulator.
    pub fn build(self) -> Simulator {
        let mut state = State::default();
        state.schedule.seed = self.seed;
        state.kernels.step_limit = self.step_limit;
        state.allow_unwritten_reads = self.allow_unwritten_reads;
        state.on_violation = self.on_violation;
        let visible = match &self.visible {
            Some(list) => devices::visible(list, self.devices),
            None => (0..self.devices).collect(),
        };
        for (ordinal, physical_index) in visible.into_iter().enumerate() {
            let unlinked = self.unlinked.iter().filter(|(from, _)| *from == physical_index);
            let mut attributes = self.attributes.clone();
            let bus = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID;
            attributes
                .entry(bus.0)
                .and_modify(|bus| *bus = bus.wrapping_add(physical_index as i32));
            state.devices.push(Device {
                physical_index,
                unreachable_peers: unlinked.map(|(_, to)| *to).collect(),
                is_wsl: self.is_wsl,
                attributes,
                total_memory: self.memory,
                used_memory: Arc::default(),
                foreign_memory: 0,
                primary: state.contexts.insert(Context::inactive(ordinal)),
                retains: 0,
                fault: None,
                fault_cause: None,
            });
        }
        let version = self.version;
        let shared =
            Arc::new(Instance { state: Mutex::new(state), progress: Condvar::new(), version });
        let prototypes = entry::prototypes(|function| {
            function.version() <= version && !self.missing.contains(&function.name())
        });
        let selector = Box::new(Selector(shared.clone()));
        // SAFETY: the entry points keep the driver's contracts, and the selector keeps their
        // state alive.
        let driver = unsafe {
            Driver::from_prototypes(prototypes, version, "simulator".to_owned(), Some(selector))
        };
        Simulator { shared, driver }
    }
}

/// A simulated driver, and the controls that a test has over it. Clones share it; separately
/// built simulators share nothing.
#[derive(Clone)]
pub struct Simulator {
    pub(crate) shared: Arc<Instance>,
    driver: Driver,
}

impl Default for Simulator {
    fn default() -> Self {
        Self::new()
    }
}

impl Simulator {
    /// One H100, with seed 0.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts from the defaults of [`Simulator::new`].
    pub fn builder() -> Builder {
        Builder {
            devices: 1,
            visible: None,
            unlinked: Vec::new(),
            is_wsl: false,
            memory: devices::h100_memory(),
            attributes: devices::h100_attributes(),
            seed: 0,
            step_limit: 100_000_000,
            version: Version::BINDINGS,
            missing: Vec::new(),
            allow_unwritten_reads: false,
            on_violation: None,
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        // This thread holds the lock, and would wait for ever.
        assert!(!HOLDS_LOCK.get(), "a closure that the simulator runs cannot call the simulator");
        self.shared.state.lock()
    }

    /// The driver to give to the code under test.
    pub fn driver(&self) -> Driver {
        self.driver.clone()
    }

    /// Runs `kernel` for each launch of the kernel with this name, in place of its PTX.
    ///
    /// # Panics
    /// If the name starts with `custrata_`: safe code relies on what those kernels do.
    pub fn register_kernel(
        &self,
        name: &str,
        kernel: impl Fn(&mut Launch<'_>) -> Result<(), Fault> + Send + Sync + 'static,
    ) {
        assert!(!name.starts_with(RESERVED_PREFIX), "names like `{name}` are reserved");
        let replaced = self.state().kernels.by_name.insert(name.to_owned(), Arc::new(kernel));
        drop(replaced);
    }

    /// Runs `kernel` for launches of kernels with no closure of their own, in place of their PTX.
    /// It never stands in for custrata's own kernels.
    pub fn register_fallback(
        &self,
        kernel: impl Fn(&mut Launch<'_>) -> Result<(), Fault> + Send + Sync + 'static,
    ) {
        let replaced = self.state().kernels.fallback.replace(Arc::new(kernel));
        drop(replaced);
    }

    /// Lets `skip` more driver calls through, and fails the next with `status`. A sticky status
    /// instead faults every context at that moment, which most calls then report.
    ///
    /// # Panics
    /// If `status` is success: a call that did nothing must not claim it.
    pub fn fail_call(&self, skip: u64, status: CUresult) {
        self.plan(PlannedFailure { function: None, skip, status });
    }

    /// As [`Simulator::fail_call`], counting only calls of one function, such as `cuMemCreate`.
    ///
    /// # Panics
    /// If `status` is success, or no function has that name.
    pub fn fail_function(&self, name: &str, skip: u64, status: CUresult) {
        self.plan(PlannedFailure { function: Some(known(name)), skip, status });
    }

    fn plan(&self, failure: PlannedFailure) {
        assert!(failure.status != CUresult::CUDA_SUCCESS, "a call cannot fail with success");
        self.state().injector.planned.push(failure);
    }

    /// Drops the failures that have not happened yet, and says how many there were.
    pub fn cancel_failures(&self) -> usize {
        self.state().injector.planned.drain(..).count()
    }

    /// From now on answers as a driver does while the process exits. Queued work never runs.
    pub fn shut_down(&self) {
        self.state().shut_down();
    }

    /// Sets how much of each device's memory other processes hold.
    pub fn set_foreign_memory(&self, bytes: usize) {
        self.state().devices.iter_mut().for_each(|device| device.foreign_memory = bytes);
    }

    /// Driver calls so far, from all threads.
    pub fn calls(&self) -> u64 {
        self.state().injector.total_calls
    }

    /// Calls of one function so far.
    ///
    /// # Panics
    /// If no function has that name.
    pub fn calls_to(&self, name: &str) -> u64 {
        let name = known(name);
        self.state().injector.calls.get(name).copied().unwrap_or(0)
    }

    /// The bytes allocated on a device; 0 for a device that does not exist.
    pub fn used_memory(&self, device: usize) -> usize {
        self.state().devices.get(device).map_or(0, |d| d.used_memory.load(Ordering::Relaxed))
    }

    /// The count of a device's primary context; 0 for a device that does not exist.
    pub fn primary_retains(&self, device: usize) -> usize {
        self.state().devices.get(device).map_or(0, |device| device.retains)
    }

    /// Runs all queued work that can run, and takes the violations so far.
    pub fn take_violations(&self) -> Vec<Violation> {
        let mut state = self.state();
        state.run_what_is_ready();
        state.violations.drain(..).collect()
    }

    /// As [`Simulator::take_violations`], and also reports every resource left as a leak. Call
    /// it once all handles are dropped. It waits for cleanup on other threads, until they have
    /// made no call for two seconds.
    #[must_use]
    pub fn finish(&self) -> Vec<Violation> {
        let (mut calls, mut last_call) = (self.calls(), Instant::now());
        while !self.leaks().is_empty() && last_call.elapsed() < CLEANUP_TIMEOUT {
            std::thread::sleep(Duration::from_micros(200));
            if calls != self.calls() {
                (calls, last_call) = (self.calls(), Instant::now());
            }
        }
        for leak in self.leaks() {
            self.state().report(ViolationKind::Leak, format!("{leak} was never released"));
        }
        self.take_violations()
    }

    fn leaks(&self) -> Vec<String> {
        let state = self.state();
        if state.is_shut_down {
            return Vec::new();
        }
        let contexts = state.contexts.iter().filter(|(_, context)| context.is_active());
        let contexts =
            contexts.map(|(_, context)| format!("a context of device {}", context.device));
        state.resources().map(|(_, what)| what).chain(contexts).collect()
    }
}

fn known(name: &str) -> &'static str {
    Function::named(name).unwrap_or_else(|| panic!("no driver function is named {name}")).name()
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Simulator(CUDA {})", self.shared.version)
    }
}
