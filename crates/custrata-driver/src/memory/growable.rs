//! Device buffers that grow without moving.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, mem};

use super::buffer::bytes_of;
use super::parts::require_unshared;
use super::refused::Refused;
use super::virtual_memory::{grant_access, reserve_addresses};
use crate::base::error::as_input_error;
use crate::base::sync::Mutex;
use crate::core::tracking::{Access, Block, Owner, Pending, Resource};
use crate::{
    Buffer, Context, DeviceBuffer, Error, ErrorKind, PhysicalFlags, PhysicalMemory, Pod, Result,
    Slice, SliceMut, View, ViewMut,
};

/// Device memory in a reserved range of addresses, which grows by mapping more at its end.
///
/// Growing copies nothing and waits for nothing, and earlier work, graphs and stored pointers
/// stay valid.
pub struct GrowableBuffer<T> {
    /// The resource's block is the whole reserved range.
    resource: Arc<Resource>,
    range: Arc<AddressRange>,
    mapped_bytes: usize,
    len: usize,
    _elements: PhantomData<T>,
}

struct AddressRange {
    context: Context,
    /// Mapped end to end, from the start of the range.
    chunks: Mutex<Vec<PhysicalMemory>>,
}

// SAFETY: the range is unmapped only after its work, and only this context reaches it.
unsafe impl Owner for AddressRange {
    fn context(&self) -> &Context {
        &self.context
    }

    unsafe fn release(&self, range: Block, pending: Pending) {
        let (context, chunks) = (self.context.clone(), mem::take(&mut *self.chunks.lock()));
        self.context.device().cleanup().defer(pending, move || {
            let mut address = range.address;
            for chunk in chunks {
                // SAFETY: this is one whole mapping, whose work is done.
                context.destroy_now(|driver| unsafe { driver.cuMemUnmap(address, chunk.bytes()) });
                address += chunk.bytes() as u64;
            }
            // SAFETY: this is exactly the reserved range.
            context.destroy_now(|d| unsafe { d.cuMemAddressFree(range.address, range.bytes) });
        });
    }
}

impl Context {
    /// Makes an empty buffer that can grow to at least `capacity` elements. Only addresses are
    /// reserved, so terabytes cost nothing.
    pub fn reserve_growable<T: Pod>(&self, capacity: usize) -> Result<GrowableBuffer<T>> {
        const { assert!(size_of::<T>() > 0, "elements of no size cannot fill mapped memory") };
        let bytes = self.whole_granules(bytes_of::<T>(capacity)?)?;
        let address = self
            .allocating(bytes, "reserved virtual", |driver| reserve_addresses(driver, bytes, 0))
            .map_err(as_input_error(
                "the driver cannot reserve that many addresses; ask for less",
            ))?;
        let range = Arc::new(AddressRange { context: self.clone(), chunks: Mutex::default() });
        let block = Block::new(address, bytes, 0);
        // SAFETY: the range is new, and this owner frees it.
        let resource = unsafe { Resource::new(range.clone(), block, Pending::new()) };
        Ok(GrowableBuffer { resource, range, mapped_bytes: 0, len: 0, _elements: PhantomData })
    }
}

impl<T: Pod> GrowableBuffer<T> {
    /// The most elements that it can grow to.
    pub fn capacity(&self) -> usize {
        self.resource.block().bytes / size_of::<T>()
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.range.context
    }

    /// Grows to `len` elements, if it has fewer. The new ones have unspecified values, and a
    /// failure changes nothing.
    pub fn grow_to(&mut self, len: usize) -> Result<()> {
        let missing = len.saturating_mul(size_of::<T>()).saturating_sub(self.mapped_bytes);
        if missing > 0 {
            self.require_room(missing)?;
            self.append(self.context().alloc_physical(missing, PhysicalFlags::empty())?)?;
        }
        self.len = self.len.max(len);
        Ok(())
    }

    /// Maps `memory` after what is mapped already, and grows to cover all of it.
    pub fn map(&mut self, memory: PhysicalMemory) -> Result<(), Refused<PhysicalMemory>> {
        self.append(memory)?;
        self.len = self.mapped_bytes / size_of::<T>();
        Ok(())
    }

    /// Takes back the memory that was mapped last, if there is any, and shrinks to fit the rest.
    ///
    /// It blocks until the buffer's work is done, and is refused with [`Busy`](ErrorKind::Busy)
    /// while a graph or a texture refers to the buffer.
    pub fn unmap(&mut self) -> Result<Option<PhysicalMemory>> {
        require_unshared(&mut self.resource, "shrink")?;
        let last = self.range.chunks.lock().last().map(PhysicalMemory::bytes);
        let Some(bytes) = last else { return Ok(None) };
        self.resource.conflicts(Access::Write).wait()?;
        let start = self.mapped_end() - bytes as u64;
        // SAFETY: this is one whole mapping, whose work is done.
        self.context().call_relaxed(|driver| unsafe { driver.cuMemUnmap(start, bytes) })?;
        self.mapped_bytes -= bytes;
        self.len = self.len.min(self.mapped_bytes / size_of::<T>());
        Ok(self.range.chunks.lock().pop())
    }

    /// Ends its growth, which makes it a buffer like any other.
    pub fn into_buffer(self) -> DeviceBuffer<T> {
        // SAFETY: `len` elements are mapped, and nothing can unmap them any more.
        unsafe { Buffer::from_resource(self.resource, self.len) }
    }

    crate::view_methods!(T);
    crate::view_mut_methods!(T);

    fn mapped_end(&self) -> u64 {
        self.resource.block().address + self.mapped_bytes as u64
    }

    fn require_room(&self, more: usize) -> Result<()> {
        let room = self.resource.block().bytes - self.mapped_bytes;
        if more > room {
            let message = format!(
                "the buffer has addresses for {room} more bytes, not {more}; reserve more than {} \
                 elements when you make it",
                self.capacity()
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Ok(())
    }

    fn append(&mut self, memory: PhysicalMemory) -> Result<(), Refused<PhysicalMemory>> {
        if let Err(error) = self.map_at_end(&memory) {
            return Err(Refused::new(error, memory));
        }
        self.mapped_bytes += memory.bytes();
        self.range.chunks.lock().push(memory);
        Ok(())
    }

    fn map_at_end(&self, memory: &PhysicalMemory) -> Result<()> {
        let (context, start, bytes) = (self.context(), self.mapped_end(), memory.bytes());
        if memory.context().device() != context.device() {
            let message = format!(
                "memory of {:?} cannot be mapped into a buffer of {context:?}; allocate it there",
                memory.context()
            );
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        self.require_room(bytes)?;
        // SAFETY: the handle is alive and of this driver, and the range is reserved and unmapped.
        context.call_relaxed(|d| unsafe { d.cuMemMap(start, bytes, 0, memory.as_raw(), 0) })?;
        let range = start..start + bytes as u64;
        let granted = context.call_relaxed(|d| grant_access(d, &range, [context.device()]));
        // SAFETY: no work can have used the new mapping.
        granted.inspect_err(|_| _ = context.destroy_now(|d| unsafe { d.cuMemUnmap(start, bytes) }))
    }
}

impl<T: Pod> View for GrowableBuffer<T> {
    type Element = T;

    #[inline]
    fn as_slice(&self) -> Slice<'_, T> {
        // SAFETY: `len` elements are mapped, and `&self` excludes writers and unmapping.
        unsafe { Slice::from_resource(&self.resource, 0, self.len) }
    }
}

impl<T: Pod> ViewMut for GrowableBuffer<T> {
    #[inline]
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        // SAFETY: `len` elements are mapped, and `&mut self` excludes all others.
        unsafe { SliceMut::from_resource(&self.resource, 0, self.len) }
    }
}

impl<T> fmt::Debug for GrowableBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, address) = (std::any::type_name::<T>(), self.resource.block().address);
        write!(f, "GrowableBuffer([{element}; {}] at {address:#x})", self.len)
    }
}
