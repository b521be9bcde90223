//! Splitting a buffer into owned parts, each with its own record of uses.

use std::any::Any;
use std::sync::Arc;

use super::refused::Refused;
use crate::core::tracking::{Access, Block, Owner, Pending, Resource};
use crate::{Buffer, Context, Error, ErrorKind, Pod, Result, Slice, View};

/// The owner of all parts of one allocation, which frees the allocation with the last part.
struct SplitAllocation(Arc<Resource>);

// SAFETY: the whole outlives its parts, and is released with the work of them all.
unsafe impl Owner for SplitAllocation {
    fn context(&self) -> &Context {
        self.0.context()
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        self.0.inherit(pending);
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.0.owner().is_accessible_from(from)
    }

    fn access_remedy(&self) -> &'static str {
        self.0.owner().access_remedy()
    }
}

impl Resource {
    /// The resource's owner, if it is of this type.
    pub(super) fn owner_as<O: Owner>(&self) -> Option<&O> {
        (&**self.owner() as &dyn Any).downcast_ref()
    }

    /// The allocation that this resource was split from, or else this resource.
    pub(super) fn whole(&self) -> &Self {
        self.owner_as::<SplitAllocation>().map_or(self, |whole| &whole.0)
    }
}

/// Fails unless the resource is reached through this handle alone, so that it can be split or
/// shrunk.
pub(super) fn require_unshared(resource: &mut Arc<Resource>, doing: &str) -> Result<()> {
    if Arc::get_mut(resource).is_some() {
        return Ok(());
    }
    let holder = if resource.is_in_graph() { "a graph" } else { "a texture or another handle" };
    let message =
        format!("cannot {doing} {resource:?} while {holder} refers to it; drop that first");
    Err(Error::new(ErrorKind::Busy, message))
}

/// Makes the parts of one buffer.
struct Splitter {
    owner: Arc<dyn Owner>,
    earlier_work: Pending,
}

impl Splitter {
    /// The parts of a part share its owner, so that no chain of owners grows.
    fn new(resource: &mut Arc<Resource>) -> Result<Self> {
        require_unshared(resource, "split")?;
        let owner = match resource.owner_as::<SplitAllocation>() {
            Some(_) => resource.owner().clone(),
            None => Arc::new(SplitAllocation(resource.clone())),
        };
        Ok(Self { owner, earlier_work: resource.conflicts(Access::Write) })
    }

    /// # Safety
    /// The range is of the buffer being split, which is of this kind and is not used again. No
    /// other part overlaps it.
    unsafe fn part<T: Pod, Kind>(&self, range: Slice<'_, T>) -> Buffer<T, Kind> {
        let (address, device_address) = (range.unified_address(), range.address());
        let block = Block { address, device_address, bytes: range.bytes(), token: 0 };
        // SAFETY: the owner keeps the range alive, and only the buffer's earlier work uses it.
        unsafe {
            let resource = Resource::new(self.owner.clone(), block, self.earlier_work.clone());
            Buffer::from_resource(resource, range.len())
        }
    }
}

impl<T: Pod, Kind> Buffer<T, Kind> {
    /// Splits the buffer into the elements before `middle`, and the rest.
    ///
    /// Unlike slices, the parts are ordered separately: work on one never waits for later work on
    /// another. The memory is freed with the last part. It makes no driver call, and is refused
    /// with [`Busy`](ErrorKind::Busy) while a graph or a texture refers to the buffer.
    pub fn into_split(self, middle: usize) -> Result<(Self, Self), Refused<Self>> {
        self.split_with(|all, splitter| {
            let (front, back) = (all.slice(..middle)?, all.slice(middle..)?);
            // SAFETY: the halves are disjoint.
            Ok(unsafe { (splitter.part(front), splitter.part(back)) })
        })
    }

    /// As [`Buffer::into_split`], into parts of `len` elements. The last may be shorter.
    pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, Refused<Self>> {
        self.split_with(|all, splitter| {
            let (chunks, mut parts) = (all.chunks(len)?, Vec::new());
            parts.try_reserve_exact(chunks.len()).map_err(|_| {
                let message =
                    format!("the host has no room for {} parts; make them longer", chunks.len());
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
            // SAFETY: chunks are disjoint.
            parts.extend(chunks.map(|chunk| unsafe { splitter.part(chunk) }));
            Ok(parts)
        })
    }

    /// `split_with` makes no part unless it succeeds.
    fn split_with<R>(
        mut self,
        split_with: impl FnOnce(Slice<'_, T>, &Splitter) -> Result<R>,
    ) -> Result<R, Refused<Self>> {
        let parts = Splitter::new(self.resource_mut())
            .and_then(|splitter| split_with(self.as_slice(), &splitter));
        parts.map_err(|error| Refused::new(error, self))
    }
}
