//! Retries of steps that have no caller to return an error to.

use std::thread;
use std::time::Duration;

use custrata_sys::CUresult;

use super::error::{Error, ErrorKind, Result};
use super::interrupt::uninterruptible;

const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// Tries a cleanup step up to three times, logs its failure, and returns whether it succeeded.
pub(crate) fn retry(step: impl Fn() -> Result<()>) -> bool {
    let is_final = |outcome: &Result<()>| outcome.as_ref().err().is_none_or(Error::ends_all_work);
    match uninterruptible(|| (0..2).map(|_| step()).find(is_final).unwrap_or_else(&step)) {
        Ok(()) => return true,
        Err(error) if error.ends_all_work() => {}
        Err(error) => tracing::warn!(%error, "a GPU resource could not be freed"),
    }
    false
}

/// Repeats a wait for as long as the driver fails it with the work's state unknown. It is for work
/// on borrowed memory, where returning early would let the owner free what the GPU still uses.
///
/// A failure that [may be permanent](may_be_permanent) is returned after about a second.
pub(crate) fn retry_wait(wait: impl Fn() -> Result<()>) -> Result<()> {
    let mut backoff = Duration::from_micros(10);
    loop {
        match uninterruptible(&wait) {
            Err(error) if backoff == LONGEST_BACKOFF && may_be_permanent(&error) => {
                return Err(error);
            }
            Err(error) if matches!(error.kind(), ErrorKind::Driver | ErrorKind::OutOfMemory) => {
                tracing::warn!(%error, "the GPU may still use borrowed memory; waiting again");
            }
            outcome => return outcome,
        }
        thread::sleep(backoff);
        backoff = LONGEST_BACKOFF.min(2 * backoff);
    }
}

/// Whether a wait failed because there is no running work to wait for: its context is gone, or
/// another library is capturing the stream. The failed wait has invalidated that capture, and the
/// waiting thread may be the one that has to end it.
fn may_be_permanent(error: &Error) -> bool {
    let no_context =
        [CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED, CUresult::CUDA_ERROR_INVALID_CONTEXT];
    error.is_due_to_capture() || error.status().is_some_and(|status| no_context.contains(&status))
}
