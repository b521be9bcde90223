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
pub(super) struct SpareNodes<T>(Vec<Box<Node<T>>>);

impl<T> SpareNodes<T> {
    #[inline]
    fn fill(&mut self, item: T) -> Box<Node<T>> {
        let Some(mut node) = self.0.pop() else { return Box::new(Node { item, next: None }) };
        node.item = item;
        node
    }

    #[inline]
    fn keep(&mut self, node: Box<Node<T>>) {
        if self.0.len() < MOST_SPARE {
            self.0.push(node);
        }
    }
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
    pub(super) fn push(&mut self, item: T, spare: &mut SpareNodes<T>) {
        let Some(first) = &mut self.0 else { return self.0 = Some(Node { item, next: None }) };
        let mut end = &mut first.next;
        while let Some(node) = end {
            end = &mut node.next;
        }
        *end = Some(spare.fill(item));
    }

    /// Removes the first item that is `chosen`. `take` must take all that the item owns, as the
    /// rest may linger in a spare node.
    #[inline]
    pub(super) fn remove<R>(
        &mut self,
        chosen: impl Fn(&T) -> bool,
        take: impl FnOnce(&mut T) -> R,
        spare: &mut SpareNodes<T>,
    ) -> Option<R> {
        let first = self.0.as_mut()?;
        let mut place = &mut first.next;
        if chosen(&first.item) {
            let Some(second) = place else { return self.0.take().map(|mut it| take(&mut it.item)) };
            mem::swap(&mut first.item, &mut second.item);
        } else {
            while !chosen(&place.as_ref()?.item) {
                place = &mut place.as_mut()?.next;
            }
        }
        let mut node = place.take()?;
        *place = node.next.take();
        let taken = take(&mut node.item);
        spare.keep(node);
        Some(taken)
    }
}
