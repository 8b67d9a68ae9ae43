//! Which cgroups a process is in.

use std::io;

use super::{ProcessDir, read};
use crate::text::printable;

/// A process's place in one hierarchy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership<'a> {
    /// The hierarchy's controllers, separated by commas. Empty for cgroup v2.
    pub controllers: &'a [u8],
    /// The cgroup, seen from hipleak's cgroup namespace: it starts with `/..` outside of that.
    pub path: &'a [u8],
}

/// Parses `/proc/PID/cgroup`.
pub fn parse_memberships(text: &[u8]) -> impl Iterator<Item = Membership<'_>> {
    read::lines(text).filter_map(|line| {
        let (controllers, path) = read::split(read::split(line, ":")?.1, ":")?;
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        Some(Membership { controllers, path })
    })
}

/// The path in `/proc/PID/cgroup` that says most about the process.
pub fn most_telling_path(text: &[u8]) -> Option<&[u8]> {
    let depth = |path: &[u8]| path.split(|&byte| byte == b'/').count();
    parse_memberships(text)
        .map(|membership| membership.path)
        .max_by_key(|path| (depth(path), path.len()))
}

impl ProcessDir {
    /// Its cgroup as printable text. Of several hierarchies, the one that says most about it.
    pub fn cgroup_path(&self) -> io::Result<String> {
        let text = self.read("cgroup")?;
        Ok(printable(most_telling_path(&text).unwrap_or(b"/")))
    }
}
