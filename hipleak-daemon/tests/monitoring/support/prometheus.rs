//! A real Prometheus on loopback.

use std::fs;
use std::net::SocketAddr;

use hipleak_testbed::{Process, cache, http, tools};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Prometheus {
    _process: Process,
    _folder: TempDir,
    address: SocketAddr,
}

impl Prometheus {
    /// Starts it with `config`, scraping every four seconds. That is also how long a scrape may take.
    pub fn start(mut config: Value) -> Self {
        config["global"] = json!({"scrape_interval": "4s", "evaluation_interval": "2s"});
        let folder = cache::scratch().unwrap();
        fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = tools::prometheus().unwrap();
        let mut process = Process::spawn(command.current_dir(folder.path()).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
            "--rules.alert.resend-delay=4s",
        ]));
        Self {
            address: super::ready_address(&mut process),
            _process: process,
            _folder: folder,
        }
    }

    /// The series of an instant query. Panics if Prometheus refuses it.
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let encoded: Vec<_> = expression.bytes().map(|b| format!("%{b:02X}")).collect();
        let data = self.api(&format!("query?query={}", encoded.concat()), expression);
        data["result"].as_array().unwrap().clone()
    }

    /// The `data` of an API's reply.
    pub fn api(&self, path: &str, what: &str) -> Value {
        let (status, body) = http::get(self.address, &format!("/api/v1/{path}")).unwrap();
        assert_eq!(status, 200, "{what}: {body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }
}

/// The scrape job `name`, with one target.
pub fn job(name: &str, target: SocketAddr) -> Value {
    json!({"job_name": name, "static_configs": [{"targets": [target]}]})
}
