//! State that a higher layer keeps in a device, a context or a stream, which need not know its
//! type.

use std::any::{Any, TypeId};
use std::ptr;
use std::sync::OnceLock;

use custrata_sys::{CallError, Driver};

/// Makes a driver call with the ending context current, and retries it if it fails.
pub(crate) type Teardown<'a> = dyn Fn(&dyn Fn(&Driver) -> Result<(), CallError>) + 'a;

/// A value in [`Extensions`]. It must hold no strong reference to the handle that owns it.
pub(crate) trait Extension: Any + Send + Sync {
    /// Frees the driver objects of a context's extension, when the context ends.
    ///
    /// # Safety
    /// All of the context's work is done, and the value is not used again.
    unsafe fn free(&mut self, _: &Teardown<'_>) {}
}

/// At most one value of each type. Values are never removed, so a look-up takes no lock.
#[derive(Default)]
pub(crate) struct Extensions(OnceLock<Box<Node>>);

struct Node {
    /// Of `value`. Storing it saves a dynamic call for each node.
    type_id: TypeId,
    value: Box<dyn Extension>,
    next: Extensions,
}

impl Extensions {
    /// The value of type `T`, which is created on first use.
    #[inline]
    pub(crate) fn get<T: Extension + Default>(&self) -> &T {
        let (mut list, type_id) = (self, TypeId::of::<T>());
        loop {
            let node = list.0.get_or_init(|| {
                Box::new(Node { type_id, value: Box::new(T::default()), next: Self::default() })
            });
            if node.type_id == type_id {
                // SAFETY: a node's `type_id` is that of its value.
                return unsafe { &*ptr::from_ref(&*node.value).cast() };
            }
            list = &node.next;
        }
    }

    /// # Safety
    /// As for [`Extension::free`].
    pub(crate) unsafe fn free(mut self, teardown: &Teardown<'_>) {
        while let Some(mut node) = self.0.take() {
            // SAFETY: by the caller's promise.
            unsafe { node.value.free(teardown) };
            self = node.next;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    use super::*;

    #[derive(Default)]
    struct Counter<const N: usize>(AtomicU8);

    impl<const N: usize> Extension for Counter<N> {}

    #[test]
    fn each_type_has_one_value() {
        let all = Extensions::default();
        all.get::<Counter<0>>().0.store(7, Relaxed);
        all.get::<Counter<1>>().0.store(9, Relaxed);
        let values = [&all.get::<Counter<0>>().0, &all.get::<Counter<1>>().0];
        assert_eq!(values.map(|value| value.load(Relaxed)), [7, 9]);
    }
}
