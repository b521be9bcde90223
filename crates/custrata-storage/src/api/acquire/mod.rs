//! Acquiring several objects at once, with any kind of waiting, or one after another.

mod future;
mod scan;
mod working_set;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use custrata_driver::{Context, Result, Stream};

pub use self::future::Acquiring;
pub use self::scan::Scan;
pub use self::working_set::WorkingSet;
use super::objects::{OnDevice, OnHost};
use crate::Storage;
use crate::engine::{Engine, Timeout};

/// A request for a [`WorkingSet`]. Choose how to wait for it, or `.await` it.
///
/// | | Waits for holders | Waits for capacity that guards hold |
/// | --- | --- | --- |
/// | [`try_now`](Self::try_now) | no | no |
/// | [`wait`](Self::wait) | yes | no |
/// | [`wait_timeout`](Self::wait_timeout), `.await` | yes | yes |
///
/// Requests are granted in the order in which they came, and waiting for its turn never makes one
/// fail, except with `try_now`. A request that no release could make fit fails at once, with a
/// [`NoRoom`](crate::NoRoom).
#[must_use = "nothing is acquired until it is waited for"]
pub struct Acquire<W, Place> {
    engine: Arc<Engine>,
    set: W,
    device: Option<Context>,
    place: PhantomData<Place>,
}

impl Storage {
    /// Asks for all of `set` on the stream's device. It is granted all at once or not at all, so
    /// threads with overlapping sets cannot deadlock.
    pub fn acquire<W: WorkingSet<OnDevice>>(
        &self,
        set: W,
        stream: &Stream,
    ) -> Acquire<W, OnDevice> {
        let device = Some(stream.context().clone());
        Acquire { engine: self.engine.clone(), set, device, place: PhantomData }
    }

    /// As [`acquire`](Self::acquire), on the host. It also waits for the GPU's work on the objects.
    pub fn acquire_on_host<W: WorkingSet<OnHost>>(&self, set: W) -> Acquire<W, OnHost> {
        Acquire { engine: self.engine.clone(), set, device: None, place: PhantomData }
    }
}

impl<W: WorkingSet<Place>, Place> Acquire<W, Place> {
    /// Blocks for the objects' holders, as a lock does. If only other guards could make room, it
    /// fails at once, as they may be the caller's own.
    pub fn wait(self) -> Result<W::Guards> {
        self.with(Timeout::Never)
    }

    /// Fails with [`Busy`](custrata_driver::ErrorKind::Busy) instead of waiting for a holder, its
    /// turn, another thread's transfer or, on the host, the GPU. It still makes its own transfers.
    pub fn try_now(self) -> Result<W::Guards> {
        self.with(Timeout::Now)
    }

    /// Waits for holders and for capacity, and fails with
    /// [`TimedOut`](custrata_driver::ErrorKind::TimedOut) after `limit`. It does not cut its own
    /// transfers short.
    pub fn wait_timeout(self, limit: Duration) -> Result<W::Guards> {
        self.with(Timeout::After(limit))
    }

    fn with(self, timeout: Timeout) -> Result<W::Guards> {
        let mut requests = Vec::new();
        self.set.requests(&mut requests);
        let leases = self.engine.acquire(&requests, self.device.as_ref(), timeout)?;
        Ok(self.set.guards(&mut leases.into_iter()))
    }
}

impl<W, Place> std::fmt::Debug for Acquire<W, Place> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Acquire").field("device", &self.device).finish_non_exhaustive()
    }
}
