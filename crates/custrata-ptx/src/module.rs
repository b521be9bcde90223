//! A parsed module: its kernels and variables, and linking.

use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::exec;
use crate::ir::{FUNCTION_WINDOW, Space};
use crate::syntax::{self, Function, ParseError, Slot, Symbol};
use crate::{Finding, Host, Launch};

/// The functions and variables of some PTX. The default has none.
#[derive(Default)]
pub struct Module {
    pub(crate) version: (u32, u32),
    pub(crate) target: u32,
    pub(crate) functions: Vec<Function>,
    pub(crate) variables: Vec<Variable>,
    /// What the names in instructions and initialisers stand for. Linking redirects them.
    pub(crate) symbols: Vec<Symbol>,
}

/// A variable in global, constant or shared memory.
#[derive(Clone, Debug)]
pub struct Variable {
    pub(crate) name: String,
    pub(crate) space: Space,
    pub(crate) bytes: usize,
    pub(crate) alignment: usize,
    pub(crate) is_extern: bool,
    pub(crate) is_visible: bool,
    /// Runs of first bytes, by offset. The rest are 0.
    pub(crate) initial: Vec<(usize, Vec<u8>)>,
    pub(crate) relocations: Vec<Relocation>,
}

/// An address, or one byte of it, in an initialiser.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Relocation {
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
    pub(crate) symbol: usize,
    pub(crate) addend: u64,
    pub(crate) shift: u32,
}

impl Variable {
    /// Its name in the PTX.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What its address must be a multiple of.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// Whether it is `__constant__`.
    pub fn is_constant(&self) -> bool {
        self.space == Space::Constant
    }

    /// Whether the host gives it memory: it is defined here, and is not shared.
    pub fn is_in_device_memory(&self) -> bool {
        self.space != Space::Shared && !self.is_extern
    }
}

impl Module {
    /// Reads PTX, in time and memory linear in its size. It refuses bad syntax, unknown opcodes and
    /// undeclared names. Modifiers and operand types are checked when an instruction first runs.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        syntax::parse(text)
    }

    /// Joins modules, so that each one's `.extern` names refer to the others' visible definitions.
    pub fn link(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut whole = Self::default();
        for mut part in parts {
            if whole.symbols.is_empty() {
                whole = Self {
                    version: whole.version.max(part.version),
                    target: whole.target.max(part.target),
                    ..part
                };
                continue;
            }
            let first_symbol = whole.symbols.len();
            part.functions.iter_mut().for_each(|function| function.move_symbols(first_symbol));
            let relocations = part.variables.iter_mut().flat_map(|it| &mut it.relocations);
            relocations.for_each(|relocation| relocation.symbol += first_symbol);
            whole.symbols.extend(part.symbols.iter().map(|symbol| match *symbol {
                Symbol::Function(index) => Symbol::Function(index + whole.functions.len()),
                Symbol::Variable(index) => Symbol::Variable(index + whole.variables.len()),
            }));
            whole.functions.append(&mut part.functions);
            whole.variables.append(&mut part.variables);
            whole.version = whole.version.max(part.version);
            whole.target = whole.target.max(part.target);
        }
        // The name, whether it is defined, and whether other modules see it.
        let describe = |symbol: Symbol| match symbol {
            Symbol::Function(index) => {
                let function = &whole.functions[index];
                (&function.name, function.is_defined, function.is_visible)
            }
            Symbol::Variable(index) => {
                let variable = &whole.variables[index];
                (&variable.name, !variable.is_extern, variable.is_visible)
            }
        };
        let mut definitions = HashMap::new();
        for &symbol in &whole.symbols {
            if let (name, true, true) = describe(symbol) {
                definitions.entry(name).or_insert(symbol);
            }
        }
        for symbol in &mut whole.symbols {
            if let (name, is_defined, is_visible) = describe(*symbol)
                && (is_visible || !is_defined)
            {
                *symbol = definitions.get(name).copied().unwrap_or(*symbol);
            }
        }
        whole
    }

    /// The major and minor version of PTX.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The 89 of `sm_89`.
    pub fn target(&self) -> u32 {
        self.target
    }

    /// The kernels that it defines.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel<'_>> {
        (0..self.functions.len()).filter_map(|index| self.kernel(index))
    }

    /// The kernel with this [`Kernel::index`].
    pub fn kernel(&self, index: usize) -> Option<Kernel<'_>> {
        let function = self.functions.get(index).filter(|it| it.is_kernel && it.is_defined)?;
        Some(Kernel { module: self, function, index })
    }

    /// All its variables.
    pub fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// The functions that its code refers to, and that it does not define.
    pub fn undefined_functions(&self) -> impl Iterator<Item = &str> {
        let symbols = self.functions.iter().flat_map(|function| &function.references);
        symbols.filter_map(|&symbol| match self.symbols[symbol] {
            Symbol::Function(index) if !self.functions[index].is_defined => {
                Some(self.functions[index].name.as_str())
            }
            _ => None,
        })
    }

    /// A variable's first value, as runs of bytes by offset; the rest is 0. `address_of` gives the
    /// addresses of the variables that it points to.
    pub fn initial_value<E>(
        &self,
        variable: &Variable,
        mut address_of: impl FnMut(usize) -> Result<u64, E>,
    ) -> Result<Vec<(usize, Vec<u8>)>, E> {
        let mut runs = variable.initial.clone();
        for &Relocation { offset, bytes, symbol, addend, shift } in &variable.relocations {
            let address = match self.symbols[symbol] {
                Symbol::Function(index) => FUNCTION_WINDOW + index as u64,
                Symbol::Variable(index) => address_of(index)?,
            };
            let value = address.wrapping_add(addend) >> shift;
            runs.push((offset, value.to_le_bytes().into_iter().take(bytes).collect()));
        }
        Ok(runs)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.kernels()).finish()
    }
}

/// A kernel of a [`Module`].
#[derive(Clone, Copy)]
pub struct Kernel<'a> {
    pub(crate) module: &'a Module,
    pub(crate) function: &'a Function,
    index: usize,
}

/// What a kernel and the functions that it may call have in common.
#[derive(Default)]
pub(crate) struct Footprint {
    /// Indices of variables, in the order of their declarations.
    pub(crate) shared: Vec<usize>,
    /// Whether anything but a barrier of the whole block orders its threads.
    pub(crate) has_partial_sync: bool,
}

impl<'a> Kernel<'a> {
    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.function.name
    }

    /// Finds it again with [`Module::kernel`].
    pub fn index(&self) -> usize {
        self.index
    }

    /// The offset and the size of each parameter.
    pub fn parameters(&self) -> Vec<(usize, usize)> {
        let place = |slot: &Slot| match *slot {
            Slot::Memory { offset, bytes } => Some((offset as usize, bytes as usize)),
            Slot::Register(_) => None,
        };
        self.function.parameters.iter().filter_map(place).collect()
    }

    /// From `__launch_bounds__`.
    pub fn max_threads(&self) -> Option<usize> {
        let extents = self.function.max_block?;
        Some(extents.into_iter().fold(1, |threads: usize, n| threads.saturating_mul(n as usize)))
    }

    /// From `__cluster_dims__`.
    pub fn cluster(&self) -> Option<[u32; 3]> {
        self.function.cluster
    }

    /// Whether it must be launched in clusters.
    pub fn needs_cluster(&self) -> bool {
        self.function.needs_cluster
    }

    /// The shared variables that it and its callees use. The first call walks its call graph.
    pub fn static_shared_bytes(&self) -> usize {
        let variables = self.footprint().shared.iter().map(|&index| &self.module.variables[index]);
        variables.filter(|variable| !variable.is_extern).fold(0, |end: usize, variable| {
            let start = end.checked_next_multiple_of(variable.alignment).unwrap_or(usize::MAX);
            start.saturating_add(variable.bytes)
        })
    }

    /// Runs the whole grid. An error is what stopped it; other findings go to [`Host::report`].
    pub fn run(&self, launch: &Launch<'_>, host: &mut dyn Host) -> Result<(), Finding> {
        exec::run(*self, launch, host)
    }

    pub(crate) fn footprint(&self) -> &'a Footprint {
        self.function.footprint.get_or_init(|| {
            let Module { functions, variables, symbols, .. } = self.module;
            let (mut footprint, mut has_indirect_call) = (Footprint::default(), false);
            let (mut seen, mut worklist) = (HashSet::new(), vec![Symbol::Function(self.index)]);
            while let Some(symbol) = worklist.pop() {
                match symbol {
                    _ if !seen.insert(symbol) => {}
                    Symbol::Variable(index) if variables[index].space == Space::Shared => {
                        footprint.shared.push(index);
                    }
                    Symbol::Function(index)
                        if index == self.index || !functions[index].is_kernel =>
                    {
                        let function = &functions[index];
                        worklist.extend(function.references.iter().map(|&symbol| symbols[symbol]));
                        footprint.has_partial_sync |= function.has_partial_sync();
                        if !has_indirect_call && function.has_indirect_call() {
                            has_indirect_call = true;
                            worklist.extend((0..functions.len()).map(Symbol::Function));
                        }
                    }
                    _ => {}
                }
            }
            footprint.shared.sort_unstable();
            footprint
        })
    }
}

impl fmt::Debug for Kernel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
