//! How much host memory this process can still take.
//!
//! The system promises more than it has, and then kills a process to keep its word. So we ask first.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most that is taken between two looks at the system's figures.
const MOST_UNCHECKED: usize = 64 << 20;

/// What may be taken before the next look, so that small requests are checked by their sum.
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

/// The machine's available memory, or what its cgroups leave, whichever is less. Swap does not count.
pub fn available_memory() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let machine =
        entry(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let cgroups = memberships.lines().filter_map(|line| cgroup_room(root, line));
    machine.into_iter().chain(cgroups).min()
}

/// The least room in a cgroup and its ancestors, for a line of `/proc/self/cgroup`.
fn cgroup_room(root: &Path, membership: &str) -> Option<usize> {
    let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
    let (mount, limit, usage, prefix) = match controllers {
        "" => ("", "memory.max", "memory.current", ""),
        _ if controllers.split(',').any(|name| name == "memory") => {
            ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        }
        _ => return None,
    };
    let room = |group: &Path| {
        let folder = root.join("sys/fs/cgroup").join(mount).join(group);
        let limit = entry(&folder.join(limit), "")?;
        // The kernel drops file cache before it refuses memory.
        let cache = ["active_file ", "inactive_file "]
            .map(|name| entry(&folder.join("memory.stat"), &format!("{prefix}{name}")));
        let usage = entry(&folder.join(usage), "").unwrap_or(0);
        Some(limit.saturating_sub(cache.into_iter().flatten().fold(usage, usize::saturating_sub)))
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(room).min()
}

/// The number after `key`, on the first line that starts with it.
fn entry(file: &Path, key: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path()).unwrap()
    }

    #[test]
    fn small_requests_are_refused_once_their_sum_is_too_much() {
        let (allowance, mut left, mut looks) = (Allowance::new(), 1001 << 20, 0);
        while allowance.take(2 << 20, || Some(left).inspect(|_| looks += 1)) {
            left -= 2 << 20;
        }
        assert_eq!(left, 1 << 20);
        assert!(looks < 30, "{looks}");
        assert!(!allowance.take(usize::MAX, || None));
    }

    #[test]
    fn the_tightest_of_the_machine_and_its_cgroups_counts() {
        assert_eq!(available(&[]), 102_400);
        let second_version = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 7\ninactive_file 1000\n"),
        ];
        assert_eq!(available(&second_version), 3007);
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/not/mounted\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
        ];
        assert_eq!(available(&first_version), 900);
    }
}
