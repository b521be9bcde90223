//! A module's `__device__` and `__constant__` variables.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use super::module::Variable;
use crate::core::tracking::{Block, Owner, Pending, Resource};
use crate::{Context, Error, ErrorKind, Module, Pod, Result, Slice, SliceMut, View, ViewMut};

/// A variable of a module, which copies and launches take as they take a buffer. It keeps the
/// module loaded.
///
/// A kernel reaches it by name, so a launch has to declare it: `Indirect(&global)` if the kernel
/// reads it, `Indirect(&mut global)` if it writes it.
pub struct Global<T> {
    resource: Arc<Resource>,
    _lease: Arc<()>,
    _elements: PhantomData<T>,
}

struct VariableOwner(Arc<Resource>);

// SAFETY: the memory lasts until the module is unloaded, which is made to wait for its uses.
unsafe impl Owner for VariableOwner {
    fn context(&self) -> &Context {
        self.0.context()
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        self.0.inherit(pending);
    }
}

impl Module {
    /// The `__device__` or `__constant__` variable with this name, as elements of `T`.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) while another handle to it lives, as each can write it.
    /// [`InvalidInput`](ErrorKind::InvalidInput) if its size or address does not suit `T`.
    pub fn global<T: Pod>(&self, name: &str) -> Result<Global<T>> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is loaded, the symbol is a C string, and the outputs are live locals.
        self.look_up("variable", name, |driver, symbol| unsafe {
            driver.cuModuleGetGlobal(&raw mut address, &raw mut bytes, self.as_raw(), symbol)
        })?;
        let (size, alignment) = (size_of::<T>(), align_of::<T>());
        if size == 0 || !bytes.is_multiple_of(size) || !address.is_multiple_of(alignment as u64) {
            let message = format!(
                "{name:?} has {bytes} bytes at {address:#x}, which are not whole elements of \
                 {size} bytes aligned to {alignment}; ask for the type that it is declared with"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut variables = self.0.variables.lock();
        let variable = variables.entry(address).or_insert_with(|| {
            let owner = Arc::new(VariableOwner(self.0.resource.clone()));
            let block = Block::new(address, bytes, 0);
            // SAFETY: the block is within the module, and work that uses it has to declare it.
            let resource = unsafe { Resource::new(owner, block, Pending::new()) };
            Variable { resource, lease: Weak::new() }
        });
        if variable.lease.strong_count() > 0 {
            let message = format!("{name:?} already has a handle; use that, or drop it first");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let lease = Arc::new(());
        variable.lease = Arc::downgrade(&lease);
        Ok(Global { resource: variable.resource.clone(), _lease: lease, _elements: PhantomData })
    }
}

impl<T: Pod> Global<T> {
    crate::view_methods!(T);
    crate::view_mut_methods!(T);

    fn elements(&self) -> usize {
        self.resource.block().bytes / size_of::<T>()
    }
}

impl<T: Pod> View for Global<T> {
    type Element = T;

    fn as_slice(&self) -> Slice<'_, T> {
        // SAFETY: the variable holds whole, aligned elements, and this is its only handle.
        unsafe { Slice::from_resource(&self.resource, 0, self.elements()) }
    }
}

impl<T: Pod> ViewMut for Global<T> {
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        // SAFETY: as in `as_slice`, and the handle is borrowed uniquely.
        unsafe { SliceMut::from_resource(&self.resource, 0, self.elements()) }
    }
}

impl<T> fmt::Debug for Global<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Global({:?})", self.resource)
    }
}
