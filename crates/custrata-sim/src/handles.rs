//! Handle tables. Like the real driver, they hand a destroyed handle's value out again at once.

/// A handle's value, whatever pointer type the API gives it.
pub(crate) type Handle = usize;

const SLOT_SHIFT: u32 = 4;
const TAG_SHIFT: u32 = 40;

/// `TAG` keeps one table's handles invalid in every other.
#[derive(Debug)]
pub(crate) struct Table<T, const TAG: u8> {
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T, const TAG: u8> Default for Table<T, TAG> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T, const TAG: u8> Table<T, TAG> {
    const BASE: Handle = (TAG as usize) << TAG_SHIFT;

    pub(crate) fn insert(&mut self, value: T) -> Handle {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(value);
        Self::BASE + (slot << SLOT_SHIFT)
    }

    fn slot(handle: Handle) -> Option<usize> {
        let offset = handle.checked_sub(Self::BASE)?;
        (offset.trailing_zeros() >= SLOT_SHIFT).then_some(offset >> SLOT_SHIFT)
    }

    pub(crate) fn get(&self, handle: Handle) -> Option<&T> {
        self.slots.get(Self::slot(handle)?)?.as_ref()
    }

    pub(crate) fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.slots.get_mut(Self::slot(handle)?)?.as_mut()
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Option<T> {
        let slot = Self::slot(handle)?;
        let value = self.slots.get_mut(slot)?.take()?;
        self.vacant.push(slot);
        Some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(slot, value)| Some((Self::BASE + (slot << SLOT_SHIFT), value.as_ref()?)))
    }

    /// Removes and returns the values that `doomed` picks.
    pub(crate) fn extract(&mut self, doomed: impl Fn(&T) -> bool) -> Vec<T> {
        let handles: Vec<_> = self.iter().filter(|(_, v)| doomed(v)).map(|(h, _)| h).collect();
        handles.into_iter().filter_map(|handle| self.remove(handle)).collect()
    }
}

/// A handle as the API's opaque pointer.
pub(crate) fn opaque<T>(handle: Handle) -> *mut T {
    std::ptr::without_provenance_mut(handle)
}
