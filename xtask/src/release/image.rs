//! The container image: an OCI archive, written without a container tool, and its Containerfile.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::stage::{BINARY, DOCS};
use super::{VERSION, put, source, tar};
use crate::chore::{output, run};

/// The host's `/` is mounted at `/host`.
const ENVIRONMENT: [&str; 5] = [
    "PATH=/usr/bin",
    "GLIBC_TUNABLES=glibc.malloc.tcache_count=0",
    "HIPLEAK_WEB_LISTEN_ADDRESS=0.0.0.0:10477",
    "HIPLEAK_PATH_ROOTFS=/host",
    "HIPLEAK_PATH_SYSFS=/host/sys",
];

pub fn write(staged: &Path, dist: &Path) -> Result<()> {
    let containerfile = source("packaging/Containerfile")?
        .replace("@VERSION@", VERSION)
        .replace("@ENVIRONMENT@", &ENVIRONMENT.join(" \\\n    "));
    put(&dist.join("Containerfile"), containerfile)?;

    let layout = tempfile::tempdir()?;
    lay_out(staged, layout.path())?;
    let archive = dist.join(format!("hipleak-{VERSION}-image.tar"));
    let contents = ["oci-layout", "index.json", "manifest.json", "blobs"];
    run(tar(&archive, layout.path()).args(contents))
}

/// Fills `dir` as the OCI image layout says.
fn lay_out(staged: &Path, dir: &Path) -> Result<()> {
    let layer = dir.join("layer");
    run(tar(&layer, staged).args([BINARY, DOCS]))?;
    let diff_id = digest(&layer)?;
    run(Command::new("gzip").arg("--no-name").arg(&layer))?;
    let layer = add_blob(dir, "layer.v1.tar+gzip", fs::read(dir.join("layer.gz"))?)?;

    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/bin/hipleak"],
            "Cmd": ["serve"],
            "Env": ENVIRONMENT,
            "ExposedPorts": {"10477/tcp": {}},
            "Labels": {
                "org.opencontainers.image.title": "hipleak",
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [diff_id]},
    });
    let config = add_blob(dir, "config.v1+json", config.to_string())?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": config,
        "layers": [layer],
    });
    let mut manifest = add_blob(dir, "manifest.v1+json", manifest.to_string())?;
    let name = format!("localhost/hipleak:{VERSION}");
    manifest["annotations"] = json!({
        "org.opencontainers.image.ref.name": name,
        "io.containerd.image.name": name,
    });

    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    put(&dir.join("index.json"), index.to_string())?;
    put(&dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    // `docker load` reads this instead.
    let docker = json!([{"Config": path(&config), "RepoTags": [name], "Layers": [path(&layer)]}]);
    put(&dir.join("manifest.json"), docker.to_string())
}

/// Stores `bytes` under their digest, and returns their descriptor.
fn add_blob(dir: &Path, kind: &str, bytes: impl AsRef<[u8]>) -> Result<Value> {
    let unnamed = dir.join("blobs/sha256/unnamed");
    put(&unnamed, &bytes)?;
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": digest(&unnamed)?,
        "size": bytes.as_ref().len(),
    });
    fs::rename(unnamed, dir.join(path(&descriptor)))?;
    Ok(descriptor)
}

fn path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}

fn digest(file: &Path) -> Result<String> {
    let line = output(Command::new("sha256sum").stdin(fs::File::open(file)?))?;
    let sum = line.get(..64).context("sha256sum printed no sum")?;
    Ok(format!("sha256:{sum}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_leads_by_true_digests_to_the_binary() {
        let [staged, dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (staged, dir) = (staged.path(), dir.path());
        put(&staged.join(BINARY), "the binary").unwrap();
        put(&staged.join(DOCS).join("LICENSE-MIT"), "").unwrap();
        lay_out(staged, dir).unwrap();

        let follow = |descriptor: &Value| {
            let blob = dir.join(path(descriptor));
            assert_eq!(digest(&blob).unwrap(), descriptor["digest"]);
            assert_eq!(blob.metadata().unwrap().len(), descriptor["size"]);
            blob
        };
        let read = |file: &Path| serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap();
        let manifest = read(&follow(&read(&dir.join("index.json"))["manifests"][0]));
        let config = read(&follow(&manifest["config"]));
        let script = r#"gunzip <"$0" >plain && tar -xOf plain "${1#/}""#;
        let mut unpack = Command::new("sh");
        unpack.args(["-c", script]).current_dir(dir);
        unpack.arg(follow(&manifest["layers"][0]));
        unpack.arg(config["config"]["Entrypoint"][0].as_str().unwrap());
        assert_eq!(output(&mut unpack).unwrap(), "the binary");
        let plain = digest(&dir.join("plain")).unwrap();
        assert_eq!(plain, config["rootfs"]["diff_ids"][0]);
    }

    #[test]
    fn the_image_sets_only_variables_that_serve_reads() {
        let settings = crate::release::settings::render(&hipleak_daemon::cli::command());
        for (name, _) in ENVIRONMENT.iter().filter_map(|pair| pair.split_once('=')) {
            let is_read = settings.contains(&format!("\n#{name}="));
            assert_eq!(is_read, name.starts_with("HIPLEAK_"), "{name}");
        }
    }
}
