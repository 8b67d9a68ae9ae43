//! Finds a stripped file's debug file, in the places where `gdb` looks.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::collect::elf::file::Elf;

const FOLDER: &str = "/usr/lib/debug";

/// The debug file of `elf`, which its process knows as `path`. `open` gives the files at a path.
pub fn find(elf: &Elf, path: &Path, open: impl Fn(&Path) -> Vec<File>) -> Option<File> {
    let (build_id, link) = (elf.build_id(), elf.debug_link());
    let mut paths = Vec::<PathBuf>::new();
    if let Some((head, tail)) = build_id.as_ref().and_then(|id| id.split_at_checked(2)) {
        paths.push(format!("{FOLDER}/.build-id/{head}/{tail}.debug").into());
    }
    if let Some(((name, _), folder)) = link.as_ref().zip(path.parent()) {
        let mirror = Path::new(FOLDER).join(folder.strip_prefix("/").ok()?);
        paths
            .extend([folder.into(), folder.join(".debug"), mirror].map(|folder| folder.join(name)));
        paths.retain(|candidate| candidate != path);
    }
    // That of another build would give wrong lines.
    let belongs = |file: &File| {
        let size = rustix::fs::fstat(file).ok()?.st_size.try_into().ok();
        // The kernel's own files claim to be empty, and reading one can wait for ever.
        let size = size.filter(|&size| size > 0)?;
        let debug = Elf::parse(file).ok()?;
        Some(match &build_id {
            Some(_) => debug.build_id() == build_id,
            None => debug.checksum(size)? == link.as_ref()?.1,
        })
    };
    (paths.iter().flat_map(|path| open(path))).find(|file| belongs(file) == Some(true))
}
