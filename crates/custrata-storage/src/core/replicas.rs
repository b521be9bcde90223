//! An object's list of replicas.

use std::iter;

/// Most objects of a large storage are in one tier, so the first item takes no allocation. Unlike
/// in a small vector, it also stays where it is when others come and go.
#[derive(Debug)]
pub(super) struct Replicas<T>(Option<Node<T>>);

#[derive(Debug)]
struct Node<T> {
    item: T,
    next: Option<Box<Node<T>>>,
}

impl<T> Default for Replicas<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Replicas<T> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        let mut next = self.0.as_ref();
        iter::from_fn(move || {
            let node = next?;
            next = node.next.as_deref();
            Some(&node.item)
        })
    }

    #[inline]
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let mut next = self.0.as_mut();
        iter::from_fn(move || {
            let node = next.take()?;
            next = node.next.as_deref_mut();
            Some(&mut node.item)
        })
    }

    #[inline]
    pub(super) fn push(&mut self, item: T) {
        let Some(first) = &mut self.0 else { return self.0 = Some(Node { item, next: None }) };
        let mut end = &mut first.next;
        while let Some(node) = end {
            end = &mut node.next;
        }
        *end = Some(Box::new(Node { item, next: None }));
    }

    /// Removes the first item that is `chosen`.
    #[inline]
    pub(super) fn remove(&mut self, chosen: impl Fn(&T) -> bool) -> Option<T> {
        if let Some(Node { item, next }) = self.0.take_if(|first| chosen(&first.item)) {
            self.0 = next.map(|second| *second);
            return Some(item);
        }
        let mut place = &mut self.0.as_mut()?.next;
        while !chosen(&place.as_ref()?.item) {
            place = &mut place.as_mut()?.next;
        }
        let Node { item, next } = *place.take()?;
        *place = next;
        Some(item)
    }
}
