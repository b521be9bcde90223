//! What the executor runs: operations on registers that are a warp wide.
//!
//! A register has 64 bits in each lane. Those above its type's width are undefined, so each
//! operation drops them as it reads. A predicate is one bit for each lane.

use std::ops::Not;

use crate::float::{Format, Rounding};
use crate::syntax::{Literal, Slot};

pub(crate) const WARP: usize = 32;
pub(crate) type Lanes = [u64; WARP];

/// The top byte of a generic address says which space it is in. Global addresses lie below.
pub(crate) const WINDOW_MASK: u64 = 0xff << 56;
pub(crate) const SHARED_WINDOW: u64 = 0x7c << 56;
pub(crate) const LOCAL_WINDOW: u64 = 0x7d << 56;
pub(crate) const PARAMETER_WINDOW: u64 = 0x7e << 56;
pub(crate) const FUNCTION_WINDOW: u64 = 0x7f << 56;

/// The lanes in a mask, in order.
pub(crate) fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Predicate,
    Unsigned,
    Signed,
    /// One number, or as many as fit.
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub(crate) class: Class,
    pub(crate) bits: u32,
}

impl Type {
    pub(crate) const B32: Self = Self { class: Class::Unsigned, bits: 32 };
    pub(crate) const B64: Self = Self { class: Class::Unsigned, bits: 64 };
    pub(crate) const S32: Self = Self { class: Class::Signed, bits: 32 };
    pub(crate) const F32: Self = Self { class: Class::Float(Format::F32), bits: 32 };

    pub(crate) fn named(name: &str) -> Option<Self> {
        let (class, bits) = match name {
            "pred" => (Class::Predicate, 1),
            "f16" => (Class::Float(Format::F16), 16),
            "f16x2" => (Class::Float(Format::F16), 32),
            "bf16" => (Class::Float(Format::BF16), 16),
            "bf16x2" => (Class::Float(Format::BF16), 32),
            "e4m3x2" => (Class::Float(Format::E4M3), 16),
            "e5m2x2" => (Class::Float(Format::E5M2), 16),
            "tf32" => (Class::Float(Format::TF32), 32),
            "f32" => (Class::Float(Format::F32), 32),
            "f64" => (Class::Float(Format::F64), 64),
            "b128" => (Class::Unsigned, 128),
            _ => {
                let (letter, bits) = name.split_at_checked(1)?;
                let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
                match letter {
                    "b" | "u" => (Class::Unsigned, bits),
                    "s" => (Class::Signed, bits),
                    _ => return None,
                }
            }
        };
        Some(Self { class, bits })
    }

    pub(crate) fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub(crate) fn format(self) -> Option<Format> {
        if let Class::Float(format) = self.class { Some(format) } else { None }
    }

    pub(crate) fn is_pair(self) -> bool {
        self.format().is_some_and(|format| 2 * format.bits() == self.bits)
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.class, Class::Unsigned | Class::Signed)
    }

    pub(crate) fn width(self) -> Width {
        let sign = u64::from(self.class == Class::Signed) << (self.bits - 1);
        Width { mask: u64::MAX >> (64 - self.bits), sign }
    }

    /// A literal as a value of this type.
    pub(crate) fn bits_of(self, literal: Literal) -> u64 {
        match (literal, self.format()) {
            (Literal::Single(bits), Some(Format::F64)) => Format::F32.to_f64(bits.into()).to_bits(),
            (Literal::Single(bits), _) => bits.into(),
            (Literal::Double(bits), None) if self.bits == 32 => {
                Format::F32.nearest(f64::from_bits(bits))
            }
            (Literal::Double(bits), Some(format)) if format != Format::F64 => {
                format.round(Format::F64.number(bits), Rounding::NearestEven)
            }
            (Literal::Integer(bits) | Literal::Double(bits), _) => bits,
        }
    }
}

/// Reads an integer type from a register, without a branch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Width {
    pub(crate) mask: u64,
    /// 0 for an unsigned type.
    pub(crate) sign: u64,
}

impl Width {
    /// An unsigned key that sorts as the values do.
    #[inline(always)]
    pub(crate) fn rank(self, bits: u64) -> u64 {
        (bits & self.mask) ^ self.sign
    }

    #[inline(always)]
    pub(crate) fn extend(self, bits: u64) -> u64 {
        self.rank(bits).wrapping_sub(self.sign)
    }

    pub(crate) fn value(self, bits: u64) -> i128 {
        i128::from(self.rank(bits)) - i128::from(self.sign)
    }

    pub(crate) fn saturate(self, value: i128) -> u64 {
        value.clamp(-i128::from(self.sign), i128::from(self.mask - self.sign)) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Predicate {
    pub(crate) index: u32,
    /// All ones if it is negated.
    pub(crate) flip: u32,
}

impl Predicate {
    pub(crate) const TRUE: Self = Self::new(0);

    pub(crate) const fn new(index: u32) -> Self {
        Self { index, flip: 0 }
    }
}

impl Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        Self { flip: !self.flip, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Register(u32),
    /// An index into [`Code::constants`].
    Constant(u32),
}

impl Source {
    pub(crate) const ZERO: Self = Self::Constant(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Constant {
    Value(u64),
    /// The address of a variable, in its own space.
    Variable(usize),
}

/// A value that is put in a register when a function starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    ClusterBlocks(usize),
    Lane,
    /// Which of the lanes below, the lane itself and the lanes above are set.
    LaneMask([bool; 3]),
    Warp,
    Multiprocessor,
    Multiprocessors,
    DynamicSharedBytes,
    TotalSharedBytes,
    /// One half of the address of the workspace that a cooperative launch synchronises in.
    Workspace {
        shift: u32,
    },
    /// The local address of the function's frame.
    Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Constant,
    Shared,
    Local,
    /// A kernel's parameters have generic addresses, and a function's have local ones.
    Parameter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Block,
    Device,
}

/// An access's place in the memory model. The default is a weak access.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Semantics {
    pub(crate) scope: Option<Scope>,
    pub(crate) acquires: bool,
    pub(crate) releases: bool,
    /// Whether the access is an atomic read-modify-write.
    pub(crate) is_update: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub(crate) space: Space,
    pub(crate) base: Source,
    pub(crate) offset: u64,
    /// The bits of the sum that count.
    pub(crate) mask: u64,
    /// The parameters that it is computed from; see `lower::origins`.
    pub(crate) origins: u64,
}

pub(crate) type Scalar = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;
pub(crate) type Vector = Box<dyn Fn([&Lanes; 3], &mut Lanes) + Send + Sync>;
pub(crate) type Test = Box<dyn Fn(&Lanes, &Lanes) -> u32 + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exchange {
    /// `bar.warp.sync`, the only one that orders memory.
    Barrier,
    Up,
    Down,
    Butterfly,
    Index,
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny(u64),
    MatchAll(u64),
    Sum,
    Least {
        sign: u64,
    },
    Most {
        sign: u64,
    },
    And,
    Or,
    Xor,
}

/// An instruction that waits for the lanes in `members`.
pub(crate) struct Collective {
    pub(crate) kind: Exchange,
    pub(crate) to: u32,
    pub(crate) to_predicate: u32,
    pub(crate) from: [Source; 3],
    pub(crate) vote: Predicate,
    pub(crate) members: Source,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reduction {
    Count(u32),
    All(u32),
    Any(u32),
}

pub(crate) struct Barrier {
    pub(crate) id: Source,
    pub(crate) threads: Option<Source>,
    pub(crate) waits: bool,
    pub(crate) is_aligned: bool,
    pub(crate) reduction: Option<(Reduction, Predicate)>,
}

/// An instruction that the whole warp runs together.
pub(crate) enum Matrix {
    Load { to: Vec<u32>, address: Address, transposes: bool },
    Transpose { to: u32, from: Source },
    Multiply(Multiply),
}

/// `mma.sync`.
pub(crate) struct Multiply {
    /// The k of `m16n8k16`.
    pub(crate) depth: usize,
    /// For `m8n8k4`, whether A and B are laid out by rows.
    pub(crate) by_rows: Option<[bool; 2]>,
    /// The element types of D, A, B and C.
    pub(crate) types: [Type; 4],
    pub(crate) saturates: bool,
    pub(crate) to: Vec<u32>,
    pub(crate) from: [Vec<Source>; 3],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Slot(Slot),
    Constant(u32),
}

pub(crate) struct Call {
    pub(crate) function: Source,
    pub(crate) arguments: Vec<Argument>,
    pub(crate) results: Vec<Argument>,
}

pub(crate) struct Texture {
    pub(crate) to: Vec<u32>,
    pub(crate) handle: Source,
    pub(crate) at: Vec<(Source, Type)>,
    pub(crate) level: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Boundary {
    Trap,
    Clamp,
    Zero,
}

/// Finds the address of a surface's bytes, and whether they lie inside it.
pub(crate) struct Surface {
    pub(crate) to: u32,
    pub(crate) is_inside: u32,
    pub(crate) handle: Source,
    pub(crate) at: Vec<Source>,
    pub(crate) bytes: usize,
    pub(crate) boundary: Boundary,
}

pub(crate) enum Op {
    /// A cheap function, computed in every lane.
    Vector {
        to: u32,
        from: [Source; 3],
        function: Vector,
    },
    /// A costly function, computed in the active lanes.
    Scalar {
        to: u32,
        from: [Source; 4],
        function: Scalar,
    },
    Test {
        to: u32,
        from: [Source; 2],
        function: Test,
    },
    Logic {
        to: u32,
        from: [Predicate; 2],
        function: fn(u32, u32) -> u32,
    },
    Select {
        to: u32,
        from: [Source; 2],
        first_if: Predicate,
    },
    Load {
        to: Box<[u32]>,
        ty: Type,
        address: Address,
        semantics: Semantics,
    },
    Store {
        from: Box<[Source]>,
        ty: Type,
        address: Address,
        semantics: Semantics,
    },
    /// The function is given the old value, the operands, and 1 in shared memory. `red` has no `to`.
    Atomic {
        to: Option<u32>,
        from: [Source; 2],
        ty: Type,
        address: Address,
        semantics: Semantics,
        function: Scalar,
    },
    CopyAsync {
        addresses: Box<[Address; 2]>,
        bytes: usize,
        source_bytes: Source,
    },
    CommitCopies,
    /// Waits until at most this many groups are pending.
    WaitForCopies(u32),
    Fence(Scope),
    Branch(u32),
    /// `table` is an index into [`Code::tables`].
    BranchByIndex {
        index: Source,
        table: usize,
    },
    Call(Box<Call>),
    Return,
    Exit,
    Trap,
    Barrier(Barrier),
    Collective(Collective),
    Matrix(Box<Matrix>),
    ActiveMask(u32),
    Clock {
        to: u32,
        shift: u32,
    },
    Texture(Box<Texture>),
    Surface(Box<Surface>),
    WaitForPrevious,
    Unsupported,
}

pub(crate) struct Instruction {
    pub(crate) guard: Predicate,
    /// The index of the statement that it comes from.
    pub(crate) statement: u32,
    pub(crate) op: Op,
}

/// A lowered function. It ends in a `Return`.
#[derive(Default)]
pub(crate) struct Code {
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) constants: Vec<Constant>,
    pub(crate) specials: Vec<(u32, Special)>,
    pub(crate) tables: Vec<Vec<u32>>,
    pub(crate) registers: u32,
    pub(crate) predicates: u32,
}
