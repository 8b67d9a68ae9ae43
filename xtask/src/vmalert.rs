//! `cargo xtask vmalert`: the rules' tests in a current vmalert. It moves, so CI does not run this.

use anyhow::Result;
use hipleak_testbed::debian::{Dependencies, Suite, unpack};

use crate::chore::{self, workspace};
use crate::release::{put, source};

const GROUP: &str = "\n  - name: ";

pub fn run() -> Result<()> {
    let root = unpack(Suite::Sid, &["victoria-metrics"], Dependencies::All)?;
    let rules = workspace().join("dashboards/alerts.yml");
    let mut load = root.command("usr/bin/vmalert");
    chore::output(load.args(["-dryRun", "-rule"]).arg(&rules))?;

    // Its tool takes external labels only for a whole file.
    let tests = source("dashboards/alerts.test.yml")?.replace("promql_", "metricsql_");
    let groups = tests.split(GROUP);
    let (labelled, plain): (Vec<_>, _) = groups.partition(|text| text.contains("external_labels:"));
    for name in labelled.iter().filter_map(|text| text.lines().next()) {
        eprintln!("NOT RUN, for its external labels: {name}");
    }
    let dir = tempfile::tempdir()?;
    put(&dir.path().join("tests.yml"), plain.join(GROUP))?;
    std::fs::copy(rules, dir.path().join("alerts.yml"))?;

    let mut test = root.command("usr/bin/vmalert-tool");
    test.args(["unittest", "--disableAlertgroupLabel", "--files=tests.yml"]);
    chore::run(test.current_dir(&dir))
}
