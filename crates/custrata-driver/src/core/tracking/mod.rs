//! The one ordering mechanism, which pools, storage, graphs and futures all use.
//!
//! A [`Timeline`] counts a stream's submissions, and a [`Point`] is one such count. A
//! [`Resource`] remembers, for each stream, the last point that used it and the last that wrote
//! it. Use on one stream costs no driver call; an event is recorded only when another stream or
//! the host needs a point.
//!
//! To submit, a stream waits for conflicting work on other streams, calls the driver, increments
//! its count, and records that count on each resource used. A thread that records an event reads
//! the count first, so the event covers at least the count that is stored with it.
//!
//! Lock order: replay locks, a resource's use record, a timeline's locks, the context's spare
//! events. Only replay locks are held across a driver call.

mod deferred;
mod graph_refs;
mod one_or_many;
mod point;
mod pooled_event;
mod record;
mod recycle;
mod replay;
mod resource;
mod timeline;

pub(crate) use self::graph_refs::ReplayGuard;
pub use self::point::{Pending, Point};
pub use self::record::Access;
pub(crate) use self::recycle::Recycled;
pub(crate) use self::replay::GraphRef;
pub use self::replay::find_use_of_graph_resource;
pub use self::resource::{ALIGNMENT, Allocator, Block, Owner, Resource, Use};
pub(crate) use self::timeline::CaptureStatus;
pub use self::timeline::Timeline;
