//! Copies between contexts.

use crate::core::observe::Work;
use crate::{Error, ErrorKind, LengthMismatch, Pod, Result, Stream, View, ViewMut};

impl Stream {
    /// As [`Stream::copy`], between buffers of any contexts of this driver. Without peer access,
    /// the driver takes the bytes through the host.
    ///
    /// Such a copy through the host cannot be captured in a graph.
    pub fn copy_peer<T: Pod>(
        &self,
        from: &impl View<Element = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let (from, mut to) = (from.as_slice(), to.as_slice_mut());
        LengthMismatch::check(from.len(), to.len())?;
        if from.bytes() == 0 || self.timeline().check_access(&[from.as_use(), to.as_use()]).is_ok()
        {
            return self.copy(&from, &mut to);
        }
        self.forbid_in_capture("a copy without peer access", 
"call `DevicePool::allow_peer` for pooled memory, or else `Context::enable_peer_access`")?;
        let uses = [from.as_use(), to.as_use()];
        let [source, target] = uses.map(|used| used.resource.context());
        if [source, target].iter().any(|owner| owner.driver() != self.context().driver()) {
            let message = "buffers of different drivers cannot be copied; download and upload";
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        let (to, from, bytes) = (to.unified_address(), from.unified_address(), from.bytes());
        let copy = || Work::Copy { name: "copy between contexts", bytes };
        let _guards = self.lock_replays(&uses)?;
        self.submit_unchecked(&uses, |driver, stream| {
            // SAFETY: both ranges hold that many bytes, the borrows keep them apart, and the uses
            // keep them and their contexts alive.
            self.watched(copy, stream, || unsafe {
                driver.cuMemcpyPeerAsync(to, target.as_raw(), from, source.as_raw(), bytes, stream)
            })
        })?
    }
}
