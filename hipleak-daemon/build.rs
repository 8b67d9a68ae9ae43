//! Chooses the BPF object to embed, and compiles the program that calls NVML.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    // The committed object, or a fresh one under test.
    println!("cargo::rerun-if-env-changed=HIPLEAK_BPF_OBJECT");
    let object = env::var("HIPLEAK_BPF_OBJECT").unwrap_or_else(|_| "hipleak.bpf.o".into());
    println!("cargo::rustc-env=EMBEDDED_BPF_OBJECT={object}");
    compile_nvml_helper();
}

/// As a shared object with an entry point, whose weak symbols every linker leaves to the loader.
fn compile_nvml_helper() {
    const SOURCE: &str = "src/collect/gpu/nvml/helper.c";
    const FLAGS: &str = "-Os -s -Wall -Werror -shared -fPIC -nostartfiles -Wl,--entry=start";
    println!("cargo::rerun-if-changed={SOURCE}");
    let program = Path::new(&env::var_os("OUT_DIR").expect("cargo sets this")).join("nvml-helper");
    let mut cc = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
    cc.args(FLAGS.split(' ')).arg(SOURCE).arg("-o").arg(program);
    assert!(
        cc.status().is_ok_and(|status| status.success()),
        "{cc:?} failed"
    );
}
