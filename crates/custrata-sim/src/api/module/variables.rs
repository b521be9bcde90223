//! A module's variables, which get memory when they are first used.

use std::collections::HashMap;
use std::sync::Arc;

use custrata_sys::CUresult;

use super::Module;
use crate::handles::RawHandle;
use crate::image::Code;
use crate::memory::RegionKind;
use crate::state::{State, Status};

const ALIGNMENT: usize = 256;

pub(super) struct VariableInfo<'a> {
    name: &'a str,
    pub(super) bytes: usize,
    alignment: usize,
    pub(super) is_constant: bool,
    index: usize,
}

/// The variable with this index. The PTX's variables are numbered first, and then the cubins'.
fn describe(code: &Code, index: usize) -> Option<VariableInfo<'_>> {
    let Some(variable) = code.ptx.variables().get(index) else {
        let it = code.variables.get(index - code.ptx.variables().len())?;
        return Some(VariableInfo {
            name: &it.name,
            bytes: it.bytes,
            alignment: 1,
            is_constant: it.is_constant,
            index,
        });
    };
    variable.is_in_device_memory().then(|| VariableInfo {
        name: variable.name(),
        bytes: variable.bytes(),
        alignment: variable.alignment(),
        is_constant: variable.is_constant(),
        index,
    })
}

pub(super) fn all(code: &Code) -> impl DoubleEndedIterator<Item = VariableInfo<'_>> {
    (0..code.ptx.variables().len() + code.variables.len()).filter_map(|index| describe(code, index))
}

/// Indices by name. Of several variables with the same name, the first wins, as in linking.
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
    pub(crate) fn global(&mut self, handle: RawHandle, name: &str) -> Status<(u64, usize)> {
        let module = self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        let variable = module.variables.get(name).and_then(|&index| describe(&module.code, index));
        let VariableInfo { index, bytes, .. } = variable.ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        Ok((self.variable(handle, index)?, bytes))
    }

    /// The address of a variable. The variables that its first value points to get memory too; on
    /// failure, none of them keeps any.
    pub(crate) fn variable(&mut self, handle: RawHandle, index: usize) -> Status<u64> {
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
        handle: RawHandle,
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
                    let variable = &code.variables[index - code.ptx.variables().len()];
                    if variable.holds_address {
                        return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
                    }
                    vec![(0, variable.initial.clone())]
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

    /// The address of a variable. If it had no memory yet, it is allocated and added to `placed`.
    fn place_variable(
        &mut self,
        handle: RawHandle,
        index: usize,
        placed: &mut Vec<(usize, u64)>,
    ) -> Status<u64> {
        let module = self.modules.get(handle).ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        if let Some(&address) = module.addresses.get(&index) {
            return Ok(address);
        }
        let VariableInfo { bytes, alignment, .. } =
            describe(&module.code, index).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        let &Module { context, device, loaded_at, .. } = module;
        // A real module allocates its variables when it is loaded. So a device that has filled up
        // since must not refuse them; only a device that is too small does.
        if bytes > self.devices[device].total_memory {
            return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        let physical = self.overcommitted_device_memory(device, bytes.max(1))?;
        let address = self.memory.take_addresses(physical.len, alignment.max(ALIGNMENT))?;
        self.add_region(address, RegionKind::Plain, Arc::new(physical), Some(context));
        self.memory.regions.entry(address).and_modify(|region| region.created_at = loaded_at);
        self.modules.get_mut(handle).map(|module| module.addresses.insert(index, address));
        placed.push((index, address));
        Ok(address)
    }
}
