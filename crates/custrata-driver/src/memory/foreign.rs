//! Buffers over memory that no allocator of ours handed out.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::buffer::bytes_of;
use crate::base::sync::Mutex;
use crate::core::tracking::{Block, Owner, Pending, Resource};
use crate::{Buffer, Context, DeviceBuffer, Error, ErrorKind, Pod, Result};

type Free = Box<dyn FnOnce(&Context) + Send>;

/// Which contexts' work may use a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visibility {
    OwnContext,
    EveryContext,
}

/// The owner of one block.
struct AdoptedBlock {
    context: Context,
    visibility: Visibility,
    /// Leaked if the block is never released, as at exit: work may then still be using it.
    free: ManuallyDrop<Mutex<Option<Free>>>,
}

// SAFETY: the block is freed only after its work, and `adopt`'s caller vouches for its visibility.
unsafe impl Owner for AdoptedBlock {
    fn context(&self) -> &Context {
        &self.context
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        let Some(free) = self.free.lock().take() else { return };
        let context = self.context.clone();
        self.context.device().cleanup().defer(pending, move || free(&context));
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.visibility == Visibility::EveryContext && from.driver() == self.context.driver()
    }
}

impl<T: Pod, Kind> Buffer<T, Kind> {
    /// Makes a buffer of a block. `free` runs on the cleanup thread, after the buffer's work.
    ///
    /// # Safety
    /// As [`Buffer::from_resource`]; the block has that visibility, and is valid until `free` runs.
    pub(super) unsafe fn adopt(
        context: &Context,
        block: Block,
        len: usize,
        visibility: Visibility,
        free: impl FnOnce(&Context) + Send + 'static,
    ) -> Self {
        let free = ManuallyDrop::new(Mutex::new(Some(Box::new(free) as Free)));
        let owner = Arc::new(AdoptedBlock { context: context.clone(), visibility, free });
        // A token other than 0 makes even an empty block be released.
        let block = Block { token: 1, ..block };
        // SAFETY: by the caller's promise.
        unsafe { Self::from_resource(Resource::new(owner, block, Pending::new()), len) }
    }
}

/// The size of `len` elements, if they can lie at `address`.
pub(super) fn bytes_at<T>(address: u64, len: usize) -> Result<usize> {
    let alignment = align_of::<T>();
    let fits = |&bytes: &usize| {
        address.is_multiple_of(alignment as u64)
            && address.checked_add(bytes as u64).is_some()
            && (address != 0 || bytes == 0)
    };
    bytes_of::<T>(len).ok().filter(fits).ok_or_else(|| {
        let message = format!(
            "{len} elements of {} bytes cannot lie at {address:#x}; give their address, which is \
             aligned to {alignment}, and their number",
            size_of::<T>()
        );
        Error::new(ErrorKind::InvalidInput, message)
    })
}

impl<T: Pod> DeviceBuffer<T> {
    /// Borrows `len` elements that another library allocated. `owner` is dropped on a background
    /// thread once the buffer is dropped and its work is done; pass `()` for none.
    ///
    /// If foreign work on a stream is still producing the values, name the buffer in
    /// [`Stream::with_raw`](crate::Stream::with_raw) on that stream, and later uses wait for it.
    ///
    /// # Safety
    /// Work of `context` can read and write the elements until `owner` is dropped. Meanwhile all
    /// other access to them is ordered against the buffer's uses.
    pub unsafe fn from_raw(
        context: &Context,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let block = Block::new(address, bytes_at::<T>(address, len)?, 0);
        // SAFETY: by the caller's promise.
        Ok(unsafe { Self::adopt(context, block, len, Visibility::OwnContext, |_| drop(owner)) })
    }
}
