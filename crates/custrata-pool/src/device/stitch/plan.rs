//! Which chunks to stitch, and where a block lies in them. It is arithmetic on ranges of primary
//! addresses, and every list of chunks or of free extents goes by address.

use std::cmp::Reverse;
use std::ops::Range;

use crate::device::request::Request;

/// A stitch is made longer by this fraction, so that it also fits a slightly larger request.
const SPARE_FRACTION: u64 = 16;

/// Free memory that is contiguous in a stitch.
#[derive(Debug, Default)]
pub(in crate::device) struct Window {
    /// From the start of the stitch.
    pub(in crate::device) offset: u64,
    /// The primary addresses of its bytes.
    pub(in crate::device) pieces: Vec<Range<u64>>,
}

fn len_of(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// The first window for a request among chunks, each after its offset in the stitch.
pub(super) fn window<'a>(
    chunks: impl Iterator<Item = (u64, &'a Range<u64>)>,
    free: &[Range<u64>],
    request: &Request,
) -> Option<Window> {
    let (mut window, mut len) = (Window::default(), 0);
    for (chunk_offset, &Range { start, end }) in chunks {
        let first = free.partition_point(|extent| extent.end <= start);
        for extent in free[first..].iter().take_while(|extent| extent.start < end) {
            let mut part = extent.start.max(start)..extent.end.min(end);
            if len == 0 || window.offset + len != chunk_offset + (part.start - start) {
                part.start = part.start.next_multiple_of(request.alignment).min(part.end);
                window = Window { offset: chunk_offset + (part.start - start), pieces: Vec::new() };
                len = 0;
            }
            part.end = part.end.min(part.start + request.len - len);
            len += len_of(&part);
            match window.pieces.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => window.pieces.push(part),
            }
            if len == request.len {
                return Some(window);
            }
        }
    }
    None
}

/// Chooses chunks, in the order of their stitch, with a window for the request. Otherwise it says
/// how many bytes are missing.
pub(in crate::device) fn choose(
    chunks: &[Range<u64>],
    free: &[Range<u64>],
    request: &Request,
) -> Result<(Vec<Range<u64>>, Window), u64> {
    let mut longest_first: Vec<_> = free.iter().collect();
    longest_first.sort_by_key(|extent| Reverse(len_of(extent)));
    let whole = longest_first.into_iter().flat_map(|extent| {
        let first = chunks.partition_point(|chunk| chunk.start < extent.start);
        chunks[first..].iter().take_while(|chunk| chunk.end <= extent.end)
    });
    // A block can start in a chunk whose top is free, and end in one whose bottom is. Those parts
    // count first: whole chunks are scarcer, and the next stitch may need them.
    let head = largest_part(chunks, free, |extent, chunk| {
        let start = extent.start.next_multiple_of(request.alignment);
        (extent.start > chunk.start && extent.end >= chunk.end).then(|| chunk.end - start)
    });
    let tail = largest_part(chunks, free, |extent, chunk| {
        let is_head = head.is_some_and(|(_, head)| head == chunk);
        let is_tail = extent.start <= chunk.start && extent.end < chunk.end;
        (is_tail && !is_head).then(|| extent.end - chunk.start)
    });
    let ends: u64 = head.iter().chain(&tail).map(|(len, _)| len).sum();
    let (mut chosen, mut len) = (Vec::new(), ends);
    for chunk in whole {
        if len >= request.len + request.len / SPARE_FRACTION {
            break;
        }
        len += len_of(chunk);
        chosen.push(chunk.clone());
    }
    if len - ends < request.len {
        chosen.splice(..0, head.map(|(_, chunk)| chunk.clone()));
        chosen.extend(tail.map(|(_, chunk)| chunk.clone()));
    }
    let side_by_side = chosen
        .iter()
        .scan(0, |end, chunk| Some((std::mem::replace(end, *end + len_of(chunk)), chunk)));
    let window = window(side_by_side, free, request).ok_or(request.len.saturating_sub(len))?;
    Ok((chosen, window))
}

/// Of the chunks at the ends of the extents, the one for which `part` gives the most.
fn largest_part<'a>(
    chunks: &'a [Range<u64>],
    free: &[Range<u64>],
    part: impl Fn(&Range<u64>, &Range<u64>) -> Option<u64>,
) -> Option<(u64, &'a Range<u64>)> {
    let ends = free.iter().flat_map(|extent| [(extent, extent.start), (extent, extent.end - 1)]);
    let parts = ends.filter_map(|(extent, address)| {
        let chunk = chunks.get(chunks.partition_point(|chunk| chunk.end <= address))?;
        Some((part(extent, chunk)?, chunk))
    });
    parts.max_by_key(|(len, _)| *len)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PAGE: u64 = 8;

    proptest! {
        #[test]
        fn a_window_is_free_aligned_and_contiguous_in_its_stitch(
            pages in vec(1..4_u64, 1..12),
            runs in vec(1..40_u64, 1..24),
            len in 1..100_u64,
            alignment in (0..4).prop_map(|bits| 1_u64 << bits),
        ) {
            let in_a_row = |lens: Vec<u64>| -> Vec<_> {
                let next = |end: &mut u64, len| Some(std::mem::replace(end, *end + len)..*end);
                lens.into_iter().scan(0, next).collect()
            };
            let chunks = in_a_row(pages.iter().map(|pages| pages * PAGE).collect());
            let end = chunks[chunks.len() - 1].end;
            let free = in_a_row(runs).into_iter().step_by(2).filter(|run| run.end <= end);
            let free: Vec<_> = free.collect();
            let is_free = |address: u64| free.iter().any(|extent| extent.contains(&address));
            let idle = chunks.iter().filter(|&chunk| chunk.clone().all(is_free));
            let idle: u64 = idle.map(len_of).sum();

            let request = Request { bytes: len as usize, len, alignment, label: 0 };
            match choose(&chunks, &free, &request) {
                Ok((chosen, window)) => {
                    let mut stitch: Vec<_> = chosen.into_iter().flatten().collect();
                    let block: Vec<_> = window.pieces.into_iter().flatten().collect();
                    prop_assert_eq!(&stitch[window.offset as usize..][..len as usize], &block);
                    prop_assert!(window.offset % alignment == 0 && block.into_iter().all(is_free));
                    stitch.sort_unstable();
                    prop_assert!(stitch.is_sorted_by(|a, b| a < b), "a chunk is mapped twice");
                }
                Err(missing) => prop_assert!(idle < len && missing <= len - idle),
            }
        }
    }
}
