use std::{
    fmt::Write,
    fs::{self, File},
    path::{Path, PathBuf},
};

use hipleak_testbed::{Rocm, command, field};
use tempfile::TempDir;

use super::*;
use crate::catalog::Runtime;
use crate::collect::elf::tests::{assembly, damage, inspect, library};

/// How compilers store the functions `{a}` and `{b}` at `{at}`.
const FILLINGS: [&str; 3] = [
    "lea {a}(%rip), %rax; mov %rax, {at}(%rdi); lea {b}(%rip), %rax; mov %rax, {at}+8(%rdi);",
    "movq {a}@GOTPCREL(%rip), %xmm0; movhps {b}@GOTPCREL(%rip), %xmm0; movups %xmm0, {at}(%rdi);",
    "lea {a}(%rip), %rax; movq %rax, %xmm0; lea {b}(%rip), %rax; movq %rax, %xmm1;\
     punpcklqdq %xmm1, %xmm0; movaps %xmm0, 8(%rsp); movdqa 8(%rsp), %xmm2; movups %xmm2, {at}(%rdi);",
];

/// A library shaped like ROCr, with the first `from` in its source replaced by `to`.
fn rocr(folder: &TempDir, filling: &str, (from, to): (&str, &str)) -> PathBuf {
    let mut fill = String::new();
    for (table, index, a, b) in [(0x40, 4, "create", "destroy"), (0x400, 6, "other", "amd")] {
        for slot in (0..20).step_by(2) {
            let (a, b) = if slot == index {
                (a, b)
            } else {
                ("other", "other")
            };
            let at = (table + 16 + 8 * slot).to_string();
            fill += &filling
                .replace("{a}", a)
                .replace("{b}", b)
                .replace("{at}", &at);
        }
    }
    let mut source =
        String::from("static void *core __attribute__((used)), *ext __attribute__((used));");
    for (name, body) in [
        (CREATE, "endbr64; mov core(%rip), %rax; jmp *48(%rax)"),
        (DESTROY, "endbr64; mov core(%rip), %rax; jmp *56(%rax)"),
        (AMD_CREATE, "endbr64; mov ext(%rip), %rax; jmp *72(%rax)"),
        ("create", "endbr64; mov %rcx, %r8; xor %ecx, %ecx; jmp amd"),
        ("destroy", "endbr64; push %rbp; pop %rbp; ret"),
        ("amd", "push %r15; pop %r15; ret"),
        ("shut_down", "mov (%rdi), %rdi; jmp destroy"),
        ("other", "call shut_down; ret"),
        ("fill", &format!("{fill} movq $0, 0x418(%rdi); nop; ret")),
    ] {
        source += &assembly(name, body);
        if !name.starts_with("hsa_") {
            write!(source, r#"asm(".hidden {name}");"#).unwrap();
        }
    }
    assert!(source.contains(from));
    library(
        folder,
        "libhsa-runtime64.so",
        &source.replacen(from, to, 1),
        &[],
    )
}

fn placements(path: &Path) -> BTreeMap<String, Placement> {
    let inspection = inspect(path, Runtime::Hsa).unwrap();
    inspection.placements(&[CREATE, AMD_CREATE, DESTROY])
}

#[test]
fn probes_move_behind_the_stubs_however_the_tables_are_filled() {
    let folder = TempDir::new().unwrap();
    for filling in FILLINGS {
        let path = rocr(&folder, filling, ("", ""));
        let (found, file) = (placements(&path), fs::read(&path).unwrap());
        assert_eq!(found.keys().collect::<Vec<_>>(), [AMD_CREATE, DESTROY]);
        for (name, code) in [
            (AMD_CREATE, [0x41, 0x57, 0x41]),
            (DESTROY, [0x55, 0x5d, 0xc3]),
        ] {
            let Placement {
                offset,
                export_offset,
                emulated,
                own_code,
            } = found[name].clone();
            assert!(file[usize::try_from(offset).unwrap()..].starts_with(&code));
            assert!(emulated && offset != export_offset && own_code.unwrap().contains(&offset));
        }
    }
}

#[test]
fn any_doubt_leaves_all_three_on_the_exports() {
    let folder = TempDir::new().unwrap();
    for change in [
        // The slots do not confirm each other.
        ("*72(%rax)", "*80(%rax)"),
        ("mov core(%rip)", "mov ext(%rip)"),
        ("jmp amd", "jmp other"),
        // The arguments would differ.
        ("mov %rcx, %r8", "mov %rdx, %r8"),
        // It would be no cheaper.
        ("push %rbp; pop %rbp", "mov %rdi, %rax"),
        // A function in a table reaches the destroyer by tail jumps.
        ("call shut_down; ret", "jmp shut_down"),
        ("call shut_down; ret", "jz create; ret"),
        // The slot is overwritten in a way that is not followed.
        ("nop; ret", "movb $0, 123(%rdi); ret"),
        ("movq %rax, %xmm0", "inc %eax; movq %rax, %xmm0"),
    ] {
        let found = placements(&rocr(&folder, FILLINGS[2], change));
        assert_eq!(found.len(), 3, "{change:?}");
        let on_export = |p: &Placement| p.offset == p.export_offset && p.own_code.is_none();
        assert!(found.values().all(on_export), "{change:?}");
    }
}

#[test]
fn damage_causes_no_panic_and_never_moves_only_some() {
    let folder = TempDir::new().unwrap();
    let path = rocr(&folder, FILLINGS[1], ("", ""));
    let sound = fs::read(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let mut outcomes = BTreeSet::new();
    for _ in 0..200 {
        fs::write(&path, damage(&sound, &mut random)).unwrap();
        if let Ok(found) = inspect(&path, Runtime::Hsa) {
            let moved = found.placements.values().filter(|p| p.own_code.is_some());
            outcomes.insert(moved.count());
        }
    }
    assert_eq!(outcomes, BTreeSet::from([0, 2]));
}

#[test]
#[ignore = "needs ROCm unpacked; run cargo xtask test"]
fn the_functions_found_are_those_in_a_running_rocrs_tables() {
    let rocm = Rocm::selected();
    let live = command::output(&mut rocm.command("signal-tables")).unwrap();
    let (found, file) = (placements(&rocm.hsa()), File::open(rocm.hsa()).unwrap());
    let elf = Elf::parse(&file).unwrap();
    assert_eq!(found.keys().collect::<Vec<_>>(), [AMD_CREATE, DESTROY]);
    for (name, placement) in found {
        let start = elf.code_offset(field(&live, &name)).unwrap();
        assert!([start, start + 4].contains(&placement.offset), "{name}");
    }
}
