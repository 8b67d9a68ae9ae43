use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use hipleak_testbed::tools::StandInNvml;
use hipleak_testbed::{patience, wait_for, wait_until};
use object::read::elf::ElfFile64;
use object::{Endianness, Object};

use super::library::Library;
use super::{Nvml, Timing, helper};
use crate::collect::procfs::tests::Tree;

const FOLDER: &str = "usr/lib64";

fn host_with(flags: &[&str], state: &str) -> (Tree, StandInNvml, Nvml) {
    let tree = Tree::new();
    let library = StandInNvml::install(&tree.path(FOLDER), flags);
    library.set(state);
    let mut nvml = Nvml::new(&tree.path(""));
    nvml.own_folders.clear();
    nvml.timing = Timing {
        fresh: Duration::ZERO,
        patience: patience(),
        hung: Duration::ZERO,
        retry: Duration::ZERO,
    };
    (tree, library, nvml)
}

/// Each share as `GPU HELD FREE`, once an earlier helper has gone.
fn shares(nvml: &mut Nvml, pids: [u32; 2]) -> Vec<String> {
    let memory = wait_for("an answer", || nvml.memory_of(pids).ok());
    (memory.into_iter().flat_map(|memory| memory.vram))
        .map(|share| format!("{} {} {}", share.gpu, share.held, share.free.unwrap()))
        .collect()
}

#[test]
fn a_process_counts_once_on_each_gpu_with_any_driver() {
    let state = "gpu 70\ncompute 5 1\ncompute 7 10\ngraphics 7 10\ngpu 60\ncompute 7 20\n\
                 compute 8 18446744073709551615\n";
    for flags in [&[][..], &["-DOLD"]] {
        let (_tree, library, mut nvml) = host_with(flags, state);
        let expected = ["Stand-in (GPU-0) 10 70", "Stand-in (GPU-1) 20 60"];
        assert_eq!(shares(&mut nvml, [7, 7]), expected);
        assert_eq!(nvml.memory_of([8, 8]), Ok(None), "NVML does not know");
        library.set("gpu 50\ncompute 7 30\n");
        assert_eq!(shares(&mut nvml, [7, 7]), ["Stand-in (GPU-0) 30 50"]);
        let driver = nvml.memory_of([7, 7]).unwrap().unwrap().driver;
        assert_eq!(driver, "nvidia 580.1");
    }
}

#[test]
fn a_mig_instance_is_a_gpu_and_either_pid_finds_a_process() {
    let state = "gpu 70\nmig 1 9\ncompute 5 1\nmig 2 4\ncompute 7 3\nmig 2 4\ncompute 8 2\n";
    let (_tree, _library, mut nvml) = host_with(&[], state);
    let on = |instance, rest| [format!("Stand-in (GPU-0, MIG instance {instance}) {rest}")];
    assert_eq!(shares(&mut nvml, [5, 7]), on(1, "1 9"));
    assert_eq!(shares(&mut nvml, [900, 7]), on(2, "3 4"));
    assert_eq!(shares(&mut nvml, [8, 8]), on(2, "2 4"));
}

#[test]
fn a_driver_that_fails_is_named_and_tried_again() {
    let (_tree, library, mut nvml) = host_with(&[], "");
    for (trouble, patience, why) in [
        ("refuse", patience(), "Driver/library version mismatch"),
        ("crash", patience(), "it crashed"),
        ("hang", Duration::ZERO, "it does not answer"),
    ] {
        library.set(trouble);
        let usual = std::mem::replace(&mut nvml.timing.patience, patience);
        assert_eq!(nvml.memory_of([7, 7]), Err(why.to_owned()));
        nvml.timing.patience = usual;
        library.set("gpu 50\ncompute 7 30\n");
        assert_eq!(shares(&mut nvml, [7, 7]).len(), 1, "after {trouble}");
    }
}

#[test]
fn closing_leaves_no_process_behind() {
    let (_tree, _library, mut nvml) = host_with(&[], "gpu 50\ncompute 7 30\n");
    assert!(nvml.helper.is_none());
    shares(&mut nvml, [7, 7]);
    let pid = nvml.helper.as_ref().unwrap().child.id();
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap();
    assert_eq!(name.trim_ascii_end(), crate::collect::gpu::NVML_HELPER);
    wait_until("the helper's end", || {
        nvml.close();
        !fs::exists(format!("/proc/{pid}")).unwrap()
    });
}

#[test]
fn only_a_library_that_no_other_user_can_replace_is_found() {
    let tree = Tree::new();
    let find = || Library::find(&[], &tree.path("")).map(|library| library.path);
    tree.write("etc/ld.so.conf", "/cuda/stubs\n");
    tree.write("cuda/stubs/libnvidia-ml.so.1", b"\x7fELF\x02");
    assert_eq!(find(), None);
    for folder in [
        "run/nvidia/driver/usr/lib64",
        "home/kubernetes/bin/nvidia/lib64",
    ] {
        let path = tree.path(folder).join("libnvidia-ml.so.1");
        tree.write(&path, b"\x7fELF\x02");
        assert_eq!(find(), Some(path));
    }
    for folder in ["home/kubernetes", "run/nvidia/driver/usr/lib64"] {
        fs::set_permissions(tree.path(folder), Permissions::from_mode(0o777)).unwrap();
    }
    assert_eq!(find(), None);
}

#[test]
fn the_helper_needs_no_recent_glibc() {
    let program = ElfFile64::<Endianness>::parse(helper::PROGRAM).unwrap();
    let names = program.section_by_name(".dynstr").unwrap();
    let names = object::ObjectSection::data(&names).unwrap();
    let versions: Vec<_> = (names.split(|&byte| byte == 0))
        .filter_map(|name| str::from_utf8(name.strip_prefix(b"GLIBC_")?).ok())
        .collect();
    let is_old = |version: &&str| ["2.2.5", "2.3.4", "2.4"].contains(version);
    assert!(
        !versions.is_empty() && versions.iter().all(is_old),
        "{versions:?}"
    );
}
