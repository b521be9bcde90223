//! Branches, calls, and instructions that change nothing here.

use super::Lowering;
use super::operands::elements;
use crate::ir::{Argument, Call, Constant, Op, Type};
use crate::syntax::{Label, Operand, Slot};

impl<'a> Lowering<'a> {
    pub(super) fn control(&mut self, name: &str) -> Option<()> {
        self.flag("uni");
        match (name, self.operands) {
            ("bra", &[Operand::Label(label)]) => self.emit(Op::Branch(self.branch_target(label)?)),
            ("brx", [index, Operand::Label(label)]) => {
                self.require("idx")?;
                let (table, index) = (self.table(*label)?, self.source(index, Type::B32)?);
                self.emit(Op::BranchByIndex { index, table })
            }
            ("call", _) => self.call(),
            ("ret", []) => self.emit(Op::Return),
            ("exit", []) => self.emit(Op::Exit),
            ("trap" | "brkpt", []) => self.emit(Op::Trap),
            ("activemask", [to]) => self.ty().and(self.emit(Op::ActiveMask(self.target(to)?))),
            ("griddepcontrol", []) if self.flag("wait") => self.emit(Op::WaitForPrevious),
            ("griddepcontrol", []) => self.require("launch_dependents"),
            // Hints, which have no effect on any value.
            (
                "nanosleep" | "prefetch" | "prefetchu" | "pmevent" | "applypriority"
                | "createpolicy",
                _,
            ) => {
                self.modifiers.clear();
                Some(())
            }
            _ => None,
        }
    }

    fn label(&self, label: u32) -> &'a Label {
        match &self.function.labels[label as usize] {
            Label::Same(first) => &self.function.labels[*first as usize],
            label => label,
        }
    }

    /// The index of a branch table, which is built only once however often it is named.
    fn table(&mut self, label: u32) -> Option<usize> {
        let Label::Table(labels) = self.label(label) else { return None };
        let name = *labels.first()?;
        if !self.tables.contains_key(&name) {
            let targets =
                labels.iter().map(|&label| self.branch_target(label)).collect::<Option<_>>()?;
            self.tables.insert(name, self.code.tables.len());
            self.code.tables.push(targets);
        }
        self.tables.get(&name).copied()
    }

    /// A statement's index, which becomes an instruction's at the end of lowering.
    fn branch_target(&self, label: u32) -> Option<u32> {
        if let Label::Statement(index) = self.label(label) { Some(*index) } else { None }
    }

    /// `call [(results),] function[, (arguments)][, prototype]`
    fn call(&mut self) -> Option<()> {
        let (results, function, rest) = match self.operands {
            [Operand::List(results), function, rest @ ..] => (&results[..], function, rest),
            [function, rest @ ..] => (&[][..], function, rest),
            [] => return None,
        };
        let arguments =
            rest.first().filter(|it| matches!(it, Operand::List(_))).map_or(&[][..], elements);
        let (arguments, results) = (self.arguments(arguments)?, self.arguments(results)?);
        let function = self.source(function, Type::B64)?;
        self.emit(Op::Call(Box::new(Call { function, arguments, results })))
    }

    fn arguments(&mut self, operands: &[Operand]) -> Option<Vec<Argument>> {
        let argument = |operand: &Operand| match *operand {
            Operand::Frame { offset, bytes } => {
                Some(Argument::Slot(Slot::Memory { offset, bytes }))
            }
            Operand::Literal(value) => {
                Some(Argument::Constant(self.intern(Constant::Value(Type::B64.bits_of(value)))))
            }
            _ => self.target(operand).map(|register| Argument::Slot(Slot::Register(register))),
        };
        operands.iter().map(argument).collect()
    }
}
