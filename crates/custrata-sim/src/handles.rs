//! Handle tables. Like the real driver, they hand a destroyed handle's value out again at once.

use slab::Slab;

/// A handle's value, whatever pointer type the API gives it.
pub(crate) type RawHandle = usize;

const SLOT_SHIFT: u32 = 4;
const TAG_SHIFT: u32 = 40;

/// `TAG` keeps one table's handles invalid in every other.
#[derive(Debug)]
pub(crate) struct Table<T, const TAG: u8>(Slab<T>);

impl<T, const TAG: u8> Default for Table<T, TAG> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T, const TAG: u8> Table<T, TAG> {
    const BASE: RawHandle = (TAG as usize) << TAG_SHIFT;

    pub(crate) fn insert(&mut self, value: T) -> RawHandle {
        Self::BASE + (self.0.insert(value) << SLOT_SHIFT)
    }

    fn slot(handle: RawHandle) -> Option<usize> {
        let offset = handle.checked_sub(Self::BASE)?;
        (offset.trailing_zeros() >= SLOT_SHIFT).then_some(offset >> SLOT_SHIFT)
    }

    pub(crate) fn get(&self, handle: RawHandle) -> Option<&T> {
        self.0.get(Self::slot(handle)?)
    }

    pub(crate) fn get_mut(&mut self, handle: RawHandle) -> Option<&mut T> {
        self.0.get_mut(Self::slot(handle)?)
    }

    pub(crate) fn remove(&mut self, handle: RawHandle) -> Option<T> {
        self.0.try_remove(Self::slot(handle)?)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (RawHandle, &T)> {
        self.0.iter().map(|(slot, value)| (Self::BASE + (slot << SLOT_SHIFT), value))
    }

    /// Removes and returns the values that `should_remove` picks.
    pub(crate) fn extract(&mut self, should_remove: impl Fn(&T) -> bool) -> Vec<T> {
        let handles: Vec<_> =
            self.iter().filter(|(_, v)| should_remove(v)).map(|(h, _)| h).collect();
        handles.into_iter().filter_map(|handle| self.remove(handle)).collect()
    }
}

/// A handle as the API's opaque pointer.
pub(crate) fn opaque<T>(handle: RawHandle) -> *mut T {
    std::ptr::without_provenance_mut(handle)
}
