//! The reference that a buffer holds to its resource.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::resource::{Resource, Uninit, cache_uninit};

/// A reference to a resource which, if it is the last, leaves the heap allocation in this
/// thread's cache.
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
        // contents are ours to drop, and the `Arc` will not drop them again.
        let uninit = unsafe {
            let uninit = Uninit::from_raw(contents.cast());
            contents.drop_in_place();
            uninit
        };
        cache_uninit(uninit);
    }
}
