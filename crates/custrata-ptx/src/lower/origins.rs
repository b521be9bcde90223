//! Which kernel parameters each register is computed from.
//!
//! Buffers from a pool can be adjacent, so an address alone does not show an overrun from one into
//! the next. An address that is computed from a single pointer parameter must stay in that
//! parameter's buffer. This is a flow-insensitive taint analysis over the registers.

use super::operands::{base_and_offset, elements};
use crate::syntax::{Function, Operand};

/// Bit `n` stands for the 8 bytes of parameters at offset `8 * n`, and the last for any other pointer.
const ELSEWHERE: u64 = 1 << 63;

pub(super) fn of_registers(function: &Function) -> Vec<u64> {
    let registers = function.registers.len();
    // Statements are nodes too, after the registers, which keeps the edges linear in the operands.
    let mut origins = vec![0; registers + function.statements.len()];
    if !function.is_kernel {
        return origins;
    }
    let mut users = vec![Vec::new(); origins.len()];
    for (node, statement) in (registers..).zip(&function.statements) {
        let Some((to, from)) = statement.operands.split_first() else { continue };
        let is_wide = |index: u32| function.registers[index as usize] == 64;
        if let Some((base, offset)) = from.first().and_then(base_and_offset) {
            for (position, element) in (0..).zip(elements(to)) {
                let &Operand::Register(index) = element else { continue };
                origins[index as usize] |= match *base {
                    _ if !is_wide(index) => 0,
                    Operand::Parameter(start) if statement.opcode.ends_with("64") => {
                        1 << (offset.saturating_add(start.into()) / 8 + position).min(63)
                    }
                    _ => ELSEWHERE,
                };
            }
            continue;
        }
        // A value that is multiplied or shifted is an index, even if it was loaded from memory.
        let kept =
            if matches!(statement.mnemonic(), "mul" | "shl") { !ELSEWHERE } else { u64::MAX };
        if !matches!(to, Operand::Address(_)) {
            to.for_each_leaf(&mut |leaf| {
                if let Operand::Register(index) = *leaf {
                    users[node].push((index as usize, kept));
                }
            });
        }
        for operand in from {
            operand.for_each_leaf(&mut |leaf| match *leaf {
                Operand::Register(index) => users[index as usize].push((node, u64::MAX)),
                Operand::Symbol(_) | Operand::Frame { .. } | Operand::Parameter(_) => {
                    origins[node] |= ELSEWHERE
                }
                _ => {}
            });
        }
    }
    let mut worklist: Vec<_> = (0..origins.len()).filter(|&node| origins[node] != 0).collect();
    while let Some(node) = worklist.pop() {
        for &(user, kept) in &users[node] {
            let added = origins[node] & kept & !origins[user];
            if added != 0 {
                origins[user] |= added;
                worklist.push(user);
            }
        }
    }
    origins
}
