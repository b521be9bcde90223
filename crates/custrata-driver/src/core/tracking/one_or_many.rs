//! A list that nearly always has at most one item.

use std::ops::{Deref, DerefMut};
use std::{iter, mem, option, slice, vec};

/// Used instead of `SmallVec<[T; 1]>`, whose indexing by length keeps the item out of registers
/// and nearly doubles the cost of a pooled buffer.
#[derive(Clone, Debug, Default)]
pub(super) enum OneOrMany<T> {
    #[default]
    None,
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    #[inline]
    pub(super) fn push(&mut self, item: T) {
        match self {
            Self::None => *self = Self::One(item),
            _ => self.push_another(item),
        }
    }

    fn push_another(&mut self, item: T) {
        let mut items = match mem::replace(self, Self::None) {
            Self::Many(items) => items,
            short => {
                // `collect` would leave no spare capacity, and the push would allocate again.
                let mut items = Vec::with_capacity(4);
                items.extend(short.into_items());
                items
            }
        };
        items.push(item);
        *self = Self::Many(items);
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        match self {
            Self::One(only) if !keep(only) => *self = Self::None,
            Self::Many(items) => items.retain(keep),
            _ => {}
        }
    }

    #[inline(always)]
    pub(super) fn map<U>(self, mut change: impl FnMut(T) -> U) -> OneOrMany<U> {
        match self {
            Self::None => OneOrMany::None,
            Self::One(only) => OneOrMany::One(change(only)),
            Self::Many(items) => OneOrMany::Many(items.into_iter().map(change).collect()),
        }
    }

    pub(super) fn into_items(self) -> Items<T> {
        let (only, many) = match self {
            Self::None => (None, Vec::new()),
            Self::One(only) => (Some(only), Vec::new()),
            Self::Many(items) => (None, items),
        };
        only.into_iter().chain(many)
    }
}

pub(super) type Items<T> = iter::Chain<option::IntoIter<T>, vec::IntoIter<T>>;

impl<T> Deref for OneOrMany<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::None => &[],
            Self::One(only) => slice::from_ref(only),
            Self::Many(items) => items,
        }
    }
}

impl<T> DerefMut for OneOrMany<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::None => &mut [],
            Self::One(only) => slice::from_mut(only),
            Self::Many(items) => items,
        }
    }
}
