//! Kernels with a read-only state of any size.

use std::sync::Arc;

use custrata_driver::plumbing::sync::Mutex;

use super::Instance;
use crate::{
    Arg, ArgList, Error, ErrorKind, Function, Global, Indirect, LaunchConfig, Module, PinnedBuffer,
    Pod, Result,
};

// These must match `custrata.cuh`.
const ARGUMENT_BYTES: usize = 512;
const ARGUMENT_STEP: usize = 16;
const MAX_ARGUMENT_BYTES: usize = 3 << 10;
const MAX_CONSTANT_BYTES: usize = 32 << 10;
const CONSTANT_NAME: &str = "custrata_state";

/// How a launch passes the state to its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StateRoute {
    /// As a kernel argument. This is the default below 512 bytes, and possible up to 3 KiB.
    Argument,
    /// Through the module's constant memory, so such launches run one after another. This is the
    /// default from 512 bytes to its limit of 32 KiB. A capture uses `Global` instead.
    Constant,
    /// Through memory from the device pool. This is the default above 32 KiB, and always possible.
    Global,
}

/// A module with kernels that `CUSTRATA_KERNEL` defined. It owns the constant memory that their
/// states share. Clones are cheap.
#[derive(Clone, Debug)]
pub struct StateModule {
    module: Module,
    constant: Arc<Mutex<Global<u8>>>,
}

impl StateModule {
    /// Takes exclusive use of the constant memory that `custrata.cuh` declares in `module`.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if the module was built without `custrata.cuh`, and
    /// [`Busy`](ErrorKind::Busy) while another `StateModule` of it, or one of its kernels, lives.
    pub fn new(module: &Module) -> Result<Self> {
        let constant = module.global(CONSTANT_NAME).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                let message = "the module has no room for a state; include custrata.cuh, and \
                               define its kernels with CUSTRATA_KERNEL";
                Error::new(ErrorKind::NotFound, message)
            }
            _ => error,
        })?;
        Ok(Self { module: module.clone(), constant: Arc::new(Mutex::new(constant)) })
    }

    /// The kernel that `CUSTRATA_KERNEL` gave this name.
    pub fn kernel(&self, name: &str) -> Result<StateKernel> {
        let entry = |route| self.module.function(&format!("{name}_{route}"));
        Ok(StateKernel {
            entries: [entry("argument")?, entry("constant")?, entry("global")?],
            constant: self.constant.clone(),
            hint: None,
        })
    }
}

/// A kernel for [`Instance::launch_with_state`]. Clones are cheap.
#[derive(Clone, Debug)]
pub struct StateKernel {
    /// In the order of [`StateRoute`].
    entries: [Function; 3],
    constant: Arc<Mutex<Global<u8>>>,
    hint: Option<StateRoute>,
}

impl StateKernel {
    /// The same kernel, with its state taking this route whenever it fits.
    ///
    /// An argument above 512 bytes must be as large as the kernel's `State` type.
    #[must_use]
    pub fn with_hint(&self, route: StateRoute) -> Self {
        Self { hint: Some(route), ..self.clone() }
    }

    /// The route that a state of this size takes.
    pub fn route(&self, bytes: usize) -> StateRoute {
        match (self.hint, bytes) {
            (Some(StateRoute::Global), _) => StateRoute::Global,
            (Some(StateRoute::Argument), ..=MAX_ARGUMENT_BYTES) | (None, ..ARGUMENT_BYTES) => {
                StateRoute::Argument
            }
            (_, ..=MAX_CONSTANT_BYTES) => StateRoute::Constant,
            _ => StateRoute::Global,
        }
    }

    /// The entry point for a route, to ask for its occupancy or to set its attributes.
    pub fn function(&self, route: StateRoute) -> &Function {
        &self.entries[route as usize]
    }
}

impl Instance {
    /// Launches a kernel whose body sees the bytes of `state`. They are copied before the call
    /// returns, which does not wait for the stream. Pass one value as `&[value]`.
    ///
    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch). The kernel reads no more of its state
    /// than is given, and buffers that it reaches through the state are declared by [`Indirect`].
    pub unsafe fn launch_with_state<'a, M, S: Pod>(
        &self,
        kernel: &StateKernel,
        config: impl Into<LaunchConfig>,
        state: &[S],
        arguments: impl Arg<'a, M>,
    ) -> Result<()> {
        let (stream, state) = (self.stream(), bytemuck::cast_slice::<S, u8>(state));
        let route = match kernel.route(state.len()) {
            // A replay does not take the constant memory's lock, so it could overwrite the state
            // between another thread's copy and its launch.
            StateRoute::Constant if stream.is_capturing() => StateRoute::Global,
            route => route,
        };
        let config = config.into();
        let mut rest = ArgList::new();
        rest.push(arguments);
        // SAFETY: each caller below passes what its entry point takes for a state, and our own
        // caller vouches for the rest.
        let launch = |first: &ArgList<'_>| unsafe {
            stream.launch(kernel.function(route), config, (first, &rest))
        };
        match route {
            StateRoute::Argument => {
                let mut padded = [0; MAX_ARGUMENT_BYTES];
                padded[..state.len()].copy_from_slice(state);
                let len = state.len().next_multiple_of(ARGUMENT_STEP).max(ARGUMENT_BYTES);
                launch(ArgList::new().push_bytes(&padded[..len]))
            }
            StateRoute::Constant => {
                let staged = self.stage(state)?;
                // The lock keeps the copy and its launch together. The next copy waits on the GPU
                // for this launch, as any write waits for a read.
                let mut constant = kernel.constant.lock();
                stream.copy(&staged, &mut constant.slice_mut(..state.len())?)?;
                launch(ArgList::new().push(Indirect(&*constant)))
            }
            StateRoute::Global => {
                let mut memory = stream.alloc(state.len())?;
                stream.copy(&self.stage(state)?, &mut memory)?;
                launch(ArgList::new().push(&memory))
            }
        }
    }

    /// Copies the state to pinned memory. An upload from there never blocks, and can be captured.
    fn stage(&self, state: &[u8]) -> Result<PinnedBuffer<u8>> {
        let mut staged = self.runtime().pinned_pool().alloc(state.len())?;
        staged.write()?.copy_from_slice(state);
        Ok(staged)
    }
}
