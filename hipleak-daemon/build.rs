//! Chooses the BPF object to embed: the committed one, or a fresh one under test.

fn main() {
    println!("cargo::rerun-if-env-changed=HIPLEAK_BPF_OBJECT");
    let object = std::env::var("HIPLEAK_BPF_OBJECT").unwrap_or_else(|_| "hipleak.bpf.o".into());
    println!("cargo::rustc-env=EMBEDDED_BPF_OBJECT={object}");
}
