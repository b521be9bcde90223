//! A function's parameters and statements, and the scopes of their names.

use std::collections::HashMap;

use super::declarations::{Element, Parser};
use super::lexer::is_name;
use super::names::{is_opcode, is_special_register};
use super::{Function, Label, Operand, ParseError, Parsed, Slot, SourceLocation, Statement};
use crate::ir::{Class, Predicate};

/// The driver's limit on a thread's local memory, which is also more than a kernel's parameters.
const LARGEST_FRAME: usize = 512 << 10;

#[derive(Default)]
struct NameScope<'a> {
    names: HashMap<&'a str, Operand>,
    /// Registers declared as `%r<N>`. Each gets its index when first used, so a huge `N` costs
    /// nothing.
    ranges: HashMap<&'a str, (u32, Element)>,
    labels: HashMap<&'a str, Label>,
    /// Each use of a name that can only be a label: the name, its index and the line.
    wanted: Vec<(&'a str, u32, u32)>,
}

pub(super) struct Body<'p, 'a> {
    pub(super) parser: &'p mut Parser<'a>,
    pub(super) function: Function,
    outer: Vec<NameScope<'a>>,
    scope: NameScope<'a>,
    /// Where the variables now in scope end in the frame.
    frame_end: usize,
    location: SourceLocation,
    inlined_at: SourceLocation,
    /// For a file, line and column, the outermost call at which that position was last inlined.
    callers: HashMap<[u32; 3], SourceLocation>,
}

impl<'p, 'a> Body<'p, 'a> {
    pub(super) fn new(parser: &'p mut Parser<'a>, function: Function) -> Self {
        Self {
            parser,
            function,
            outer: Vec::new(),
            scope: NameScope::default(),
            frame_end: 0,
            location: (0, 0),
            inlined_at: (0, 0),
            callers: HashMap::new(),
        }
    }

    /// Reads a list of parameters or results, if there is one.
    pub(super) fn parameters(&mut self) -> Parsed<Vec<Slot>> {
        let (mut slots, mut end) = (Vec::new(), 0);
        if !self.parser.lexer.eat("(") {
            return Ok(slots);
        }
        while !self.parser.lexer.eat(")") {
            if !slots.is_empty() {
                self.parser.lexer.expect(",")?;
            }
            let is_register = !self.function.is_kernel && self.parser.lexer.eat(".reg");
            if !is_register {
                self.parser.lexer.expect(".param")?;
            }
            let (element, name) = (self.parser.element()?, self.parser.lexer.name()?);
            let (slot, operand) = if is_register {
                let Operand::Register(index) = self.register(element) else {
                    return Err(self.parser.lexer.error("a parameter must be a number"));
                };
                (Slot::Register(index), Operand::Register(index))
            } else if self.function.is_kernel {
                let (offset, bytes) = self.place(element, end)?;
                end = (offset + bytes) as usize;
                (Slot::Memory { offset, bytes }, Operand::Parameter(offset))
            } else {
                let (offset, bytes) = self.place_in_frame(element)?;
                (Slot::Memory { offset, bytes }, Operand::Frame { offset, bytes })
            };
            slots.push(slot);
            self.declare(name, operand)?;
        }
        Ok(slots)
    }

    /// Reads the body.
    pub(super) fn finish(mut self) -> Parsed<Function> {
        self.block()?;
        if let Some(&(name, _, line)) = self.scope.wanted.first() {
            return Err(ParseError { line, problem: format!("unknown symbol `{name}`") });
        }
        self.function.is_defined = true;
        self.function.statements.shrink_to_fit();
        Ok(self.function)
    }

    /// Reads a variable's extents, and gives its offset after `end` and its size.
    fn place(&mut self, element: Element, end: usize) -> Parsed<(u32, u32)> {
        let (offset, bytes) =
            (end.next_multiple_of(element.alignment), self.parser.strides(element)?[0]);
        if offset + bytes > LARGEST_FRAME || element.alignment > LARGEST_FRAME {
            return Err(self.parser.lexer.error("parameters or local variables exceed 512 KiB"));
        }
        Ok((offset as u32, bytes as u32))
    }

    fn place_in_frame(&mut self, element: Element) -> Parsed<(u32, u32)> {
        let (offset, bytes) = self.place(element, self.frame_end)?;
        self.frame_end = (offset + bytes) as usize;
        let Function { frame_bytes, frame_alignment, .. } = &mut self.function;
        *frame_bytes = (offset + bytes).max(*frame_bytes);
        *frame_alignment = (element.alignment as u32).max(*frame_alignment);
        Ok((offset, bytes))
    }

    fn declare(&mut self, name: &'a str, operand: Operand) -> Parsed {
        match self.scope.names.insert(name, operand) {
            Some(_) => Err(self.parser.lexer.error(format!("`{name}` is declared twice"))),
            None => Ok(()),
        }
    }

    fn register(&mut self, element: Element) -> Operand {
        if element.lanes > 1 {
            let scalar = Element { lanes: 1, ..element };
            return Operand::List((0..element.lanes).map(|_| self.register(scalar)).collect());
        }
        if element.ty.class == Class::Predicate {
            self.function.predicates += 1;
            return Operand::Predicate(Predicate::new(self.function.predicates - 1));
        }
        self.function.registers.push(element.ty.bits as u8);
        Operand::Register(self.function.registers.len() as u32 - 1)
    }

    fn block(&mut self) -> Parsed {
        self.parser.lexer.expect("{")?;
        self.parser.lexer.descend()?;
        self.outer.push(std::mem::take(&mut self.scope));
        let frame_end = self.frame_end;
        while !self.parser.lexer.eat("}") {
            self.item()?;
        }
        let inner = std::mem::replace(&mut self.scope, self.outer.pop().unwrap_or_default());
        let mut resolved = HashMap::new();
        for (name, index, line) in inner.wanted {
            match (resolved.get(name), inner.labels.get(name)) {
                // A long table that is named often is not copied each time.
                (Some(&first), _) => self.function.labels[index as usize] = Label::Same(first),
                (None, Some(label)) => {
                    self.function.labels[index as usize] = label.clone();
                    resolved.insert(name, index);
                }
                (None, None) => self.scope.wanted.push((name, index, line)),
            }
        }
        self.frame_end = frame_end;
        self.parser.lexer.ascend();
        Ok(())
    }

    fn item(&mut self) -> Parsed {
        let linkage = self.parser.linkage();
        match self.parser.lexer.token {
            "{" => self.block(),
            ";" | ".pragma" => self.parser.lexer.skip_past(";"),
            ".reg" | ".local" | ".param" => self.locals(),
            ".global" | ".const" | ".shared" => {
                let mut declared = self.parser.variables(linkage)?.into_iter();
                declared.try_for_each(|(name, symbol)| self.declare(name, Operand::Symbol(symbol)))
            }
            ".loc" => self.location(),
            ".file" => self.parser.file(),
            token if is_name(token) && self.parser.lexer.second() == ":" => self.label(),
            _ => self.statement(),
        }
    }

    fn locals(&mut self) -> Parsed {
        let is_register = self.parser.lexer.next() == ".reg";
        let element = self.parser.element()?;
        loop {
            let name = self.parser.lexer.name()?;
            if !is_register {
                let (offset, bytes) = self.place_in_frame(element)?;
                self.declare(name, Operand::Frame { offset, bytes })?;
            } else if self.parser.lexer.eat("<") {
                self.scope.ranges.insert(name, (self.parser.lexer.count()?, element));
                self.parser.lexer.expect(">")?;
            } else {
                let register = self.register(element);
                self.declare(name, register)?;
            }
            if !self.parser.lexer.eat(",") {
                return self.parser.lexer.expect(";");
            }
        }
    }

    /// Reads `.loc FILE LINE COLUMN[, function_name LABEL, inlined_at FILE LINE COLUMN]`.
    fn location(&mut self) -> Parsed {
        let lexer = &mut self.parser.lexer;
        lexer.next();
        let here = [lexer.count()?, lexer.count()?, lexer.count()?];
        (self.location, self.inlined_at) = ((here[0], here[1]), (0, 0));
        if lexer.eat(",") {
            lexer.skip_past("inlined_at")?;
            let call = [lexer.count()?, lexer.count()?, lexer.count()?];
            self.inlined_at = self.callers.get(&call).copied().unwrap_or((call[0], call[1]));
            self.callers.insert(here, self.inlined_at);
        }
        Ok(())
    }

    fn label(&mut self) -> Parsed {
        let name = self.parser.lexer.next();
        self.parser.lexer.next();
        let label = match self.parser.lexer.token {
            ".callprototype" | ".calltargets" => {
                self.parser.lexer.skip_past(";").map(|()| Label::Other)?
            }
            ".branchtargets" => {
                let mut targets = Vec::new();
                while self.parser.lexer.next() != ";" {
                    let target = self.parser.lexer.name()?;
                    targets.push(self.want_label(target));
                    if !matches!(self.parser.lexer.token, "," | ";") {
                        return Err(self.parser.lexer.expected("`,` or `;`"));
                    }
                }
                Label::Table(targets)
            }
            _ => Label::Statement(self.function.statements.len() as u32),
        };
        match self.scope.labels.insert(name, label) {
            Some(_) => Err(self.parser.lexer.error(format!("the label `{name}` is defined twice"))),
            None => Ok(()),
        }
    }

    fn want_label(&mut self, name: &'a str) -> u32 {
        let index = self.function.labels.len() as u32;
        self.function.labels.push(Label::Other);
        self.scope.wanted.push((name, index, self.parser.lexer.line));
        index
    }

    fn statement(&mut self) -> Parsed {
        let line = self.parser.lexer.line;
        let mut guard = Predicate::TRUE;
        if self.parser.lexer.eat("@") {
            let Operand::Predicate(predicate) = self.named()? else {
                return Err(self.parser.lexer.error("a guard must be a declared predicate"));
            };
            guard = predicate;
        }
        let lexer = &mut self.parser.lexer;
        if !is_name(lexer.token) {
            return Err(lexer.expected("an instruction"));
        }
        if !lexer.token.split('.').next().is_some_and(is_opcode) {
            return Err(lexer.error(format!("unknown instruction `{:.40}`", lexer.token)));
        }
        let mut opcode = String::from(lexer.next());
        while lexer.token.starts_with('.') {
            opcode += lexer.next();
        }
        let operands = self.operands(";", opcode.starts_with("call"))?;
        let (opcode, location, inlined_at) = (opcode.into(), self.location, self.inlined_at);
        self.function.statements.push(Statement {
            guard,
            opcode,
            operands,
            line,
            location,
            inlined_at,
        });
        Ok(())
    }

    fn operands(&mut self, end: &str, is_call: bool) -> Parsed<Vec<Operand>> {
        self.parser.lexer.descend()?;
        let mut operands = Vec::new();
        while !self.parser.lexer.eat(end) {
            if !operands.is_empty() && !self.parser.lexer.eat(",") {
                return Err(self.parser.lexer.expected(&format!("`,` or `{end}`")));
            }
            let mut operand = self.operand(is_call)?;
            if self.parser.lexer.eat("|") {
                operand = Operand::Pair(Box::new([operand, self.named()?]));
            }
            operands.push(operand);
        }
        self.parser.lexer.ascend();
        operands.shrink_to_fit();
        Ok(operands)
    }

    fn operand(&mut self, is_call: bool) -> Parsed<Operand> {
        let lexer = &mut self.parser.lexer;
        if lexer.eat("{") {
            return self.operands("}", false).map(Operand::List);
        } else if lexer.eat("[") {
            return self.operands("]", false).map(Operand::Address);
        } else if is_call && lexer.eat("(") {
            return self.operands(")", false).map(Operand::List);
        } else if lexer.token == "-" && is_name(lexer.second()) {
            // Only `vmad` negates a register.
            lexer.next();
            return Ok(Operand::Special(lexer.next().into()));
        }
        let name = if lexer.token == "!" { lexer.second() } else { lexer.token };
        if !is_name(name) || name == "WARP_SZ" {
            return lexer.expression().map(Operand::Literal);
        }
        let base = self.named()?;
        match self.parser.lexer.token {
            "+" | "-" => Ok(Operand::Offset(base.into(), self.parser.lexer.integer_expression()?)),
            "[" => {
                // An element of an array, whose type we do not keep.
                self.parser.lexer.skip_past("]")?;
                Ok(Operand::Special(name.into()))
            }
            _ => Ok(base),
        }
    }

    /// Reads `[!]name[.x]`.
    fn named(&mut self) -> Parsed<Operand> {
        let is_negated = self.parser.lexer.eat("!");
        let word = self.parser.lexer.name()?;
        let (name, selector) = word.split_once('.').unwrap_or((word, ""));
        let component = ["xr", "yg", "zb", "wa"]
            .iter()
            .position(|it| selector.len() == 1 && it.contains(selector));
        Ok(match self.find(name) {
            Some(Operand::Predicate(predicate)) if is_negated => Operand::Predicate(!predicate),
            _ if is_negated => {
                return Err(self.parser.lexer.error("`!` needs a declared predicate"));
            }
            Some(Operand::List(ref vector))
                if let Some(it) = component.and_then(|n| vector.get(n)) =>
            {
                it.clone()
            }
            Some(_) if !selector.is_empty() => Operand::Special(word.into()),
            Some(Operand::Symbol(symbol)) => {
                self.function.references.push(symbol);
                Operand::Symbol(symbol)
            }
            Some(operand) => operand,
            None if name == "_" => Operand::Sink,
            None if is_special_register(name) => Operand::Special(word.into()),
            None => Operand::Label(self.want_label(word)),
        })
    }

    fn find(&mut self, name: &'a str) -> Option<Operand> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[prefix.len()..].parse::<u32>().ok();
        for depth in (0..=self.outer.len()).rev() {
            let scope = self.outer.get(depth).unwrap_or(&self.scope);
            if let Some(operand) = scope.names.get(name) {
                return Some(operand.clone());
            }
            if let Some((number, &(count, element))) = number.zip(scope.ranges.get(prefix))
                && number < count
            {
                let register = self.register(element);
                let scope = self.outer.get_mut(depth).unwrap_or(&mut self.scope);
                scope.names.insert(name, register.clone());
                return Some(register);
            }
        }
        self.parser.globals.get(name).map(|&symbol| Operand::Symbol(symbol))
    }
}
