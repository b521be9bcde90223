//! Reuses the heap blocks of resources, since `malloc` would be a third of a pooled buffer's cost.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Resource;

/// Under a megabyte for each thread.
const MOST_SPARE: usize = 4096;

type Place = Arc<MaybeUninit<Resource>>;

thread_local!(static SPARE: RefCell<Vec<Place>> = const { RefCell::new(Vec::new()) });

/// Room for a resource, which nothing else refers to.
#[inline]
pub(super) fn place() -> Place {
    let spare = SPARE.try_with(|spare| spare.try_borrow_mut().ok()?.pop());
    spare.ok().flatten().unwrap_or_else(Arc::new_uninit)
}

/// A reference to a resource which, if it is the last, keeps the heap block for this thread.
pub(crate) struct Recycled(ManuallyDrop<Arc<Resource>>);

impl Recycled {
    #[inline]
    pub(crate) fn new(resource: Arc<Resource>) -> Self {
        Self(ManuallyDrop::new(resource))
    }

    pub(crate) fn into_inner(self) -> Arc<Resource> {
        // SAFETY: `self` is not dropped, so this is the only time that the field is taken.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for Recycled {
    type Target = Arc<Resource>;

    #[inline]
    fn deref(&self) -> &Arc<Resource> {
        &self.0
    }
}

impl DerefMut for Recycled {
    fn deref_mut(&mut self) -> &mut Arc<Resource> {
        &mut self.0
    }
}

impl Drop for Recycled {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut resource = unsafe { ManuallyDrop::take(&mut self.0) };
        if Arc::get_mut(&mut resource).is_none() {
            return;
        }
        let contents = Arc::into_raw(resource).cast_mut();
        // SAFETY: `MaybeUninit` has the same layout. With no other reference, strong or weak, the
        // contents are ours to drop, and `place` will not drop them again.
        let place = unsafe {
            let place = Place::from_raw(contents.cast());
            contents.drop_in_place();
            place
        };
        _ = SPARE.try_with(|spare| match spare.try_borrow_mut() {
            Ok(mut spare) if spare.len() < MOST_SPARE => spare.push(place),
            _ => {}
        });
    }
}
