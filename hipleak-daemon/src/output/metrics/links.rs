//! The metric that `--web.reports` adds to a scrape.

use super::process_labels;
use super::series::info;

/// Where a process's report is, and the caller that it names.
pub(crate) struct Link {
    pub pid: u32,
    pub comm: String,
    pub caller: String,
    pub url: String,
}

pub(crate) fn links(out: &mut Vec<u8>, links: &[Link]) {
    info(
        out,
        "hipleak_report_info",
        "The caller and the report's address of a process that grows, is critical or lately died.",
        links.iter().map(|link| {
            process_labels(
                link.pid,
                &link.comm,
                &[("caller", &link.caller), ("url", &link.url)],
            )
        }),
    );
}
