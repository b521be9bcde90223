//! How much host memory this process may have, and how much of that is left.
//!
//! Linux overcommits memory: a mapping succeeds, and the process is killed when it touches more
//! than is left. So large allocations check these figures first.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most bytes that are allocated between two readings of the system's figures.
const MOST_UNCHECKED: usize = 64 << 20;

/// The bytes that may be allocated before the next reading, so that small requests are checked by
/// their sum.
pub(super) struct Allowance(AtomicUsize);

impl Allowance {
    pub(super) const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Whether there is room for `bytes`, which then count as taken.
    pub(super) fn take(&self, bytes: usize, available: impl FnOnce() -> Option<usize>) -> bool {
        let spend = |left: usize| left.checked_sub(bytes);
        if self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok() {
            return true;
        }
        let left = spend(available().unwrap_or(isize::MAX as usize));
        // The rest of the process takes memory too.
        self.0.store(left.map_or(0, |left| MOST_UNCHECKED.min(left / 2)), Ordering::Relaxed);
        left.is_some()
    }
}

/// The machine's memory, or the limit of its cgroups, whichever is less. Swap does not count.
pub fn total_memory() -> Option<usize> {
    probe(Path::new("/")).map(|memory| memory.total)
}

/// The machine's available memory, or what its cgroups leave, whichever is less. Swap does not
/// count.
pub fn available_memory() -> Option<usize> {
    probe(Path::new("/")).map(|memory| memory.available)
}

/// The figures of the machine or of one cgroup, in bytes.
#[derive(Clone, Copy)]
struct MemoryFigures {
    total: usize,
    available: usize,
}

impl MemoryFigures {
    fn least(self, other: Self) -> Self {
        Self { total: self.total.min(other.total), available: self.available.min(other.available) }
    }
}

fn probe(root: &Path) -> Option<MemoryFigures> {
    let [total, available] = ["MemTotal:", "MemAvailable:"]
        .map(|key| entry(&root.join("proc/meminfo"), key).map(|kib| kib.saturating_mul(1024)));
    let machine = total.zip(available).map(|(total, available)| MemoryFigures { total, available });
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let cgroups = memberships.lines().filter_map(|line| probe_cgroup(root, line));
    machine.into_iter().chain(cgroups).reduce(MemoryFigures::least)
}

/// The lowest figures of a cgroup and its ancestors, for a line of `/proc/self/cgroup`.
fn probe_cgroup(root: &Path, membership: &str) -> Option<MemoryFigures> {
    let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
    let (mount, limits, usage, prefix): (_, &[_], _, _) = match controllers {
        // Above `memory.high` the kernel throttles the process, to a standstill if it cannot swap.
        "" => ("", &["memory.max", "memory.high"], "memory.current", ""),
        _ if controllers.split(',').any(|name| name == "memory") => {
            ("memory", &["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
        }
        _ => return None,
    };
    let figures = |group: &Path| {
        let folder = root.join("sys/fs/cgroup").join(mount).join(group);
        let total = limits.iter().filter_map(|limit| entry(&folder.join(limit), "")).min()?;
        // The kernel drops file cache before it refuses memory.
        let cache = ["active_file ", "inactive_file "]
            .map(|name| entry(&folder.join("memory.stat"), &format!("{prefix}{name}")));
        let usage = entry(&folder.join(usage), "").unwrap_or(0);
        let used = cache.into_iter().flatten().fold(usage, usize::saturating_sub);
        Some(MemoryFigures { total, available: total.saturating_sub(used) })
    };
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .filter_map(figures)
        .reduce(MemoryFigures::least)
}

/// The number after `key`, on the first line that starts with it.
fn entry(file: &Path, key: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total and the available memory.
    fn figures(files: &[(&str, &str)]) -> [usize; 2] {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal: 200 kB\nMemFree: 1 kB\nMemAvailable:   100 kB\n");
        for (name, text) in [machine].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        probe(root.path()).map(|memory| [memory.total, memory.available]).unwrap()
    }

    #[test]
    fn small_requests_are_refused_once_their_sum_is_too_much() {
        let (allowance, mut left, mut readings) = (Allowance::new(), 1001 << 20, 0);
        while allowance.take(2 << 20, || Some(left).inspect(|_| readings += 1)) {
            left -= 2 << 20;
        }
        assert_eq!(left, 1 << 20);
        assert!(readings < 30, "{readings}");
        assert!(!allowance.take(usize::MAX, || None));
    }

    #[test]
    fn the_tightest_of_the_machine_and_its_cgroups_counts() {
        assert_eq!(figures(&[]), [204_800, 102_400]);
        let second_version = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 7\ninactive_file 1000\n"),
        ];
        assert_eq!(figures(&second_version), [5000, 3007]);
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/not/mounted\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
        ];
        assert_eq!(figures(&first_version), [900, 900]);
    }

    #[test]
    fn the_lower_of_a_cgroups_two_limits_counts() {
        for (max, high) in [("max", "4000"), ("5000", "4000"), ("4000", "5000"), ("4000", "max")] {
            let files = [
                ("proc/self/cgroup", "0::/job\n"),
                ("sys/fs/cgroup/job/memory.max", max),
                ("sys/fs/cgroup/job/memory.high", high),
                ("sys/fs/cgroup/job/memory.current", "3000\n"),
            ];
            assert_eq!(figures(&files), [4000, 1000]);
        }
    }
}
