//! Tests of what `packaging/` ships. The real Kubernetes, Slurm and systemd run in `cargo xtask vm`.

mod chart;
mod recipes;

use super::{VERSION, source};

#[test]
fn every_file_that_names_the_version_names_this_one() {
    for (path, words) in [
        ("packaging/deb/changelog", format!("hipleak ({VERSION}-1) ")),
        (
            "packaging/helm/hipleak/Chart.yaml",
            format!("\nversion: {VERSION}\nappVersion: {VERSION}\n"),
        ),
    ] {
        assert!(source(path).unwrap().contains(&words), "{path}");
    }
}
