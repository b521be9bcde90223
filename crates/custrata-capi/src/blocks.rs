//! The memory that the caller holds pointers to: pool blocks and acquired objects.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use custrata::plumbing::sync::RwLock;
use custrata::plumbing::{Access, Resource, Use};
use custrata::{Result, Slice, SliceMut, Stream, View};

use crate::status::{CUSTRATA_ERROR_OUT_OF_BOUNDS, Outcome, fail, invalid};

pub(crate) struct Block {
    address: usize,
    bytes: usize,
    /// The most that the caller may do.
    access: Access,
    /// The resource and the stream that it was obtained for, or `None` if only the host can reach it.
    tracked: Option<(Arc<Resource>, Stream)>,
    /// Declared last, as the storage expects a guard to be the last reference to its memory.
    _owner: Box<dyn Send + Sync>,
}

impl Block {
    /// A whole buffer or guard, which the stream's work may use from now on.
    pub(crate) fn on_stream(
        owner: impl View<Element = u8> + Send + Sync + 'static,
        access: Access,
        stream: &Stream,
    ) -> Result<Self> {
        let whole = owner.as_slice();
        let resource = whole.as_use().resource.clone();
        stream.wait_for_pending(&resource.conflicts(access))?;
        let (address, bytes) = (whole.unified_address() as usize, whole.len());
        let tracked = Some((resource, stream.clone()));
        Ok(Self { address, bytes, access, tracked, _owner: Box::new(owner) })
    }

    /// Memory for the host alone, which `owner` keeps where it is.
    pub(crate) fn on_host(
        memory: *const [u8],
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let (address, bytes) = (memory.expose_provenance(), memory.len());
        Self { address, bytes, access, tracked: None, _owner: Box::new(owner) }
    }

    pub(crate) fn pointer(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Counts all work so far on `stream` and on the block's own, the caller's too, as a use.
    pub(crate) fn record_use(&self, stream: &Stream, access: Access) -> Result<()> {
        let Some((resource, own)) = &self.tracked else { return Ok(()) };
        let record = |stream: &Stream| stream.submit(&[Use { resource, access }], |_, _| Ok(()));
        [own].into_iter().chain(Some(stream).filter(|&stream| stream != own)).try_for_each(record)
    }
}

/// A checked range within a block.
pub(crate) struct BlockRange {
    block: Arc<Block>,
    offset: usize,
    bytes: usize,
    name: &'static str,
}

impl BlockRange {
    fn resource(&self) -> Outcome<&Arc<Resource>> {
        match &self.block.tracked {
            Some((resource, _)) => Ok(resource),
            None => invalid(format!(
                "`{}` is host memory; pass it as the host's side of `custrata_copy_from_host` or \
                 `custrata_copy_to_host`",
                self.name
            )),
        }
    }

    pub(crate) fn slice(&self) -> Outcome<Slice<'_, u8>> {
        // SAFETY: the range is within the resource. In C, avoiding races is up to the caller.
        Ok(unsafe { Slice::from_resource(self.resource()?, self.offset, self.bytes) })
    }

    pub(crate) fn slice_mut(&mut self) -> Outcome<SliceMut<'_, u8>> {
        // SAFETY: as in `slice`.
        Ok(unsafe { SliceMut::from_resource(self.resource()?, self.offset, self.bytes) })
    }

    /// Blocks for the copies that conflict with this access by the host.
    pub(crate) fn wait(&self, access: Access) -> Result<()> {
        self.block.tracked.iter().try_for_each(|(resource, _)| resource.conflicts(access).wait())
    }
}

/// An address, and a number that tells apart the readers of one object.
pub(crate) type Key = (usize, u64);
/// The number in the [`Key`] of a block from a pool.
pub(crate) const POOLED: u64 = 0;

#[derive(Default)]
pub(crate) struct Blocks(RwLock<BTreeMap<Key, Arc<Block>>>);

impl Blocks {
    pub(crate) fn add(&self, block: Block, number: u64) -> Key {
        let key = (block.address, number);
        self.0.write().insert(key, Arc::new(block));
        key
    }

    /// Removes a block, and says whether it was there. With `last_use`, the memory is reused only
    /// after that stream's work so far. A device fault is ignored, as no work will run again.
    pub(crate) fn remove(&self, key: Key, last_use: Option<(&Stream, Access)>) -> Result<bool> {
        let Some(block) = self.0.read().get(&key).cloned() else { return Ok(false) };
        match last_use.map_or(Ok(()), |(stream, access)| block.record_use(stream, access)) {
            Err(error) if !error.ends_all_work() => Err(error),
            _ => Ok(self.0.write().remove(&key).is_some()),
        }
    }

    /// Checks a range against the block that it starts in. Returns `None` if there is no such block.
    pub(crate) fn find(
        &self,
        name: &'static str,
        address: usize,
        bytes: usize,
        access: Access,
    ) -> Outcome<Option<BlockRange>> {
        let below = self.0.read().range(..=(address, u64::MAX)).next_back().map(|e| e.1.clone());
        let Some(block) = below.filter(|block| address - block.address < block.bytes) else {
            return Ok(None);
        };
        let offset = address - block.address;
        let left = block.bytes - offset;
        if bytes > left {
            let message = format!("`{name}` has {left} bytes up to its block's end, not {bytes}");
            return fail(CUSTRATA_ERROR_OUT_OF_BOUNDS, message);
        }
        if access > block.access {
            return invalid(format!("`{name}` was acquired for reading; use `CUSTRATA_WRITE`"));
        }
        Ok(Some(BlockRange { block, offset, bytes, name }))
    }

    pub(crate) fn require(
        &self,
        name: &'static str,
        address: usize,
        bytes: usize,
        access: Access,
    ) -> Outcome<BlockRange> {
        let unknown = || {
            invalid(format!(
                "`{name}` is {address:#x}, which is neither allocated nor acquired in this runtime"
            ))
        };
        self.find(name, address, bytes, access)?.map_or_else(unknown, Ok)
    }
}
