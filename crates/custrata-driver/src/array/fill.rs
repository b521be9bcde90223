//! Fills of regions.

use custrata_sys::{CUstream, CallError};

use super::area::{Area, Rows};
use super::volume;
use crate::core::observe::Work;
use crate::core::tracking::Access;
use crate::transfer::repeating_word;
use crate::{Driver, Pod, Region, RegionViewMut, Result, Stream};

/// The most device memory that a fill borrows, unless one element is larger.
const TILE_BYTES: usize = 4 << 20;
/// The greatest pitch that any device takes.
const MOST_PITCH: usize = i32::MAX as usize;

impl Stream {
    /// Sets every element of a region, a pitched buffer or an array's first level to `value`.
    ///
    /// The driver fills only linear memory, with words of up to 4 bytes. Any other fill copies from
    /// a temporary device buffer of at most 4 MiB.
    pub fn fill_region<T: Pod>(
        &self,
        target: &mut impl RegionViewMut<Element = T>,
        value: T,
    ) -> Result<()> {
        let target = target.as_region_mut().area;
        if target.is_empty() {
            return Ok(());
        }
        if let (Some(used), Some(rows)) = (target.as_use(Access::Write), target.rows())
            && rows.pitch <= MOST_PITCH
            && let Some(word) =
                repeating_word(bytemuck::bytes_of(&value), rows.address | rows.pitch as u64)
        {
            let fill = || Work::Fill { bytes: target.bytes() };
            // SAFETY: the target is borrowed uniquely, the use keeps it alive, and the word suits.
            return self.submit_as(fill, &[used], |driver, stream| unsafe {
                set_rows(driver, stream, &target, &rows, word)
            });
        }
        // What the driver cannot set, such as arrays and wide values, is copied from a tile.
        let mut room = TILE_BYTES / size_of::<T>();
        let extent = target.extent.map(|size| {
            let taken = size.min(room).max(1);
            room /= size;
            taken
        });
        let mut buffer = self.alloc(volume(extent))?;
        self.fill(&mut buffer, value)?;
        let tile = Region::in_buffer(&buffer, extent)?.area;
        let pairs = target.tiles(extent).map(|(_, to)| (tile.known_part([0; 3], to.extent), to));
        // SAFETY: each pair has one extent, the tile is new, and the target is borrowed uniquely.
        unsafe { self.copy_areas(&pairs.collect::<Vec<_>>()) }
    }
}

/// # Safety
/// `rows` is the area's memory, which may be written, and is aligned for `word`.
unsafe fn set_rows(
    driver: &Driver,
    stream: CUstream,
    area: &Area<'_>,
    rows: &Rows,
    word: &[u8],
) -> Result<(), CallError> {
    let (width, [_, mut height, mut depth]) = (area.row_bytes() / word.len(), area.extent);
    if rows.per_plane == height {
        (height, depth) = (height * depth, 1);
    }
    (0..depth).try_for_each(|plane| {
        let (start, pitch) = (rows.address_of(0, plane), rows.pitch);
        // SAFETY: by the caller's promise.
        unsafe {
            match *word {
                [a, b, c, d] => {
                    let value = u32::from_ne_bytes([a, b, c, d]);
                    driver.cuMemsetD2D32Async(start, pitch, value, width, height, stream)
                }
                [a, b] => {
                    let value = u16::from_ne_bytes([a, b]);
                    driver.cuMemsetD2D16Async(start, pitch, value, width, height, stream)
                }
                _ => driver.cuMemsetD2D8Async(start, pitch, word[0], width, height, stream),
            }
        }
    })
}
