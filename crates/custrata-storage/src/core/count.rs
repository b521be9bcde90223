//! A count of guards.

/// It sticks at its maximum, so that no number of forgotten guards can wrap it to zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Count(u32);

impl Count {
    #[inline]
    pub(super) fn is_none(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(super) fn is_some(self) -> bool {
        self.0 > 0
    }

    #[inline]
    pub(super) fn increment(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    #[inline]
    pub(super) fn decrement(&mut self) {
        self.0 -= u32::from(self.0 < u32::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_has_overflowed_never_falls() {
        let mut count = Count(u32::MAX - 1);
        (0..2).for_each(|_| count.increment());
        count.decrement();
        assert_eq!(count, Count(u32::MAX));
    }
}
