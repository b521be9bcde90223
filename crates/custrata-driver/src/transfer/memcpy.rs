//! Copies by the CPU of more bytes than its caches hold.

use std::ptr;

use crate::base::sync::Mutex;
use crate::base::threads::copy_pool;
use crate::{LengthMismatch, Result};

const PIECE: usize = 1 << 20;

/// As `copy_from_slice`, on several threads where that pays.
pub fn copy_in_parallel(from: &[u8], to: &mut [u8]) -> Result<()> {
    LengthMismatch::check(from.len(), to.len())?;
    let target = to.as_mut_ptr().expose_provenance();
    copy_pool::for_each_piece(from.len(), PIECE, |piece| {
        let to = ptr::with_exposed_provenance_mut(target + piece.start);
        // SAFETY: the piece lies within both slices, and no other thread has it.
        unsafe { copy_non_temporal(from[piece.start..].as_ptr(), to, piece.len()) };
    });
    Ok(())
}

/// As `copy_from_slice` for each of many short pairs, on several threads where that pays.
pub fn copy_all_in_parallel<'a>(
    pairs: impl IntoIterator<Item = (&'a [u8], &'a mut [u8])>,
) -> Result<()> {
    let (mut pairs, mut bytes) = (Vec::from_iter(pairs), 0);
    for (from, to) in &pairs {
        LengthMismatch::check(from.len(), to.len())?;
        bytes += from.len();
    }
    let pieces = bytes.div_ceil(PIECE / 2).max(1);
    let per_piece = pairs.len().div_ceil(pieces).max(1);
    let queue = Mutex::new(pairs.chunks_mut(per_piece));
    let next = || queue.lock().next();
    copy_pool::run(copy_pool::copy_threads().min(pieces), &|| {
        while let Some(piece) = next() {
            piece.iter_mut().for_each(|(from, to)| to.copy_from_slice(from));
        }
    });
    Ok(())
}

/// Writes straight to memory, which saves reading each line of the target before it is written.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy_non_temporal(from: *const u8, to: *mut u8, bytes: usize) {
    const LINE: usize = 64;
    let head = bytes.min(to.addr().wrapping_neg() % LINE);
    let lines = (bytes - head) / LINE;
    let tail = head + lines * LINE;
    // SAFETY: head, lines and tail make up both ranges. The stores are aligned, a prefetch cannot
    // fault, and the fence orders the stores before all that follows.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
        if lines == 0 {
            return;
        }
        std::arch::asm!(
            "2:",
            "prefetcht1 [{from} + 4096]",
            "movdqu {a}, [{from}]",
            "movdqu {b}, [{from} + 16]",
            "movdqu {c}, [{from} + 32]",
            "movdqu {d}, [{from} + 48]",
            "movntdq [{to}], {a}",
            "movntdq [{to} + 16], {b}",
            "movntdq [{to} + 32], {c}",
            "movntdq [{to} + 48], {d}",
            "add {from}, 64",
            "add {to}, 64",
            "dec {lines}",
            "jnz 2b",
            "sfence",
            from = inout(reg) from.add(head) => _,
            to = inout(reg) to.add(head) => _,
            lines = inout(reg) lines => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use std::ptr::copy_nonoverlapping as copy_non_temporal;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_copies_at_every_alignment() {
        let from: Vec<u8> = (0..3 * PIECE).map(|i| (i % 251 + 1) as u8).collect();
        let small = (0..70).flat_map(|start| (0..200).map(move |len| (start, len)));
        for (start, len) in small.chain([(3, 2 * PIECE + 77)]) {
            let mut to = vec![0; start + len + 64];
            copy_in_parallel(&from[1..][..len], &mut to[start..][..len]).unwrap();
            assert!(to[start..][..len] == from[1..][..len]);
            assert!(to[..start].iter().chain(&to[start + len..]).all(|&byte| byte == 0));
        }
    }
}
