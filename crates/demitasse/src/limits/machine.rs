//! How much memory the process may have, on Linux.

use std::fs::read_to_string;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::sysinfo::sysinfo;

/// The least of the machine's memory, the limits of the process's control groups, and its address
/// space.
pub(super) fn memory_bytes() -> Option<usize> {
    let installed = sysinfo().ok().and_then(|machine| machine.ram_total().try_into().ok());
    let of_groups = group_limit(&|path| read_to_string(path).ok());
    [installed, address_space(), of_groups].into_iter().flatten().min()
}

/// What the process has not yet mapped of its address space, if that has a limit.
pub(crate) fn free_address_space() -> Option<usize> {
    let limit = address_space()?;
    let status = read_to_string("/proc/self/status").ok()?;
    let mapped =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB"))?;
    Some(limit.saturating_sub(mapped.trim().parse::<usize>().ok()? << 10))
}

fn address_space() -> Option<usize> {
    getrlimit(Resource::RLIMIT_AS).ok().and_then(|(soft, _)| soft.try_into().ok())
}

/// The least limit of the process's control group and of those above it. The `sysinfo` crate, in
/// its releases for our oldest Rust, reads only the root group, and so misses a service's limit.
fn group_limit(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    // A limit that is not set is the word "max".
    let limit = |path: &Path| -> Option<usize> { read(path)?.trim().parse().ok() };
    let groups = read("/proc/self/cgroup".as_ref())?;
    [("0::/", "", "memory.max"), (":memory:/", "memory", "memory.limit_in_bytes")]
        .into_iter()
        .filter_map(|(label, mount, file)| {
            let own = Path::new(groups.lines().find_map(|line| line.split_once(label))?.1);
            let root = Path::new("/sys/fs/cgroup").join(mount);
            own.ancestors().filter_map(|group| limit(&root.join(group).join(file))).min()
        })
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_of_the_limits_that_are_set_applies() {
        let least = |files: &[(&str, &str)]| {
            group_limit(&|path| {
                files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into())
            })
        };
        let nested = [
            ("/proc/self/cgroup", "0::/a/b\n"),
            ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("/sys/fs/cgroup/a/memory.max", "600\n"),
        ];
        assert_eq!(least(&nested), Some(600));
        assert_eq!(least(&nested[..2]), None);
        // A container sees its own group at the root, under the name that the host gave it.
        let older = [
            ("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/a\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
        ];
        assert_eq!(least(&older), Some(500));
    }
}
