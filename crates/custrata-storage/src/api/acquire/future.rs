//! Awaiting a working set.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll};

use custrata_driver::Result;

use super::{Acquire, WorkingSet};
use crate::engine::Acquisition;

/// The future of an [`Acquire`]. It is `Send + 'static`, and runs on any executor.
///
/// # Cancel safety
/// Dropping it loses nothing but its turn, and leaves nothing held. A transfer that has begun is
/// finished in the background, so the objects may have moved.
#[must_use = "futures do nothing unless they are polled"]
pub struct Acquiring<W, Place> {
    /// Dropped before its objects.
    acquisition: Acquisition,
    set: W,
    place: PhantomData<Place>,
}

// Nothing in it is pinned.
impl<W, Place> Unpin for Acquiring<W, Place> {}

impl<W: WorkingSet<Place>, Place> IntoFuture for Acquire<W, Place> {
    type Output = Result<W::Guards>;
    type IntoFuture = Acquiring<W, Place>;

    fn into_future(self) -> Acquiring<W, Place> {
        let Self { engine, set, device, place } = self;
        Acquiring { acquisition: Acquisition::new(engine, device), set, place }
    }
}

impl<W: WorkingSet<Place>, Place> Future for Acquiring<W, Place> {
    type Output = Result<W::Guards>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let (Self { acquisition, set, .. }, mut requests) = (self.get_mut(), Vec::new());
        set.requests(&mut requests);
        let leases = acquisition.poll(&requests, context.waker());
        leases.map_ok(|leases| set.guards(&mut leases.into_iter()))
    }
}

impl<W, Place> fmt::Debug for Acquiring<W, Place> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquiring")
            .field("device", &self.acquisition.device)
            .finish_non_exhaustive()
    }
}
