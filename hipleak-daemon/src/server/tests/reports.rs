//! `--web.reports`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::passwords::hash;
use super::{Running, bind, config_file, eventually};
use crate::output::fixtures;
use crate::store::Store;

#[test]
fn without_the_setting_no_stack_or_path_leaves_by_the_port() {
    let server = Running::new(bind(None).unwrap());
    server.publish(&fixtures::urgent_host());
    assert_eq!(server.get("/report/61002").status, 404);
    for path in ["/", "/metrics", "/report/61002"] {
        let body = server.get(path).body;
        for secret in ["server.py", "/opt/", "report/", "hipleak_report_info"] {
            assert!(!body.contains(secret), "{secret} is in {path}");
        }
    }
}

#[test]
fn the_metric_and_the_page_lead_to_reports_behind_the_password() {
    let dir = tempfile::tempdir().unwrap();
    Store::open(dir.path(), None).keep_report(fixtures::dead());
    let file = config_file(format!("basic_auth_users:\n  ann: {}\n", hash("x")));
    let mut server = bind(Some(file.path())).unwrap();
    server.serve_reports(dir.path(), Some("https://gpu7:1".into()));
    let server = Running::new(server);
    let header = format!(
        "Authorization: Basic {}\r\n",
        BASE64_STANDARD.encode("ann:x")
    );
    let get = |path: &str| server.ask(&format!("GET {path}"), &header);

    let series = "hipleak_report_info{pid=\"61002\",comm=\"vllm\",caller=\"server.py:212 in handle → \
                  cuMemAlloc_v2\",url=\"https://gpu7:1/report/61002\"} 1";
    eventually(|| {
        server.publish(&fixtures::urgent_host());
        get("/metrics").body.contains(series)
    });
    let scrape = get("/metrics").body;
    assert!(
        scrape.contains("pid=\"60110\",comm=\"vllm\",caller=\"server.py")
            && !scrape.contains("/report/1873")
    );
    assert!(get("/").body.contains("href=\"report/61002\""));

    assert_eq!(server.get("/report/61002").status, 401);
    assert!(
        get("/report/61002")
            .body
            .contains("runs out of VRAM in 29 s to 38 s")
    );
    let stored = get("/report/60110?format=md");
    assert!(stored.body.starts_with("# ") && stored.body.contains("ran out of GPU memory"));
    assert_eq!(get("/report/60110?format=pdf").status, 400);
    for id in [
        "9",
        "",
        "vllm",
        "61002@2",
        "61002/x",
        "../history.json",
        "99999999999",
    ] {
        assert_eq!(get(&format!("/report/{id}")).status, 404, "{id}");
    }
}
