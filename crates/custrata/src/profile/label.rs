//! The caller's names for launches.

use std::cell::RefCell;
use std::sync::Arc;

/// Longer names are cut, so that a record's size is bounded.
const MOST_BYTES: usize = 1024;

/// A thread's nested labels, end to end, so that setting one allocates nothing.
struct Labels {
    text: String,
    innermost: usize,
}

thread_local! {
    static LABELS: RefCell<Labels> = const { RefCell::new(Labels { text: String::new(), innermost: 0 }) };
}

/// Puts the outer label back when dropped.
struct Outer(usize);

impl Drop for Outer {
    fn drop(&mut self) {
        LABELS.with_borrow_mut(|labels| {
            labels.text.truncate(labels.innermost);
            labels.innermost = self.0;
        });
    }
}

/// Runs `work`, whose launches and graph replays on this thread the profiler shows under `label`
/// instead of their own names. The innermost label counts, up to its first 1,024 bytes; an empty
/// one brings the names back.
pub fn labelled<R>(label: &str, work: impl FnOnce() -> R) -> R {
    let _outer = LABELS.try_with(|labels| {
        let labels = &mut *labels.borrow_mut();
        let outer = Outer(labels.innermost);
        labels.innermost = labels.text.len();
        labels.text.push_str(cut(label));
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

pub(super) fn cut(name: &str) -> &str {
    let end = (0..=name.len().min(MOST_BYTES)).rfind(|&end| name.is_char_boundary(end));
    &name[..end.unwrap_or(0)]
}
