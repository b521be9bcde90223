//! From text to statements whose names are resolved. What a statement means is left to `lower`.

mod body;
mod declarations;
mod expression;
mod lexer;
mod names;

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, OnceLock};

pub(crate) use self::declarations::parse;
use crate::ir::{Code, Predicate};
use crate::module::Footprint;

/// Why some text is not PTX.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: u32,
    problem: String,
}

type Parsed<T = ()> = Result<T, ParseError>;

/// An index into a module's functions or variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Symbol {
    Function(usize),
    Variable(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Literal {
    Integer(u64),
    /// The bits of an `f32`.
    Single(u32),
    /// The bits of an `f64`.
    Double(u64),
}

/// Where a parameter or a result lies: a kernel's in its parameter space, a function's in its frame.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    Memory { offset: u32, bytes: u32 },
    Register(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operand {
    Register(u32),
    Predicate(Predicate),
    Literal(Literal),
    /// A special register, or a selector on a register.
    Special(Box<str>),
    Symbol(usize),
    /// A `.local` or `.param` variable in the function's frame.
    Frame {
        offset: u32,
        bytes: u32,
    },
    /// A kernel's parameter, by offset.
    Parameter(u32),
    Label(u32),
    /// `_`
    Sink,
    /// `a + 4`
    Offset(Box<Self>, u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Self>),
    /// `a|b`
    Pair(Box<[Self; 2]>),
    /// `[a]` or `[texture, {x, y}]`
    Address(Vec<Self>),
}

impl Operand {
    /// Visits the operands that hold no others.
    pub(crate) fn for_each_leaf(&self, visit: &mut dyn FnMut(&Self)) {
        match self {
            Self::Offset(base, _) => base.for_each_leaf(visit),
            Self::Pair(pair) => pair.iter().for_each(|it| it.for_each_leaf(visit)),
            Self::List(all) | Self::Address(all) => {
                all.iter().for_each(|it| it.for_each_leaf(visit))
            }
            leaf => visit(leaf),
        }
    }
}

/// A file's number and a line, from `.loc`. Line 0 means none.
pub(crate) type SourceLocation = (u32, u32);

#[derive(Debug)]
pub(crate) struct Statement {
    pub(crate) guard: Predicate,
    /// With its modifiers.
    pub(crate) opcode: Box<str>,
    pub(crate) operands: Vec<Operand>,
    pub(crate) line: u32,
    pub(crate) location: SourceLocation,
    /// The outermost call that it was inlined at.
    pub(crate) inlined_at: SourceLocation,
}

impl Statement {
    pub(crate) fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Label {
    /// The index of the statement that follows.
    Statement(u32),
    /// The labels of `.branchtargets`.
    Table(Vec<u32>),
    /// Another use of the same name.
    Same(u32),
    /// A prototype, or a list of functions.
    Other,
}

#[derive(Default)]
pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) is_kernel: bool,
    pub(crate) is_defined: bool,
    pub(crate) is_visible: bool,
    pub(crate) parameters: Vec<Slot>,
    pub(crate) results: Vec<Slot>,
    pub(crate) max_block: Option<[u32; 3]>,
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) needs_cluster: bool,
    pub(crate) statements: Vec<Statement>,
    pub(crate) labels: Vec<Label>,
    /// The bits of each register that it uses.
    pub(crate) registers: Vec<u8>,
    /// The number of predicates, counting predicate 0, which is always true.
    pub(crate) predicates: u32,
    pub(crate) frame_bytes: u32,
    pub(crate) frame_alignment: u32,
    /// The symbols that it names, as indices into the module's.
    pub(crate) references: Vec<usize>,
    /// What linking has added to the symbols since the statements were read.
    pub(crate) first_symbol: usize,
    pub(crate) files: Arc<HashMap<u32, String>>,
    pub(crate) code: OnceLock<Box<Code>>,
    pub(crate) footprint: OnceLock<Footprint>,
}

impl Function {
    pub(crate) fn move_symbols(&mut self, by: usize) {
        self.first_symbol += by;
        self.references.iter_mut().for_each(|symbol| *symbol += by);
        drop((mem::take(&mut self.code), mem::take(&mut self.footprint)));
    }

    pub(crate) fn has_indirect_call(&self) -> bool {
        let mut calls = self.statements.iter().filter(|it| it.mnemonic() == "call");
        calls.any(|call| call.operands.iter().any(|it| matches!(it, Operand::Register(_))))
    }

    pub(crate) fn has_partial_sync(&self) -> bool {
        self.statements.iter().any(|statement| match statement.mnemonic() {
            "fence" | "membar" => true,
            "bar" | "barrier" => statement.opcode.contains(".warp") || statement.operands.len() > 1,
            _ => statement.opcode.contains(".acq") || statement.opcode.contains(".release"),
        })
    }

    /// Where a statement is, for a message.
    pub(crate) fn describe(&self, statement: &Statement) -> String {
        let source = |(file, line): SourceLocation| {
            self.files.get(&file).filter(|_| line > 0).map(|name| format!("{name}:{line}"))
        };
        let line = statement.line;
        match (source(statement.location), source(statement.inlined_at)) {
            (Some(inner), Some(outer)) => format!("PTX line {line} ({inner}, inlined at {outer})"),
            (Some(source), None) => format!("PTX line {line} ({source})"),
            _ => format!("PTX line {line}"),
        }
    }
}
