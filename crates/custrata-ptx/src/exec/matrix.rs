//! `ldmatrix`, `movmatrix` and `mma.sync`.

use super::warp::Path;
use super::{Machine, Outcome};
use crate::check::AccessKind;
use crate::float::{Format, Number, Rounding};
use crate::ir::{Lanes, Matrix, Multiply, Semantics, Type, WARP};

/// The H100's tensor cores keep this many bits after the point of the largest term, and drop the rest.
const SUM_BITS: i32 = 25;

/// Transposes an 8 by 8 matrix of 16-bit elements, of which lane `n` holds pair `n`.
fn transposed(pairs: &Lanes) -> Lanes {
    let element =
        |row: usize, column: usize| pairs[4 * row + column / 2] >> (16 * (column % 2)) & 0xffff;
    std::array::from_fn(|lane| {
        element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16
    })
}

/// The registers of one operand.
struct Fragment {
    registers: Vec<Lanes>,
    ty: Type,
}

impl Fragment {
    fn per_register(&self) -> usize {
        32 / self.ty.bits as usize
    }

    fn element(&self, lane: usize, index: usize) -> u64 {
        let per = self.per_register();
        let bits = self
            .ty
            .width()
            .extend(self.registers[index / per][lane] >> (index % per * self.ty.bits as usize));
        if self.ty.format() == Some(Format::TF32) { bits >> 13 } else { bits }
    }
}

/// A tensor core's `c + sum(a * b)`.
fn dot(
    terms: &[(u64, u64)],
    c: u64,
    [d_type, a_type, _, c_type]: [Type; 4],
    saturates: bool,
) -> u64 {
    let (Some(output), Some(input), Some(addend)) =
        (d_type.format(), a_type.format(), c_type.format())
    else {
        let sum = terms.iter().fold(c as i64, |sum, &(a, b)| sum + a as i64 * b as i64);
        return if saturates { d_type.width().saturate(sum.into()) } else { sum as u64 };
    };
    // Each term, and the bits after its point. Products are not normalised.
    let terms =
        terms.iter().map(|&(a, b)| (input.number(a).times(input.number(b)), 2 * input.fraction));
    let terms = terms.chain([(addend.number(c), addend.fraction)]);
    let (mut largest, mut special) = (None, None);
    for (term, fraction) in terms.clone() {
        match term {
            Number::Finite { digits: 0, .. } => {}
            Number::Finite { power, .. } => largest = largest.max(Some(power + fraction as i32)),
            _ => special = Some(special.map_or(term, |sum: Number| sum.plus(term, Rounding::Zero))),
        }
    }
    let unit = largest.unwrap_or(0) - SUM_BITS;
    let aligned = terms.map(|(term, _)| match term {
        Number::Finite { is_negative, digits, power } => {
            let shift = (power - unit).unsigned_abs();
            let magnitude = if power >= unit {
                digits.unbounded_shl(shift)
            } else {
                digits.unbounded_shr(shift)
            } as i128;
            if is_negative { -magnitude } else { magnitude }
        }
        _ => 0,
    });
    let sum: i128 = aligned.sum();
    let sum = special.unwrap_or(Number::Finite {
        is_negative: sum < 0,
        digits: sum.unsigned_abs(),
        power: unit,
    });
    let overflows = output.magnitude(output.round(sum.scaled(-1), Rounding::Zero))
        >= output.infinity() - (1 << output.fraction);
    let bits = output.round(
        sum,
        if output == Format::F32 && !overflows { Rounding::Zero } else { Rounding::NearestEven },
    );
    if output.magnitude(bits) == 0 { 0 } else { bits }
}

impl Multiply {
    /// One element of a lane's part of D, for the shapes `m16n8`.
    fn element(&self, [a, b, c]: &[Fragment; 3], lane: usize, index: usize) -> u64 {
        let (row, column, per) =
            (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2, a.per_register());
        let mut terms = [(0, 0); 32];
        for (k, term) in terms[..self.depth].iter_mut().enumerate() {
            let (half, thread, part) = (k / (4 * per), k / per % 4, k % per);
            let left = a.element(row % 8 * 4 + thread, (2 * half + row / 8) * per + part);
            *term = (left, b.element(column * 4 + thread, half * per + part));
        }
        dot(&terms[..self.depth], c.element(lane, index), self.types, self.saturates)
    }

    /// One element of a lane's part of D, for `m8n8k4`. Each group of four lanes, with the four
    /// that are 16 higher, computes a separate product. The H100 has no tensor core for this shape,
    /// and uses `f32` multiply-adds.
    fn small_element(
        &self,
        [a, b, c]: &[Fragment; 3],
        by_rows: [bool; 2],
        lane: usize,
        index: usize,
    ) -> u64 {
        let (row, column) = match self.types[0].bits {
            16 => (lane % 4 + lane / 16 * 4, index),
            _ => ((lane & 1) + (index & 2) + lane / 16 * 4, (index & 4) + (lane & 2) + (index & 1)),
        };
        let value = |fragment: &Fragment, (lane, index)| {
            fragment.ty.format().map_or(0.0, |it| it.to_f64(fragment.element(lane, index)) as f32)
        };
        // Where element `k` of a row of A, or of a column of B, is.
        let place = |line: usize, k: usize, is_whole: bool| {
            let first = (lane & 12) + line / 4 * 16;
            if is_whole { (first + line % 4, k) } else { (first + k, line % 4) }
        };
        let product = |sum, k| {
            value(a, place(row, k, by_rows[0]))
                .mul_add(value(b, place(column, k, !by_rows[1])), sum)
        };
        let addend = match (c.ty.bits, self.types[0].bits) {
            (16, 32) => value(c, place(row, column, true)),
            _ => value(c, (lane, index)),
        };
        // The ISA leaves the order open. These are the H100's.
        let sum = match self.types[0].bits {
            16 => (0..2).fold(-0.0, product) + addend + (2..4).fold(-0.0, product),
            _ => (0..4).fold(0.0, product) + addend,
        };
        self.types[0].format().map_or(0, |format| format.nearest(sum.into()))
    }
}

impl<'a> Machine<'_, 'a> {
    pub(super) fn matrix(&mut self, path: &Path<'a>, matrix: &Matrix) -> Outcome {
        let frame = &*path.frame;
        match matrix {
            Matrix::Transpose { to, from } => {
                self.warp.write(frame, *to, path.lanes, &transposed(self.warp.read(frame, *from)))
            }
            Matrix::Load { to, address, transposes } => {
                let mut addresses = [0; WARP];
                let request = self.request(
                    path,
                    address,
                    16,
                    AccessKind::Read,
                    Semantics::default(),
                    &mut addresses,
                );
                for (number, &to) in to.iter().enumerate() {
                    let mut bytes = [0; 4 * WARP];
                    for (lane, row) in (8 * number..).zip(bytes.chunks_mut(16)) {
                        self.read_element(path, &request, (lane, addresses[lane]), row)?;
                    }
                    let pairs = std::array::from_fn(|lane| {
                        u32::from_le_bytes(bytes.as_chunks().0[lane]).into()
                    });
                    self.warp.write(
                        frame,
                        to,
                        path.lanes,
                        &if *transposes { transposed(&pairs) } else { pairs },
                    );
                }
            }
            Matrix::Multiply(op) => {
                let fragments = [0, 1, 2].map(|n| Fragment {
                    registers: op.from[n]
                        .iter()
                        .map(|&source| *self.warp.read(frame, source))
                        .collect(),
                    ty: op.types[n + 1],
                });
                let (bits, per) = (op.types[0].bits, 32 / op.types[0].bits as usize);
                for (number, &to) in op.to.iter().enumerate() {
                    let values = std::array::from_fn(|lane| {
                        (number * per..(number + 1) * per).rfold(0, |high, index| {
                            high << bits
                                | match op.by_rows {
                                    Some(by_rows) => {
                                        op.small_element(&fragments, by_rows, lane, index)
                                    }
                                    None => op.element(&fragments, lane, index),
                                }
                        })
                    });
                    self.warp.write(frame, to, path.lanes, &values);
                }
            }
        }
        Ok(())
    }
}
