//! Execution instances: a stream with scratch memory, and the kernels that come with it.

mod builtins;
mod limits;
mod partition;
mod scratch;
mod state;
mod team;

pub(crate) mod exports {
    pub use super::builtins::Number;
    pub use super::limits::InstanceLimits;
    pub use super::partition::Placement;
    pub use super::scratch::{Scratch, ScratchSizes};
    pub use super::state::{StateKernel, StateModule, StateRoute};
    pub use super::team::TeamScratch;
    pub use super::{DEVICE_HEADER, Instance};
}

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::fresh_id;

pub(crate) use self::builtins::LazyModules;
use self::limits::InstanceLimits;
use self::scratch::ScratchCache;
use self::team::TeamSlots;
use crate::profile::fence;
use crate::{Error, ErrorKind, Result, Runtime, Stream, kind};

/// The text of `custrata.cuh`, which gives kernels their state and their team scratch.
pub const DEVICE_HEADER: &str = include_str!("../../include/custrata.cuh");

/// A stream with an id and reusable scratch memory. Clones are cheap, and are the same instance.
#[derive(Clone)]
pub struct Instance(Arc<Inner>);

struct Inner {
    id: u64,
    stream: Stream,
    limits: InstanceLimits,
    scratch: ScratchCache<kind::Device>,
    flags: ScratchCache<kind::Device>,
    /// The block counter of `sum`. Callers never get this memory, so it is zero between launches.
    sum_flag: ScratchCache<kind::Device>,
    pinned: ScratchCache<kind::Pinned>,
    teams: TeamSlots,
    runtime: Runtime,
}

impl Runtime {
    /// Creates an instance with a stream of its own. It takes no memory until some is asked for.
    pub fn instance(&self) -> Result<Instance> {
        self.instance_on(&self.context().new_stream()?)
    }

    /// Creates an instance on any stream of the runtime's context, such as one
    /// [borrowed](crate::Context::borrow_stream) from another library, or that of a capture.
    pub fn instance_on(&self, stream: &Stream) -> Result<Instance> {
        if stream.context() != self.context() {
            let message = format!(
                "{stream:?} is not of the runtime's {:?}; build a runtime in the stream's context",
                self.context()
            );
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        // A capturing stream allocates graph memory, so it must not be attached to the pool.
        let stream = if stream.is_capturing() {
            stream.clone()
        } else {
            self.device_pool().attach(stream)?
        };
        Ok(Instance(Arc::new(Inner {
            id: fresh_id(),
            limits: InstanceLimits::of(&stream)?,
            stream,
            scratch: ScratchCache::default(),
            flags: ScratchCache::default(),
            sum_flag: ScratchCache::default(),
            pinned: ScratchCache::default(),
            teams: TeamSlots::default(),
            runtime: self.clone(),
        })))
    }

    /// Blocks until the work of all instances, and all other work in the context, is done. The
    /// profiler shows the wait under `name`.
    pub fn fence(&self, name: &str) -> Result<()> {
        fence(self.context(), name, || self.context().synchronize())
    }
}

impl Instance {
    /// A number that no other instance of this process has or will have.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The stream, which allocates from the runtime's device pool.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// The runtime that created the instance.
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// How many threads the instance can run at once, and the largest launch.
    pub fn limits(&self) -> &InstanceLimits {
        &self.0.limits
    }

    /// Blocks until the instance's work is done. The profiler shows the wait under `name`.
    pub fn fence(&self, name: &str) -> Result<()> {
        fence(self.stream().context(), name, || self.stream().synchronize())
    }
}

impl PartialEq for Instance {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Instance {}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Instance({} on {:?})", self.id(), self.stream())
    }
}
