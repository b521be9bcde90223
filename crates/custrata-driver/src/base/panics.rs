//! Stopping the panics of users' code.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::error::{Error, ErrorKind, Result};

/// Runs a user's code, and turns its panic into an error that starts with `whose`.
pub fn catch_panic<R>(whose: &str, code: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = Error::new(ErrorKind::Other, format!("{whose} panicked: {text}"));
        contain_panic(|| drop(payload));
        error
    })
}

/// Runs code that has no caller to unwind to, and logs a panic.
pub(crate) fn contain_panic(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // Dropping the payload could panic again.
        if let Err(again) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            mem::forget(again);
        }
        tracing::error!("a closure panicked, and had no caller to unwind to");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_whose_payload_panics_too_is_still_an_error() {
        struct PanicsOnDrop;
        impl Drop for PanicsOnDrop {
            fn drop(&mut self) {
                panic!("again");
            }
        }
        let caught = super::catch_panic::<()>("a loader", || std::panic::panic_any(PanicsOnDrop));
        assert_eq!(caught.unwrap_err().to_string(), "a loader panicked: no message");
    }
}
