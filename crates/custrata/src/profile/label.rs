//! The caller's names for launches.

use std::cell::RefCell;
use std::sync::Arc;

/// Longer names are cut, so that a record's size is bounded.
const MAX_BYTES: usize = 1024;

/// A thread's nested labels, concatenated, so that setting a label seldom allocates.
struct Labels {
    text: String,
    /// Where the innermost label starts in `text`.
    innermost: usize,
}

thread_local! {
    static LABELS: RefCell<Labels> = const { RefCell::new(Labels { text: String::new(), innermost: 0 }) };
}

/// Puts the outer label back when dropped.
struct RestoreOuter(usize);

impl Drop for RestoreOuter {
    fn drop(&mut self) {
        LABELS.with_borrow_mut(|labels| {
            labels.text.truncate(labels.innermost);
            labels.innermost = self.0;
        });
    }
}

/// Runs `work`, whose launches and graph replays on this thread the profiler shows under `label`
/// instead of their own names. The innermost label counts, up to its first 1,024 bytes; an empty
/// label restores the default names.
pub fn labelled<R>(label: &str, work: impl FnOnce() -> R) -> R {
    let _outer = LABELS.try_with(|labels| {
        let labels = &mut *labels.borrow_mut();
        let outer = RestoreOuter(labels.innermost);
        labels.innermost = labels.text.len();
        labels.text.push_str(truncate(label));
        outer
    });
    work()
}

pub(super) fn current() -> Option<Arc<str>> {
    let innermost = |labels: &RefCell<Labels>| {
        let labels = labels.borrow();
        Some(&labels.text[labels.innermost..]).filter(|label| !label.is_empty()).map(Arc::from)
    };
    LABELS.try_with(innermost).ok()?
}

pub(super) fn truncate(name: &str) -> &str {
    let end = (0..=name.len().min(MAX_BYTES)).rfind(|&end| name.is_char_boundary(end));
    &name[..end.unwrap_or(0)]
}
