//! Copies that need no stream, and are done when they return.

use crate::{Context, Pod, Result, Stream, View, ViewMut};

impl Context {
    /// Runs `work` on a new stream, where it waits only for other uses of its buffers.
    fn run_alone(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let stream = self.new_stream()?;
        work(&stream)?;
        stream.synchronize()
    }

    /// As [`Stream::copy`], between buffers of any kind, but blocks until the copy is done. It
    /// waits only for the work that uses them.
    pub fn copy<T: Pod>(
        &self,
        from: &impl View<Element = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        self.run_alone(|stream| stream.copy(from, to))
    }

    /// Copies a slice into a buffer of the same length, blocking until it is there.
    pub fn copy_from_host<T: Pod>(
        &self,
        from: &[T],
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        self.run_alone(|stream| stream.copy_from_host(from, to))
    }

    /// Copies a buffer into a slice of the same length, blocking until it is there.
    pub fn copy_to_host<T: Pod>(&self, from: &impl View<Element = T>, to: &mut [T]) -> Result<()> {
        self.run_alone(|stream| stream.copy_to_host(from, to))
    }
}
