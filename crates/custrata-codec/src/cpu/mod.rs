//! The codes on the CPU. The decoder serves host access, and the encoder is the kernels' reference.

mod floats;
mod integers;

use custrata_driver::plumbing::for_each_piece;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::{Error, ErrorKind, Result};

use crate::format::{BLOCK_BYTES, Code, ENTRY_BYTES, HEADER_BYTES, Shape, Type, damage};
use crate::plan::{Element, Plan, is_promising};

/// What one thread decodes at a time.
const PIECE: usize = 32 * BLOCK_BYTES;

/// The smallest form of a block.
fn choose(block: &[u8], kind: Type) -> Code {
    if block[8..] == block[..block.len() - 8] {
        return Code::Repeated(u64::from_le_bytes(block.as_chunks().0[0]));
    }
    let code = match kind {
        Type::Bytes => None,
        _ if kind.is_integer() => Some(integers::choose(block, kind)),
        _ => floats::choose(block, kind).map(Code::Floats),
    };
    code.filter(|code| code.payload_len(kind, block.len()) < block.len()).unwrap_or(Code::Stored)
}

/// Measures `raw`, and gives the plan that [`Coder::plan_all`](crate::Coder::plan_all) would.
pub fn plan(raw: &[u8], element: Element) -> Option<Plan> {
    let (shape, kind) = (Shape::of(raw.len())?, element.into());
    let saved_in = |index| {
        let block = &raw[shape.block(index)];
        block.len() - choose(block, kind).payload_len(kind, block.len())
    };
    let saved = is_promising(shape, saved_in).then(|| (0..shape.blocks()).map(saved_in).sum())?;
    Plan::if_worthwhile(shape, kind, saved)
}

/// Packs `raw` into the bytes that [`Coder::encode_all`](crate::Coder::encode_all) would give.
///
/// # Errors
/// [`ErrorKind::InvalidInput`] if the lengths are not the plan's, or `raw` no longer packs into
/// exactly that many bytes.
pub fn encode(plan: Plan, raw: &[u8], packed: &mut [u8]) -> Result<()> {
    plan.check_lengths(raw.len(), packed.len())?;
    let changed = || {
        Error::new(ErrorKind::InvalidInput, "the bytes changed after their plan; plan them again")
    };
    let Plan { shape, kind, .. } = plan;
    packed.fill(0);
    let mut start = shape.payloads_start();
    for index in 0..shape.blocks() {
        let block = &raw[shape.block(index)];
        let code = choose(block, kind);
        let end = start + code.payload_len(kind, block.len());
        let payload = packed.get_mut(start..end).ok_or_else(changed)?;
        match code {
            Code::Repeated(_) => {}
            Code::Stored => payload.copy_from_slice(block),
            Code::Integers(code) => integers::encode(code, kind, block, payload),
            Code::Floats(levels) => floats::encode(&levels, kind, block, payload),
        }
        packed[HEADER_BYTES..].as_chunks_mut().0[index] = code.entry(start);
        start = end;
    }
    if start != packed.len() {
        return Err(changed());
    }
    packed[shape.tail()].copy_from_slice(&raw[shape.body_len()..]);
    packed[..HEADER_BYTES].copy_from_slice(&shape.header(kind));
    Ok(())
}

/// Fills `raw` from `packed`, which may have other bytes after it. A large object is shared among
/// the process's copy threads.
///
/// # Errors
/// [`ErrorKind::Corrupt`] if `packed` is not the packed form of `raw.len()` bytes. `raw` may then
/// be written in part.
pub fn decode(packed: &[u8], raw: &mut [u8]) -> Result<()> {
    let shape = Shape::for_decoding(packed.len(), raw.len())?;
    let kind = shape.read_header(packed)?;
    let (body, tail) = raw.split_at_mut(shape.body_len());
    tail.copy_from_slice(&packed[shape.tail()]);

    let entries = packed[HEADER_BYTES..].as_chunks().0;
    let (pieces, damaged) = (Mutex::new(body.chunks_mut(PIECE).enumerate()), Mutex::new(None));
    for_each_piece(shape.body_len(), PIECE, |_| {
        let Some((piece, blocks)) = pieces.lock().next() else { return };
        for (index, block) in (piece * PIECE / BLOCK_BYTES..).zip(blocks.chunks_mut(BLOCK_BYTES)) {
            if decode_block(&entries[index], kind, packed, block).is_none() {
                *damaged.lock() = Some(index);
            }
        }
    });
    let damaged = *damaged.lock();
    damaged.map_or(Ok(()), |index| Err(damage(format_args!("block {index} does not decode"))))
}

fn decode_block(
    entry: &[u8; ENTRY_BYTES],
    kind: Type,
    packed: &[u8],
    block: &mut [u8],
) -> Option<()> {
    let (code, start) = Code::from_entry(entry, kind)?;
    let payload = packed.get(start..start + code.payload_len(kind, block.len()))?;
    match code {
        Code::Repeated(value) => block.as_chunks_mut().0.fill(value.to_le_bytes()),
        Code::Stored => block.copy_from_slice(payload),
        Code::Integers(code) => integers::decode(code, kind, payload, block),
        Code::Floats(levels) => floats::decode(&levels, kind, payload, block)?,
    }
    Some(())
}
