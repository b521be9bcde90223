//! The top level of a module: its header, variables and the heads of functions.

use std::collections::HashMap;
use std::sync::Arc;

use super::body::Body;
use super::lexer::{Lexer, is_name};
use super::{Function, Parsed, Symbol};
use crate::ir::{Space, Type};
use crate::module::{Module, Relocation, Variable};

/// Keeps every size and offset far from overflow.
const LARGEST_VARIABLE: usize = 1 << 40;

pub(super) struct Parser<'a> {
    pub(super) lexer: Lexer<'a>,
    pub(super) module: Module,
    /// Indices into the module's symbols.
    pub(super) globals: HashMap<&'a str, usize>,
    files: HashMap<u32, String>,
}

/// What comes before the names in a declaration.
#[derive(Clone, Copy)]
pub(super) struct Element {
    pub(super) ty: Type,
    /// 2 or 4 for a vector.
    pub(super) lanes: usize,
    pub(super) alignment: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Linkage {
    pub(super) is_extern: bool,
    pub(super) is_visible: bool,
}

pub(crate) fn parse(text: &str) -> Parsed<Module> {
    let (lexer, module) = (Lexer::new(text), Module::default());
    let mut parser = Parser { lexer, module, globals: HashMap::new(), files: HashMap::new() };
    parser.header()?;
    while !parser.lexer.token.is_empty() {
        parser.item()?;
    }
    let files = Arc::new(parser.files);
    parser.module.functions.iter_mut().for_each(|function| function.files = files.clone());
    parser.module.functions.shrink_to_fit();
    parser.module.variables.shrink_to_fit();
    Ok(parser.module)
}

impl<'a> Parser<'a> {
    fn header(&mut self) -> Parsed {
        let lexer = &mut self.lexer;
        lexer.expect(".version")?;
        let version = lexer.token.split_once('.');
        let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        self.module.version = version.ok_or_else(|| lexer.expected("a version, such as 8.0"))?;
        lexer.next();
        lexer.expect(".target")?;
        loop {
            let name = lexer.name()?;
            if let Some(digits) = name.strip_prefix("sm_").or(name.strip_prefix("compute_")) {
                self.module.target = digits.trim_end_matches(['a', 'f']).parse().unwrap_or(0);
            }
            if !lexer.eat(",") {
                break;
            }
        }
        if self.module.target == 0 {
            return Err(lexer.error("`.target` needs an architecture, such as sm_70"));
        }
        if lexer.eat(".address_size") {
            lexer.expect("64")?;
        }
        Ok(())
    }

    pub(super) fn linkage(&mut self) -> Linkage {
        let is_extern = self.lexer.eat(".extern");
        let is_visible = [".visible", ".weak", ".common"].iter().any(|word| self.lexer.eat(word));
        Linkage { is_extern, is_visible }
    }

    fn item(&mut self) -> Parsed {
        let linkage = self.linkage();
        match self.lexer.token {
            ".entry" | ".func" => self.function(linkage),
            ".global" | ".const" | ".shared" => self
                .variables(linkage)?
                .into_iter()
                .try_for_each(|(name, symbol)| self.define(name, symbol)),
            ".file" => self.file(),
            ".section" => self.lexer.skip_past("}"),
            ".pragma" => self.lexer.skip_past(";"),
            ".alias" => {
                self.lexer.next();
                let alias = self.global()?;
                self.lexer.expect(",")?;
                let target = self.global()?;
                self.module.symbols[alias] = self.module.symbols[target];
                self.lexer.expect(";")
            }
            _ => Err(self.lexer.expected("a function or a variable")),
        }
    }

    pub(super) fn file(&mut self) -> Parsed {
        self.lexer.next();
        let number = self.lexer.count()?;
        let name = self.lexer.token.strip_prefix('"').and_then(|name| name.strip_suffix('"'));
        self.files.insert(number, name.ok_or_else(|| self.lexer.expected("a file's name"))?.into());
        self.lexer.next();
        while self.lexer.eat(",") {
            self.lexer.integer_expression()?;
        }
        Ok(())
    }

    fn global(&mut self) -> Parsed<usize> {
        let name = self.lexer.name()?;
        let symbol = self.globals.get(name).copied();
        symbol.ok_or_else(|| self.lexer.error(format!("unknown symbol `{name}`")))
    }

    /// Gives a variable its name, which an `.extern` declaration may have had first.
    fn define(&mut self, name: &'a str, symbol: usize) -> Parsed {
        let Some(&earlier) = self.globals.get(name) else {
            self.globals.insert(name, symbol);
            return Ok(());
        };
        let Module { symbols, variables, .. } = &mut self.module;
        match (symbols[earlier], symbols[symbol]) {
            (Symbol::Variable(old), new) if variables[old].is_extern => symbols[earlier] = new,
            (Symbol::Variable(_), Symbol::Variable(new)) if variables[new].is_extern => {}
            _ => return Err(self.lexer.error(format!("`{name}` is defined twice"))),
        }
        Ok(())
    }

    /// Reads `[.align N] [.v4] .TYPE`, and what a pointer parameter says of its target.
    pub(super) fn element(&mut self) -> Parsed<Element> {
        let (mut ty, mut lanes, mut alignment, mut is_pointer) = (None, 1, 1, false);
        while self.lexer.token.starts_with('.') {
            match self.lexer.next() {
                ".align" if is_pointer => _ = self.lexer.count()?,
                ".align" => alignment = self.lexer.count()? as usize,
                ".attribute" => self.lexer.skip_past(")")?,
                ".v2" => lanes = 2,
                ".v4" => lanes = 4,
                ".ptr" => is_pointer = true,
                ".global" | ".const" | ".shared" | ".local" if is_pointer => {}
                ".texref" | ".surfref" | ".samplerref" => ty = Some(Type::B64),
                word if let Some(named) = Type::named(&word[1..]) => ty = Some(named),
                word => return Err(self.lexer.error(format!("unknown type `{word:.40}`"))),
            }
        }
        if !alignment.is_power_of_two() {
            return Err(self.lexer.error("an alignment must be a power of two"));
        }
        let ty = ty.ok_or_else(|| self.lexer.expected("a type"))?;
        Ok(Element { ty, lanes, alignment: alignment.max(ty.bytes() * lanes) })
    }

    /// Reads `[N][M]`. Gives the bytes of the whole, of a row and so on down to one scalar. The
    /// first is 0 for `[]`.
    pub(super) fn strides(&mut self, element: Element) -> Parsed<Vec<usize>> {
        let mut extents = Vec::new();
        while self.lexer.eat("[") {
            let is_open = self.lexer.token == "]";
            extents.push(if is_open { 0 } else { self.lexer.integer_expression()? as usize });
            self.lexer.expect("]")?;
        }
        extents.extend((element.lanes > 1).then_some(element.lanes));
        let mut strides = vec![element.ty.bytes()];
        for extent in extents.into_iter().rev() {
            let bytes = extent.saturating_mul(strides[strides.len() - 1]);
            if bytes > LARGEST_VARIABLE {
                return Err(self.lexer.error("the array is too large"));
            }
            strides.push(bytes);
        }
        strides.reverse();
        Ok(strides)
    }

    /// Reads a declaration in global, constant or shared memory. Gives the names and their symbols.
    pub(super) fn variables(&mut self, linkage: Linkage) -> Parsed<Vec<(&'a str, usize)>> {
        let space = match self.lexer.next() {
            ".global" => Space::Global,
            ".const" => Space::Constant,
            _ => Space::Shared,
        };
        let (element, mut declared) = (self.element()?, Vec::new());
        loop {
            let (name, strides) = (self.lexer.name()?, self.strides(element)?);
            let mut variable = Variable {
                name: name.into(),
                space,
                bytes: strides[0],
                alignment: element.alignment,
                is_extern: linkage.is_extern,
                is_visible: linkage.is_visible,
                initial: Vec::new(),
                relocations: Vec::new(),
            };
            let symbol = self.module.symbols.len();
            if space != Space::Shared && self.lexer.eat("=") {
                let end = self.initialiser(&mut variable, symbol, element.ty, &strides, 0)?;
                variable.bytes = variable.bytes.max(end);
            }
            declared.push((name, symbol));
            self.module.symbols.push(Symbol::Variable(self.module.variables.len()));
            self.module.variables.push(variable);
            if !self.lexer.eat(",") {
                return self.lexer.expect(";").map(|()| declared);
            }
        }
    }

    /// Reads the value of what lies at `offset`, and gives where that ends.
    fn initialiser(
        &mut self,
        variable: &mut Variable,
        own_symbol: usize,
        ty: Type,
        strides: &[usize],
        mut offset: usize,
    ) -> Parsed<usize> {
        if strides.len() > 1 {
            let end = offset + if strides[0] == 0 { LARGEST_VARIABLE } else { strides[0] };
            self.lexer.expect("{")?;
            self.lexer.descend()?;
            while !self.lexer.eat("}") {
                if offset + strides[1] > end || strides[1] == 0 {
                    return Err(self.lexer.error("the array has too many values"));
                }
                self.initialiser(variable, own_symbol, ty, &strides[1..], offset)?;
                offset += strides[1];
                if self.lexer.token != "}" {
                    self.lexer.expect(",")?;
                }
            }
            self.lexer.ascend();
            return Ok(offset);
        }
        let bytes = ty.bytes();
        // `0xff00(name)` is one byte of an address.
        let is_masked = self.lexer.token.starts_with("0") && self.lexer.second() == "(";
        if !is_masked && !is_name(self.lexer.token) {
            let value = ty.bits_of(self.lexer.expression()?);
            let value = u128::from(value).to_le_bytes().into_iter().take(bytes);
            match variable.initial.last_mut() {
                Some((start, run)) if *start + run.len() == offset => run.extend(value),
                _ => variable.initial.push((offset, value.collect())),
            }
            return Ok(offset + bytes);
        }
        let mut shift = 0;
        if is_masked {
            shift = self.lexer.integer_expression()?.trailing_zeros() % 64;
            self.lexer.expect("(")?;
        }
        let is_generic =
            self.lexer.second() == "(" && self.lexer.eat("generic") && self.lexer.eat("(");
        let symbol = if self.lexer.eat(&variable.name) { own_symbol } else { self.global()? };
        if is_generic {
            self.lexer.expect(")")?;
        }
        let has_addend = matches!(self.lexer.token, "+" | "-");
        let addend = if has_addend { self.lexer.integer_expression()? } else { 0 };
        if is_masked {
            self.lexer.expect(")")?;
        }
        variable.relocations.push(Relocation { offset, bytes, symbol, addend, shift });
        Ok(offset + bytes)
    }

    fn function(&mut self, linkage: Linkage) -> Parsed {
        let is_kernel = self.lexer.next() == ".entry";
        if self.lexer.eat(".attribute") {
            self.lexer.skip_past(")")?;
            self.lexer.eat(")");
        }
        let is_visible = linkage.is_visible;
        let function = Function { is_kernel, is_visible, predicates: 1, ..Function::default() };
        let mut body = Body::new(self, function);
        if !is_kernel {
            body.function.results = body.parameters()?;
        }
        let name = body.parser.lexer.name()?;
        body.function.name = name.into();
        body.function.parameters = body.parameters()?;
        let index = body.parser.declare_function(name, is_kernel)?;
        body.parser.tuning(&mut body.function)?;
        if body.parser.lexer.eat(";") {
            return Ok(());
        }
        if body.parser.module.functions[index].is_defined {
            return Err(body.parser.lexer.error(format!("`{name}` is defined twice")));
        }
        self.module.functions[index] = body.finish()?;
        Ok(())
    }

    /// The index of a function, which may have been declared before.
    fn declare_function(&mut self, name: &'a str, is_kernel: bool) -> Parsed<usize> {
        let Module { symbols, functions, .. } = &mut self.module;
        let symbol = *self.globals.entry(name).or_insert_with(|| {
            symbols.push(Symbol::Function(functions.len()));
            functions.push(Function { name: name.into(), is_kernel, ..Function::default() });
            symbols.len() - 1
        });
        match symbols[symbol] {
            Symbol::Function(index) if functions[index].is_kernel == is_kernel => Ok(index),
            _ => Err(self.lexer.error(format!("`{name}` was declared as something else"))),
        }
    }

    /// Reads the directives between a function's parameters and its body.
    fn tuning(&mut self, function: &mut Function) -> Parsed {
        while self.lexer.token.starts_with('.') {
            match self.lexer.next() {
                ".maxntid" | ".reqntid" => function.max_block = Some(self.extents()?),
                ".reqnctapercluster" => function.cluster = Some(self.extents()?),
                ".explicitcluster" => function.needs_cluster = true,
                ".minnctapersm"
                | ".maxnctapersm"
                | ".maxnreg"
                | ".maxclusterrank"
                | ".abi_preserve"
                | ".abi_preserve_control" => _ = self.lexer.count()?,
                ".noreturn" | ".blocksareclusters" => {}
                ".pragma" => self.lexer.skip_past(";")?,
                word => return Err(self.lexer.error(format!("unknown directive `{word:.40}`"))),
            }
        }
        Ok(())
    }

    /// Reads `X[, Y[, Z]]`.
    fn extents(&mut self) -> Parsed<[u32; 3]> {
        let mut extents = [self.lexer.count()?, 1, 1];
        for extent in &mut extents[1..] {
            if self.lexer.eat(",") {
                *extent = self.lexer.count()?;
            }
        }
        Ok(extents)
    }
}
