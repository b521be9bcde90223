//! Orders that no buffer shows: only the program's own wait keeps two kernels apart.

use custrata::{Result, Stream, ViewMut};

use super::program::Program;

impl Program<'_> {
    /// Makes the later work of `second` follow the work so far of `first`.
    fn order(&mut self, first: &Stream, second: &Stream) -> Result<()> {
        let event = self.world.event.lock().unwrap();
        first.record(&event)?;
        match self.random.u8(..12) {
            0 | 1 => second.wait_for_event(&event),
            2 | 3 => second.wait_for(&first.checkpoint()?),
            4 => second.join(first),
            5 => event.synchronize(),
            6 => first.checkpoint()?.synchronize(),
            7 => first.synchronize(),
            8 => self.executor.block_on(event.done()),
            9 => self.executor.block_on(first.checkpoint()?.done()),
            10 => self.executor.block_on(first.done()),
            _ => first.then(|| ())?.wait(),
        }
    }

    pub fn hand_over(&mut self) -> Result<()> {
        let (world, first, second) = (self.world, self.stream(), self.stream());
        let mut cell = self.lock_one();
        cell.lend_mut(world, &first, |mut values| {
            // The record of the cell ends at this checkpoint, before the first kernel.
            first.with_raw(values.as_slice_mut(), |_| ())?;
            first.checkpoint()?;
            // SAFETY: the kernel stays within the cell, and the next one follows it.
            unsafe { world.kernels.increase_untracked(&first, values.address(), values.len()) }?;
            self.order(&first, &second)?;
            world.kernels.increase(&second, &mut values, 2)
        })?;
        cell.values.lock().unwrap().iter_mut().for_each(|value| *value = value.wrapping_add(3));
        Ok(())
    }
}
