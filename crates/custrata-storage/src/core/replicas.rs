//! An object's list of replicas.

use std::{iter, mem};

/// Enough for the uploads that replace one large set with another.
const MOST_SPARE: usize = 4096;

/// Most objects of a large storage are in one tier, so the first item takes no allocation. Unlike
/// in a small vector, it also stays where it is when others come and go.
#[derive(Debug)]
pub(super) struct Replicas<T>(Option<Node<T>>);

#[derive(Debug)]
struct Node<T> {
    item: T,
    next: Option<Box<Node<T>>>,
}

/// Unused nodes, which spare an allocation for each object that moves.
#[derive(Debug, Default)]
#[expect(clippy::vec_box, reason = "the allocations are what is kept")]
pub(super) struct SpareNodes<T>(Vec<Box<Node<T>>>);

impl<T: Default> SpareNodes<T> {
    #[inline]
    fn fill(&mut self, item: T) -> Box<Node<T>> {
        let Some(mut node) = self.0.pop() else { return Box::new(Node { item, next: None }) };
        node.item = item;
        node
    }

    #[inline]
    fn empty(&mut self, mut node: Box<Node<T>>) -> Node<T> {
        let contents = Node { item: mem::take(&mut node.item), next: node.next.take() };
        if self.0.len() < MOST_SPARE {
            self.0.push(node);
        }
        contents
    }
}

impl<T> Default for Replicas<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Default> Replicas<T> {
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
    pub(super) fn push(&mut self, item: T, spare: &mut SpareNodes<T>) {
        let Some(first) = &mut self.0 else { return self.0 = Some(Node { item, next: None }) };
        let mut end = &mut first.next;
        while let Some(node) = end {
            end = &mut node.next;
        }
        *end = Some(spare.fill(item));
    }

    /// Removes the first item that is `chosen`.
    #[inline]
    pub(super) fn remove(
        &mut self,
        chosen: impl Fn(&T) -> bool,
        spare: &mut SpareNodes<T>,
    ) -> Option<T> {
        if let Some(Node { item, next }) = self.0.take_if(|first| chosen(&first.item)) {
            self.0 = next.map(|second| spare.empty(second));
            return Some(item);
        }
        let mut place = &mut self.0.as_mut()?.next;
        while !chosen(&place.as_ref()?.item) {
            place = &mut place.as_mut()?.next;
        }
        let Node { item, next } = spare.empty(place.take()?);
        *place = next;
        Some(item)
    }
}
