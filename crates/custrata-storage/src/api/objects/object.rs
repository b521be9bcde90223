//! What all stored objects have in common.

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::bytes_of;
use custrata_driver::{Pod, Refused, Result, Stream};
use smallvec::smallvec;

use super::Guard;
use crate::codec::Codec;
use crate::core::{BackingKind, Encoding, Id, Member, Pin, Prefetch, Table, TierId};
use crate::engine::{AccessRequest, Data, Entry, Lease, ObjectHandle, Timeout};
use crate::{ElementType, Priority, Storage, Tier, WriteCheck};

/// A stored object of any type. It takes hints and can be moved, but not acquired. Every typed
/// handle derefs to an `Object`. Clones are the same object.
#[derive(Clone)]
pub struct Object(pub(crate) Arc<ObjectHandle>);

/// Keeps an object resident on a device, without locking it. This has nothing to do with pinned
/// host memory.
#[derive(Debug)]
#[must_use = "the object is pinned only while this lives"]
pub struct PinGuard(Object, Pin);

impl PinGuard {
    /// Reports that code outside the storage, such as a library that was given the memory's
    /// address, may have written the device's copy. Call it once that code has finished.
    ///
    /// The storage asks `check` only when it matters: before it uses another copy of the object,
    /// or makes one. If the memory was written, the device's copy becomes the object's value. If
    /// the object was also written in another tier meanwhile, its next acquire or flush fails with
    /// [`InvalidInput`](custrata_driver::ErrorKind::InvalidInput), as only one change can be kept.
    ///
    /// This call does not wait, and does not count as a use of the object.
    pub fn mark_dirty_if(&self, check: Arc<dyn WriteCheck>) {
        if let Some(serial) = self.1.serial {
            self.0.0.note_possible_write(serial, check);
        }
    }
}

impl Drop for PinGuard {
    fn drop(&mut self) {
        self.0.with_table(|table, _| table.unpin(self.1));
    }
}

impl Storage {
    pub(super) fn create(&self, entry: Entry, len: usize) -> Result<Object> {
        self.engine.create(entry, len).map(Object)
    }

    /// Stores a value that is already in a tier, once that tier has capacity for it. `prepare`
    /// gives the table's entry, the handle's length and the tier.
    pub(super) fn adopt_as<T>(
        &self,
        value: T,
        prepare: impl FnOnce(&T) -> Result<(Entry, usize, TierId)>,
        into_data: impl FnOnce(T) -> Data,
    ) -> Result<Object, Refused<T>> {
        let prepared = prepare(&value).and_then(|(entry, len, tier)| {
            let object = self.create(entry, len)?;
            let mut state = self.engine.lock()?;
            state.make_room(object.0.id, tier)?;
            Ok((state, object, tier))
        });
        match prepared {
            Ok((mut state, object, tier)) => {
                state.adopt(object.0.id, tier, into_data(value));
                Ok(object)
            }
            Err(error) => Err(Refused::new(error, value)),
        }
    }
}

impl Object {
    pub(super) fn entry(bytes: usize, backing: BackingKind) -> Entry {
        Entry::new(bytes, backing)
    }

    pub(super) fn buffer_entry<T: Pod>(len: usize, backing: BackingKind) -> Result<Entry> {
        let mut entry = Self::entry(bytes_of::<T>(len)?, backing);
        entry.element_type = ElementType::of::<T>();
        Ok(entry)
    }

    pub(super) fn encoded(bytes: usize, encoding: Encoding, codec: impl Codec + 'static) -> Entry {
        let mut entry = Self::entry(bytes, BackingKind::None);
        entry.encoding = encoding;
        entry.extras_mut().attributes.codec = Some(Arc::new(codec));
        entry
    }

    /// A blocking acquire, on the host if there is no stream.
    #[inline]
    pub(super) fn acquire<G: Guard>(&self, stream: Option<&Stream>) -> Result<G> {
        self.lease(stream, G::IS_UNIQUE).map(G::new)
    }

    #[inline]
    fn lease(&self, stream: Option<&Stream>, is_unique: bool) -> Result<Lease> {
        let (engine, wanted) = (&self.0.engine, AccessRequest::new(&self.0, is_unique));
        match stream {
            Some(stream) => engine.acquire_one(wanted, stream.context()),
            None => Ok(engine.acquire(&[wanted], None, Timeout::Never)?.swap_remove(0)),
        }
    }

    /// Does nothing in a forked child.
    fn with_table<R: Default>(&self, code: impl FnOnce(&mut Table<Data>, Id) -> R) -> R {
        self.0.engine.lock().map(|mut state| code(&mut state.table, self.0.id)).unwrap_or_default()
    }

    /// The bytes that the object takes of a device's budget.
    pub fn bytes(&self) -> usize {
        self.0.device_bytes()
    }

    /// The numbers that a buffer holds, if its type, its file or its key says.
    pub fn element_type(&self) -> Option<ElementType> {
        self.with_table(|table, id| table[id].element_type)
    }

    /// Says which numbers a buffer of bytes or of structs holds, so that compression can choose a
    /// code for them. Call it before the first acquire. A wrong type only compresses worse.
    pub fn set_element_type(&self, element_type: Option<ElementType>) {
        self.with_table(|table, id| table[id].element_type = element_type);
    }

    /// The fastest tier that has a copy. `None` for an object that is zeroed, loaded or read from
    /// its file when it is next acquired.
    pub fn tier(&self) -> Option<Tier> {
        self.with_table(|table, id| table.tiers_of(id).map(TierId::kind).min())
    }

    /// Whether `tier` has a copy of it.
    pub fn is_in(&self, tier: Tier) -> bool {
        self.with_table(|table, id| table.tiers_of(id).any(|it| it.kind() == tier))
    }

    /// Starts to bring the object to the stream's device, and returns at once. This is only advice:
    /// if the device is full or the transfer fails, the next acquire fetches the object.
    pub fn prefetch(&self, stream: &Stream) -> Result<()> {
        let (mut state, id) = (self.0.engine.lock()?, self.0.id);
        let tier = state.tier_of(stream.context())?;
        state.table.set_next_use(id, 0);
        let prefetch =
            Prefetch { tier, needed_in: 0, reuse: 0, scanning_since: None, decodes: true };
        state.prefetch(smallvec![Member::new(id, false)], prefetch, true);
        Ok(())
    }

    /// Keeps the object resident: brings it to the stream's device, and prevents its eviction until
    /// the result is dropped. Writing it elsewhere still takes it off the device, until it is next
    /// acquired there.
    pub fn pin(&self, stream: &Stream) -> Result<PinGuard> {
        Self::pin_leased(&self.lease(Some(stream), false)?)
    }

    /// Pins the copy that `lease` holds on a device.
    pub(super) fn pin_leased(lease: &Lease) -> Result<PinGuard> {
        let object = Self(lease.handle.clone());
        let pin = object.0.engine.lock()?.table.pin(object.0.id, lease.tier());
        Ok(PinGuard(object, pin))
    }

    /// Takes the object off every device, as a full budget would. It fails with
    /// [`Busy`](custrata_driver::ErrorKind::Busy) if a guard, a pin or a graph holds it there.
    pub fn evict(&self) -> Result<()> {
        self.0.engine.lock()?.evict(self.0.id, None)
    }

    /// As [`evict`](Self::evict), moving it down to `tier` from all tiers above.
    pub fn evict_to(&self, tier: Tier) -> Result<()> {
        self.0.engine.lock()?.evict(self.0.id, Some(tier))
    }

    /// Says that it will next be acquired after about this many acquires of other objects;
    /// `u64::MAX` for never. Among objects with hints, that needed last is evicted first. The
    /// hint ends with the next acquire.
    pub fn set_next_use(&self, in_acquires: u64) {
        self.with_table(|table, id| table.set_next_use(id, in_acquires));
    }

    /// Sets how readily it is evicted.
    pub fn set_priority(&self, priority: Priority) {
        self.with_table(|table, id| table.set_priority(id, priority));
    }

    /// Keeps it from being evicted below `tier`. It does not move an object that is lower already.
    pub fn set_lowest_tier(&self, tier: Tier) {
        self.with_table(|table, id| table.set_lowest_tier(id, tier));
    }

    /// Makes it immutable for good: unique access is refused, and it is spilled to disk at most
    /// once, and once more if it is compressed.
    ///
    /// For a [`StoredValue`](crate::StoredValue) it is your promise that shared guards change
    /// nothing either.
    pub fn freeze(&self) {
        self.with_table(|table, id| table[id].extras_mut().is_immutable = true);
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.with_table(|table, id| table[id].number);
        write!(f, "object {number} of {} bytes", self.bytes())
    }
}
