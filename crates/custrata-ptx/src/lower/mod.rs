//! From statements to operations, when a function first runs.
//!
//! Each lowering method consumes the modifiers that it understands, and returns `None` for a form
//! that it does not know. In that case, or if a modifier is left over, the statement becomes
//! [`Op::Unsupported`], so it is never run with another meaning.

mod bits;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod memory;
mod operands;
mod origins;
mod warp;

use std::collections::{HashMap, HashSet};

use crate::float::Rounding;
use crate::ir::{Code, Constant, Instruction, Lanes, Op, Predicate, Source, Type, Vector, WARP};
use crate::module::Module;
use crate::syntax::{Function, Operand, Statement};

/// Registers, and as many predicates, that hold values within one statement.
const TEMPORARIES: u32 = 3;

struct Lowering<'a> {
    module: &'a Module,
    function: &'a Function,
    code: Code,
    constants: HashMap<Constant, u32>,
    /// Each branch table's index in the code, by its first label.
    tables: HashMap<u32, usize>,
    origins: Vec<u64>,
    /// The registers that hold the address of some `atom.cas`.
    swapped: HashSet<(u32, u64)>,
    statement: u32,
    guard: Predicate,
    /// The statement's modifiers that no method has consumed yet.
    modifiers: Vec<&'a str>,
    operands: &'a [Operand],
}

pub(crate) fn lower(module: &Module, function: &Function) -> Code {
    // After the temporaries comes the carry flag.
    let registers = function.registers.len() as u32 + TEMPORARIES + 1;
    let mut lowering = Lowering {
        module,
        function,
        code: Code { registers, predicates: function.predicates + TEMPORARIES, ..Code::default() },
        constants: HashMap::new(),
        tables: HashMap::new(),
        origins: origins::of_registers(function),
        swapped: memory::swapped_addresses(function),
        statement: 0,
        guard: Predicate::TRUE,
        modifiers: Vec::new(),
        operands: &[],
    };
    lowering.constant(0);
    let mut starts = Vec::new();
    for (index, statement) in function.statements.iter().enumerate() {
        let start = lowering.code.instructions.len();
        starts.push(start as u32);
        lowering.statement = index as u32;
        if lowering.statement(statement).is_none() || !lowering.modifiers.is_empty() {
            lowering.code.instructions.truncate(start);
            lowering.guard = statement.guard;
            lowering.emit(Op::Unsupported);
        }
    }
    starts.push(lowering.code.instructions.len() as u32);
    lowering.guard = Predicate::TRUE;
    lowering.emit(Op::Return);

    let mut code = lowering.code;
    let branches =
        code.instructions.iter_mut().filter_map(|instruction| match &mut instruction.op {
            Op::Branch(target) => Some(target),
            _ => None,
        });
    for target in branches.chain(code.tables.iter_mut().flatten()) {
        *target = starts[*target as usize];
    }
    code
}

fn vector(function: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> Vector {
    Box::new(move |[a, b, c]: [&Lanes; 3], to: &mut Lanes| {
        for lane in 0..WARP {
            to[lane] = function(a[lane], b[lane], c[lane]);
        }
    })
}

impl<'a> Lowering<'a> {
    fn statement(&mut self, statement: &'a Statement) -> Option<()> {
        (self.guard, self.operands) = (statement.guard, &statement.operands);
        self.modifiers.clear();
        self.modifiers.extend(statement.opcode.split('.').skip(1));
        let name = statement.mnemonic();
        match name {
            "ld" | "ldu" => self.load(),
            "st" => self.store(),
            "atom" | "red" => self.atomic(name == "atom"),
            "cvta" | "isspacep" => self.address_space(name == "cvta"),
            "cp" => self.copy_async(),
            "fence" | "membar" => self.fence(),
            "tex" => self.texture(),
            "suld" | "sust" => self.surface(name == "suld"),
            "mov" => self.copy(),
            "cvt" => self.convert(),
            "setp" => self.set_predicate(),
            "set" => self.set(),
            "selp" | "slct" => self.select(name == "slct"),
            "testp" => self.classify(),
            "bar" | "barrier" => self.barrier(name == "bar"),
            "shfl" | "vote" | "match" | "redux" => self.collective(name),
            "ldmatrix" | "movmatrix" => self.move_matrix(name == "ldmatrix"),
            "mma" => self.multiply_matrices(),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "brkpt" | "activemask"
            | "griddepcontrol" | "nanosleep" | "prefetch" | "prefetchu" | "pmevent"
            | "applypriority" | "createpolicy" => self.control(name),
            "dp2a" | "dp4a" => self.dot_product(name == "dp2a"),
            "and" | "or" | "xor" | "not" | "cnot" | "shl" | "shr" | "shf" | "popc" | "clz"
            | "brev" | "bfind" | "bfe" | "bfi" | "bmsk" | "szext" | "fns" | "lop3" | "prmt" => {
                self.bits(name)
            }
            _ if name.starts_with('v') => self.video(name),
            _ => match self.ty()? {
                ty if ty.is_integer() => self.integer(name, ty),
                ty => self.float(name, ty),
            },
        }
    }

    fn emit(&mut self, op: Op) -> Option<()> {
        self.code.instructions.push(Instruction {
            guard: self.guard,
            statement: self.statement,
            op,
        });
        Some(())
    }

    /// Takes a modifier, if it is there.
    fn flag(&mut self, name: &str) -> bool {
        self.choice(&[(name, ())]).is_some()
    }

    fn require(&mut self, name: &str) -> Option<()> {
        self.choice(&[(name, ())])
    }

    /// Takes the first modifier that `meaning` knows.
    fn take<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (index, value) = modifiers.find_map(|(index, name)| Some((index, meaning(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take(|name| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1))
    }

    /// Takes the first modifier that is one of these words.
    fn word(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take(|name| words.contains(&name).then_some(name))
    }

    fn ty(&mut self) -> Option<Type> {
        self.take(Type::named).filter(|ty| ty.bits <= 64)
    }

    fn rounding(&mut self) -> Option<Rounding> {
        use Rounding::{Down, NearestEven, Up, Zero};
        self.choice(&[("rn", NearestEven), ("rz", Zero), ("rm", Down), ("rp", Up)])
    }

    /// The destination and the sources of `op d, a, b...`, which has exactly `count` sources.
    fn plain_operands<const N: usize>(
        &mut self,
        ty: Type,
        count: usize,
    ) -> Option<(u32, [Source; N])> {
        let (to, operands) = self.operands.split_first().filter(|(_, rest)| rest.len() == count)?;
        let mut from = [Source::ZERO; N];
        for (source, operand) in from.iter_mut().zip(operands) {
            *source = self.source(operand, ty)?;
        }
        Some((self.target(to)?, from))
    }

    /// Emits a cheap function of `count` sources, whose literals have this type.
    fn vector(
        &mut self,
        ty: Type,
        count: usize,
        function: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let (to, from) = self.plain_operands(ty, count)?;
        self.emit(Op::Vector { to, from, function: vector(function) })
    }

    /// Emits a costly or rare function.
    fn scalar(
        &mut self,
        ty: Type,
        count: usize,
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let (to, from) = self.plain_operands(ty, count)?;
        self.emit(Op::Scalar { to, from, function: Box::new(function) })
    }

    fn emit_copy(&mut self, to: u32, from: Source) -> Option<()> {
        let from = [from, Source::ZERO, Source::ZERO];
        self.emit(Op::Vector { to, from, function: vector(|a, _, _| a) })
    }

    /// A temporary register. Number 0 takes what is written to `_`.
    fn temporary(&self, number: u32) -> u32 {
        self.function.registers.len() as u32 + number
    }

    fn temporary_predicate(&self, number: u32) -> u32 {
        self.function.predicates + number
    }

    fn carry(&self) -> u32 {
        self.temporary(TEMPORARIES)
    }
}
