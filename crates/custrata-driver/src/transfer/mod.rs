//! Copies and fills, and the host memory and threads that make copies of slices fast.

mod batch;
mod blocking;
mod gather;
mod memcpy;
mod pageable;
mod peer;
mod ring;
mod route;
mod slice_copy;
mod staged;
mod table_upload;

pub(crate) mod plumbing {
    pub use super::memcpy::{copy_all_in_parallel, copy_in_parallel};
    pub use super::route::Route;
}

pub(crate) use self::pageable::filled_by;
pub(crate) use self::table_upload::write_words;
use crate::core::observe::Work;
use crate::{DeviceBuffer, LengthMismatch, Pod, Result, Stream, View, ViewMut};

/// The word sizes of the driver's fills that divide both `pattern`'s length and `addresses`, which
/// is the bitwise or of every address and pitch.
fn word_widths(pattern: &[u8], addresses: u64) -> impl Iterator<Item = usize> {
    let offsets = addresses as usize | pattern.len();
    [4, 2, 1].into_iter().filter(move |&width| offsets.is_multiple_of(width))
}

/// The widest word of [`word_widths`] that `pattern` repeats. The pattern is not empty.
pub(crate) fn repeating_word(pattern: &[u8], addresses: u64) -> Option<&[u8]> {
    let mut words = word_widths(pattern, addresses).map(|width| &pattern[..width]);
    words.find(|word| pattern.chunks(word.len()).all(|next| next == *word))
}

impl Stream {
    /// Copies between buffers of any kind, which must be equally long.
    pub fn copy<T: Pod>(
        &self,
        from: &impl View<Element = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        LengthMismatch::check(from.len(), to.len())?;
        if from.bytes() == 0 {
            return Ok(());
        }
        let copy = || {
            Work::copy(self.context(), from.unified_address(), to.unified_address(), from.bytes())
        };
        // SAFETY: both ranges hold that many bytes, the borrows keep them apart, and the uses
        // keep them alive.
        self.submit_as(copy, &[from.as_use(), to.as_use()], |driver, stream| unsafe {
            driver.cuMemcpyAsync(to.unified_address(), from.unified_address(), from.bytes(), stream)
        })
    }

    /// Allocates device memory, as [`alloc`](Self::alloc) does, and clears it.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// Sets every element to `value`.
    pub fn fill<T: Pod>(&self, target: &mut impl ViewMut<Element = T>, value: T) -> Result<()> {
        let target = target.as_slice_mut();
        let (start, bytes) = (target.unified_address(), target.bytes());
        let pattern = bytemuck::bytes_of(&value);
        if bytes == 0 {
            return Ok(());
        }
        self.submit_as(
            || Work::Fill { bytes },
            &[target.as_use()],
            |driver, stream| {
                // SAFETY: each call below is for aligned words within the target.
                let set = |address, word: &[u8], count| unsafe {
                    match *word {
                        [a, b, c, d] => driver.cuMemsetD32Async(
                            address,
                            u32::from_ne_bytes([a, b, c, d]),
                            count,
                            stream,
                        ),
                        [a, b] => driver.cuMemsetD16Async(
                            address,
                            u16::from_ne_bytes([a, b]),
                            count,
                            stream,
                        ),
                        _ => driver.cuMemsetD8Async(address, word[0], count, stream),
                    }
                };
                if let Some(word) = repeating_word(pattern, start) {
                    return set(start, word, bytes / word.len());
                }
                // The driver has no wider fill: write one element, and double it.
                let width = word_widths(pattern, start).max().unwrap_or(1);
                let mut words = (start..).step_by(width).zip(pattern.chunks(width));
                words.try_for_each(|(address, word)| set(address, word, 1))?;
                let mut filled = pattern.len();
                while filled < bytes {
                    let more = filled.min(bytes - filled);
                    // SAFETY: both ranges lie within the target, and do not overlap.
                    unsafe { driver.cuMemcpyAsync(start + filled as u64, start, more, stream) }?;
                    filled += more;
                }
                Ok(())
            },
        )
    }
}
