//! How much host memory this process can still take. This crate's only dealings with the system.

use std::fs;
use std::path::Path;

/// Assumed where the system does not say.
const FALLBACK: usize = 1 << 30;

/// The machine's available memory, or what its cgroups leave, whichever is less.
pub(super) fn available_memory() -> usize {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> usize {
    let machine =
        entry(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let cgroups = memberships.lines().filter_map(|line| cgroup_room(root, line));
    machine.into_iter().chain(cgroups).min().unwrap_or(FALLBACK)
}

/// The least room in a cgroup and its ancestors, for a line of `/proc/self/cgroup`.
fn cgroup_room(root: &Path, membership: &str) -> Option<usize> {
    let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
    let (mount, limit, usage, cache) = match controllers {
        "" => ("", "memory.max", "memory.current", "inactive_file "),
        _ if controllers.split(',').any(|name| name == "memory") => {
            ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ")
        }
        _ => return None,
    };
    let room = |group: &Path| {
        let folder = root.join("sys/fs/cgroup").join(mount).join(group);
        // The kernel drops cold file cache before it refuses memory.
        let cache = entry(&folder.join("memory.stat"), cache).unwrap_or(0);
        let used = entry(&folder.join(usage), "").unwrap_or(0).saturating_sub(cache);
        Some(entry(&folder.join(limit), "")?.saturating_sub(used))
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
        available_under(root.path())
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
        assert_eq!(available(&second_version), 3000);
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/not/mounted\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
        ];
        assert_eq!(available(&first_version), 900);
    }
}
