//! The group that may read the state folder.
//!
//! Names come from `/etc/group` alone: a static binary cannot load the C library's name services.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;

use crate::text;

/// The id of a group, given by name or by number.
pub fn group_id(name_or_gid: &str) -> anyhow::Result<u32> {
    // To `chown`, the largest id means "leave the group as it is".
    let number = name_or_gid.parse().ok().filter(|&id| id != u32::MAX);
    number
        .or_else(|| find(&table(), |name, _| name == name_or_gid).map(|(_, id)| id))
        .with_context(|| {
            let name = text::printable(name_or_gid);
            format!(
                "there is no group `{name}` in /etc/group. Make it with `groupadd`, or, for a \
                 group from a directory service, give the number that `getent group` shows"
            )
        })
}

/// What a user who was refused the state folder can do about it.
pub fn how_to_get_access(dir: &Path) -> String {
    match fs::metadata(dir) {
        Ok(folder) if folder.mode() & 0o040 != 0 && folder.gid() != 0 => {
            let name = find(&table(), |_, id| id == folder.gid())
                .map_or_else(|| folder.gid().to_string(), |(name, _)| name.to_owned());
            format!(
                "Use sudo, or join the group {name} (`sudo usermod -aG {name} $USER`) and log in \
                 again"
            )
        }
        _ => "Use sudo, or start the daemon with `--group` and a group that you are in".to_owned(),
    }
}

fn table() -> String {
    String::from_utf8_lossy(&fs::read("/etc/group").unwrap_or_default()).into_owned()
}

fn find(table: &str, wanted: impl Fn(&str, u32) -> bool) -> Option<(&str, u32)> {
    table.lines().find_map(|line| {
        let mut fields = line.split(':');
        let (name, id) = (fields.next()?, fields.nth(1)?.parse().ok()?);
        wanted(name, id).then_some((name, id))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_found_by_name_or_number() {
        assert_eq!(group_id("root").unwrap(), 0);
        assert_eq!(group_id("4242").unwrap(), 4242);
        for unknown in ["no such group", "", "4294967295"] {
            assert!(
                group_id(unknown)
                    .unwrap_err()
                    .to_string()
                    .contains("groupadd")
            );
        }
    }

    #[test]
    fn odd_lines_are_passed_over() {
        let table = "# comment\n+:::\n\nops2:x:7:ops\nops:x:998:ann,bo\n";
        assert_eq!(find(table, |name, _| name == "ops"), Some(("ops", 998)));
    }
}
