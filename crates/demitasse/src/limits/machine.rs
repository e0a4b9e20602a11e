//! How much memory the process may have.

use std::fs::read_to_string;
use std::path::Path;

/// The least of the machine's memory, the limits of the process's control groups, and its address
/// space. `None` where the system is not Linux.
pub(super) fn memory_bytes() -> Option<usize> {
    let read = |path: &Path| read_to_string(path).ok();
    least_limit(&read)
}

fn least_limit(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    // A limit that is not set is a word, such as "max" or "unlimited".
    let number_after = |path: &Path, label: &str| -> Option<usize> {
        read(path)?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
    };
    let installed = number_after("/proc/meminfo".as_ref(), "MemTotal:")?.saturating_mul(1024);
    let address_space = number_after("/proc/self/limits".as_ref(), "Max address space");

    let groups = read("/proc/self/cgroup".as_ref()).unwrap_or_default();
    let of_groups = [("0::/", "", "memory.max"), (":memory:/", "memory", "memory.limit_in_bytes")]
        .into_iter()
        .filter_map(|(label, mount, file)| {
            let own = Path::new(groups.lines().find_map(|line| line.split_once(label))?.1);
            let root = Path::new("/sys/fs/cgroup").join(mount);
            own.ancestors().filter_map(|group| number_after(&root.join(group).join(file), "")).min()
        });
    of_groups.chain(address_space).chain([installed]).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_of_the_limits_that_are_set_applies() {
        let least = |files: &[(&str, &str)]| {
            let machine = [("/proc/meminfo", "MemTotal:    8 kB\nMemFree: 1 kB\n")];
            least_limit(&|path| {
                let mut files = files.iter().chain(&machine);
                files.find(|file| path == Path::new(file.0)).map(|file| file.1.into())
            })
        };
        assert_eq!(least(&[("/proc/self/limits", "Max address space unlimited 5")]), Some(8192));
        assert_eq!(least(&[("/proc/self/limits", "Max address space 700 900 bytes")]), Some(700));
        let nested = [
            ("/proc/self/cgroup", "0::/a/b\n"),
            ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("/sys/fs/cgroup/a/memory.max", "600\n"),
        ];
        assert_eq!(least(&nested), Some(600));
        // A container sees its own group at the root, under the name that the host gave it.
        let older = [
            ("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/a\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
        ];
        assert_eq!(least(&older), Some(500));
        assert_eq!(least_limit(&|_| None), None);
    }
}
