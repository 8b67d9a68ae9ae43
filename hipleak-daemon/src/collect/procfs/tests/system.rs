use super::Tree;

const ELF64: &[u8] = b"\x7fELF\x02\x01\x01";

#[test]
fn start_times_survive_a_step_of_the_clock() {
    let tree = Tree::new();
    tree.write("proc/stat", "cpu  1 2 3\nintr 0 0\nbtime 1790000000\n");
    let host = tree.host();
    let before = host.started_at(12_350);
    tree.write("proc/stat", "btime 1790003600\n");
    assert_eq!(
        [before, host.started_at(12_350)].map(|at| at.to_string()),
        ["1790000123.5"; 2]
    );
}

#[test]
fn lockdown_is_the_mode_in_brackets() {
    let tree = Tree::new();
    assert_eq!(tree.host().lockdown(), None);
    for (modes, expected) in [
        ("[none] integrity confidentiality\n", None),
        (
            "none integrity [confidentiality]\n",
            Some("confidentiality"),
        ),
    ] {
        tree.write("sys/kernel/security/lockdown", modes);
        assert_eq!(tree.host().lockdown().as_deref(), expected);
    }
}

#[test]
fn each_system_library_is_found_once_within_the_root() {
    let tree = Tree::new();
    let expected = [
        "opt/rocm/core-7.15/lib/libamdhip64.so.7.15.26333-0000000",
        "srv/cuda libs/libcuda.so.550.163.01",
        "srv/rocm-6.4.1/lib/libhsa-runtime64.so.1.15.60401",
        "usr/lib/x86_64-linux-gnu/libOpenCL.so.1.0.0",
    ];
    let decoys = [
        "usr/local/cuda/lib64/stubs/libcuda.so",
        "usr/local/cuda/lib64/libcudart.so.12",
        "usr/lib/x86_64-linux-gnu/libOpenCL.so.1.debug",
    ];
    for path in expected.iter().chain(&decoys) {
        tree.write(path, ELF64);
    }
    tree.write(
        "usr/lib/i386-linux-gnu/libcuda.so.1",
        b"\x7fELF\x01\x01\x01",
    );
    tree.link("lib", "usr/lib");
    tree.link(
        "usr/lib/x86_64-linux-gnu/libOpenCL.so.1",
        "libOpenCL.so.1.0.0",
    );
    tree.link("usr/lib/libcuda.so", "../local/cuda/lib64/stubs/libcuda.so");
    tree.link("usr/lib/libamdhip64.so", "libamdhip64.so");
    tree.link(
        "opt/rocm/core-7.15/lib/libamdhip64.so.7",
        "libamdhip64.so.7.15.26333-0000000",
    );
    tree.link("opt/rocm-6", "/etc/alternatives/rocm");
    tree.link("etc/alternatives/rocm", "/srv/rocm-6.4.1");
    tree.write("etc/ld.so.conf", "include ld.so.conf.d/*.conf\n");
    let config =
        "\u{feff}/srv/cuda libs # driver\r\n/usr/local/cuda/lib64/stubs\ninclude /etc/ld.so.conf";
    tree.write("etc/ld.so.conf.d/cuda.conf", config);
    assert_eq!(
        tree.host().system_libraries(),
        expected.map(|path| tree.path(path))
    );
}
