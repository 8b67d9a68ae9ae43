//! The probe tests: built on the host, run in the guest.

use std::fs;
use std::path::Path;

use anyhow::Result;
use hipleak_testbed::{Release, cache};

use super::job::{Job, quote};
use crate::chore::workspace;
use crate::package::{link_statically, path_of};

/// Parts of the names of the tests that depend most on the kernel, and that emulation finishes
/// in minutes. The others take millions of calls, or test code that no kernel changes.
const CHOSEN: [&str; 12] = [
    "containers::",
    "lifecycle::",
    "eight_threads_create_and_eight_others_destroy",
    "failed_and_empty_calls_count_for_nothing",
    "only_the_last_shutdown_frees_everything",
    "a_library_loaded_later_is_found",
    "an_upgrade_under_a_traced_process",
    "files_replaced_or_deleted_before_the_start",
    "two_copies_in_one_process",
    "signals_leaked_before_the_start",
    "however_it_ends_the_process_runs_on",
    "an_oom_kill_is_forecast",
];

/// The cache's entries that tests of the default ROCm release read, by the start of their names.
const CACHED: [&str; 3] = ["bookworm-libamdhip64", "include", "programs"];

/// Runs the tests whose names contain one of `filters`, else the chosen ones.
pub fn job(hipleak: &Path, profile: &str, filters: &[String]) -> Result<Job> {
    hipleak_testbed::set_up_everything(Release::default())?;
    let built = link_statically("--test=probes", profile)?;
    let filters: Vec<_> = match filters {
        [] => CHOSEN.map(quote).into(),
        given => given.iter().map(quote).collect(),
    };
    let mut job = Job::new(format!("bash probes.sh {}", filters.join(" ")))
        .share_at(&path_of("probes", &built)?, "/opt/probes")
        .share_at(hipleak, path_of("hipleak", &built)?)
        .share(&workspace().join("testbed/programs"))
        .export("HIPLEAK_TESTBED", cache::dir())
        .export("HIPLEAK_TEST_PATIENCE", "300");
    for entry in fs::read_dir(cache::dir())? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if CACHED.iter().any(|start| name.starts_with(start)) {
            job = job.share(&entry.path());
        }
    }
    Ok(job)
}
