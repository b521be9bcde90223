//! Everything that one simulator knows, behind one lock.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use custrata_sys::{CUresult, Version};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::api::array::Arrays;
use crate::api::context::green::GreenContexts;
use crate::api::context::{Context, Thread};
use crate::api::event::Event;
use crate::api::graph::Graphs;
use crate::api::module::link::Links;
use crate::api::module::{Function, Module};
use crate::api::stream::Stream;
use crate::devices::Device;
use crate::entry::REFUSAL;
use crate::handles::Table;
use crate::injection::FailureInjector;
use crate::kernel::Kernels;
use crate::memory::AddressSpace;
use crate::schedule::Schedule;
use crate::violation::Listener;
use crate::{Violation, ViolationKind};

/// What a driver function answers.
pub(crate) type Status<T = ()> = Result<T, CUresult>;

/// Later violations are dropped, so that a mistake in a loop cannot use up the machine's memory.
const MAX_VIOLATIONS: usize = 1000;

pub(crate) struct Instance {
    pub(crate) state: Mutex<State>,
    /// Signalled when a host function returns, the only progress made outside the lock.
    pub(crate) progress: Condvar,
    pub(crate) version: Version,
}

/// A part of the state that holds resources of its own.
pub(crate) trait Subsystem {
    /// What the program has to destroy, each with the id of its context, if any.
    fn resources(&self) -> Vec<(Option<u64>, String)>;

    /// Destroys what belongs to the context with this id.
    fn destroy_context(&mut self, context: u64);
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) arrays: Arrays,
    pub(crate) graphs: Graphs,
    pub(crate) green: GreenContexts,
    pub(crate) links: Links,
    pub(crate) devices: Vec<Device>,
    pub(crate) contexts: Table<Context, 1>,
    pub(crate) streams: Table<Stream, 2>,
    pub(crate) events: Table<Event, 3>,
    pub(crate) modules: Table<Module, 4>,
    pub(crate) functions: Table<Function, 5>,
    pub(crate) memory: AddressSpace,
    pub(crate) threads: HashMap<u64, Thread>,
    pub(crate) schedule: Schedule,
    pub(crate) kernels: Kernels,
    pub(crate) injector: FailureInjector,
    pub(crate) violations: Vec<Violation>,
    /// The running operation's last report. If the operation faults, this is the cause.
    pub(crate) fault_message: Option<String>,
    pub(crate) on_violation: Option<Listener>,
    pub(crate) allow_unwritten_reads: bool,
    pub(crate) is_shut_down: bool,
    /// The host's logical time, which every driver call advances.
    pub(crate) now: u64,
    last_id: u64,
}

impl State {
    /// A number that is unique for the simulator's lifetime. Handles are reused; these are not.
    pub(crate) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn report(&mut self, kind: ViolationKind, message: String) {
        if self.violations.len() < MAX_VIOLATIONS {
            let violation = Violation { kind, message };
            self.on_violation.iter().for_each(|listener| listener.notify(&violation));
            self.violations.push(violation);
        }
    }

    /// Also cancels queued work, as the program may now free the host memory that the work would
    /// touch.
    pub(crate) fn shut_down(&mut self) {
        self.is_shut_down = true;
        self.fault_every_context(CUresult::CUDA_ERROR_DEINITIALIZED);
    }

    /// Destroys what belongs to a context, and describes each thing.
    pub(crate) fn destroy_resources(&mut self, context: u64) -> Vec<String> {
        let described = self.resources().filter(|(owner, _)| *owner == Some(context));
        let described = described.map(|(_, description)| description).collect();
        self.streams.extract(|stream| stream.context == context);
        self.events.extract(|event| event.context == context);
        self.modules.extract(|module| module.context == context);
        self.functions.extract(|function| function.context == context);
        self.memory.destroy_regions_of(context);
        let parts: [&mut dyn Subsystem; _] =
            [&mut self.arrays, &mut self.graphs, &mut self.green, &mut self.links];
        parts.into_iter().for_each(|part| part.destroy_context(context));
        described
    }

    /// Everything that the program has to destroy, each with the id of its context, if any.
    pub(crate) fn resources(&self) -> impl Iterator<Item = (Option<u64>, String)> {
        let streams = self.streams.iter().map(|(_, stream)| (stream.context, "a stream"));
        let events = self.events.iter().map(|(_, event)| (event.context, "an event"));
        let modules = self.modules.iter().map(|(_, module)| (module.context, "a module"));
        let handles = streams.chain(events).chain(modules);
        let handles = handles.map(|(owner, what)| (Some(owner), what.to_owned()));
        let parts: [&dyn Subsystem; _] = [&self.arrays, &self.graphs, &self.green, &self.links];
        handles
            .chain(self.memory.resources())
            .chain(parts.into_iter().flat_map(Subsystem::resources))
    }
}

/// A driver call in progress: the locked state, and the means to wait.
pub(crate) struct Call<'a> {
    pub(crate) shared: &'a Arc<Instance>,
    pub(crate) state: MutexGuard<'a, State>,
    pub(crate) name: &'static str,
}

impl<'a> Call<'a> {
    pub(crate) fn new(shared: &'a Arc<Instance>, name: &'static str) -> Self {
        let mut state = shared.state.lock();
        state.now += 1;
        Self { shared, state, name }
    }

    /// Reports a mistake in this call, and returns the status to fail it with.
    pub(crate) fn refuse(&mut self, kind: ViolationKind, why: &str, status: CUresult) -> CUresult {
        let message = format!("{} {why}", self.name);
        _ = REFUSAL.try_with(|last| last.set(Some((self.name, status, format!("it {why}")))));
        self.report(kind, message);
        status
    }

    pub(crate) fn stale(&mut self, what: &str) -> CUresult {
        let why = format!("was given {what} that does not exist");
        self.refuse(ViolationKind::StaleHandle, &why, CUresult::CUDA_ERROR_INVALID_HANDLE)
    }
}

impl Deref for Call<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Call<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// `CUDA_ERROR_INVALID_VALUE`, unless the condition holds.
pub(crate) fn require(condition: bool) -> Status {
    if condition { Ok(()) } else { Err(CUresult::CUDA_ERROR_INVALID_VALUE) }
}
