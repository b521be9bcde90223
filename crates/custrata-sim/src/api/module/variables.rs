//! A module's variables, which get memory when they are first used.

use std::collections::HashMap;
use std::sync::Arc;

use custrata_sys::CUresult;

use super::Module;
use crate::handles::Handle;
use crate::image::Code;
use crate::memory::Kind;
use crate::state::{State, Status};

const ALIGNMENT: usize = 256;

pub(super) struct Described<'a> {
    name: &'a str,
    pub(super) bytes: usize,
    alignment: usize,
    pub(super) is_constant: bool,
    index: usize,
}

/// Those of the PTX are numbered first, and then those of cubins.
fn describe(code: &Code, index: usize) -> Option<Described<'_>> {
    let Some(variable) = code.ptx.variables().get(index) else {
        let it = code.variables.get(index - code.ptx.variables().len())?;
        return Some(Described {
            name: &it.name,
            bytes: it.bytes,
            alignment: 1,
            is_constant: it.is_constant,
            index,
        });
    };
    variable.is_in_device_memory().then(|| Described {
        name: variable.name(),
        bytes: variable.bytes(),
        alignment: variable.alignment(),
        is_constant: variable.is_constant(),
        index,
    })
}

pub(super) fn all(code: &Code) -> impl DoubleEndedIterator<Item = Described<'_>> {
    (0..code.ptx.variables().len() + code.variables.len()).filter_map(|index| describe(code, index))
}

/// Of several with one name, linking chooses the first.
pub(super) fn by_name(code: &Code) -> HashMap<String, usize> {
    all(code).rev().map(|variable| (variable.name.into(), variable.index)).collect()
}

impl Module {
    pub(crate) fn has_variable_at(&self, base: u64) -> bool {
        self.addresses.values().any(|&address| address == base)
    }
}

impl State {
    /// The address and the size of a variable.
    pub(crate) fn global(&mut self, handle: Handle, name: &str) -> Status<(u64, usize)> {
        let module = self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        let variable = module.variables.get(name).and_then(|&index| describe(&module.code, index));
        let Described { index, bytes, .. } = variable.ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        Ok((self.variable(handle, index)?, bytes))
    }

    /// The address of a variable. Those that its first value points to get memory too, or none does.
    pub(crate) fn variable(&mut self, handle: Handle, index: usize) -> Status<u64> {
        let mut placed = Vec::new();
        let outcome = self.place_and_fill(handle, index, &mut placed);
        for (index, address) in placed.into_iter().filter(|_| outcome.is_err()) {
            self.modules.get_mut(handle).map(|module| module.addresses.remove(&index));
            self.memory.remove(address);
        }
        outcome
    }

    fn place_and_fill(
        &mut self,
        handle: Handle,
        index: usize,
        placed: &mut Vec<(usize, u64)>,
    ) -> Status<u64> {
        let code =
            self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?.code.clone();
        let (wanted, mut filled) = (self.place_variable(handle, index, placed)?, 0);
        while let Some(&(index, address)) = placed.get(filled) {
            let runs = match code.ptx.variables().get(index) {
                Some(variable) => code
                    .ptx
                    .initial_value(variable, |other| self.place_variable(handle, other, placed))?,
                None => {
                    vec![(0, code.variables[index - code.ptx.variables().len()].initial.clone())]
                }
            };
            let region = self.memory.regions.get_mut(&address);
            if let Some(physical) = region.and_then(|region| Arc::get_mut(&mut region.physical)) {
                physical.initialise(&runs);
            }
            filled += 1;
        }
        Ok(wanted)
    }

    /// Gives a variable memory, unless it has some, and then adds it to `placed`.
    fn place_variable(
        &mut self,
        handle: Handle,
        index: usize,
        placed: &mut Vec<(usize, u64)>,
    ) -> Status<u64> {
        let module = self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        if let Some(&address) = module.addresses.get(&index) {
            return Ok(address);
        }
        let Described { bytes, alignment, .. } =
            describe(&module.code, index).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        let &Module { context, device, loaded_at, .. } = module;
        // A real module has had this memory since it was loaded, so a full device cannot refuse it,
        // but one that is too small does.
        if bytes > self.devices[device].total_memory {
            return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        let physical = self.overdrawn_device_memory(device, bytes.max(1))?;
        let address = self.memory.take_addresses(physical.len, alignment.max(ALIGNMENT))?;
        self.add_region(address, Kind::Plain, Arc::new(physical), Some(context));
        self.memory.regions.entry(address).and_modify(|region| region.born_at = loaded_at);
        self.modules.get_mut(handle).map(|module| module.addresses.insert(index, address));
        placed.push((index, address));
        Ok(address)
    }
}
