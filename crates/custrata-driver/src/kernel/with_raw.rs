//! Other libraries' work on our streams and buffers.

use custrata_sys::CUstream;

use crate::{Arg, ArgList, Result, Stream};

impl Stream {
    /// Lends the driver's stream to `work`, for calls to other libraries. The context is current
    /// meanwhile.
    ///
    /// Name every buffer that the work touches in `buffers`, as in a launch: `&x` is a read and
    /// `&mut x` a write. The work is then ordered like our own, except against a replay that
    /// another thread submits while `work` runs. The handle must not be kept.
    pub fn with_raw<'a, M, R>(
        &self,
        buffers: impl Arg<'a, M>,
        work: impl FnOnce(CUstream) -> R,
    ) -> Result<R> {
        let mut list = ArgList::new();
        list.push(buffers);
        self.submit_for_user(list.uses(), work)
    }
}
