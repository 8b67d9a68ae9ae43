//! A real Alertmanager on loopback, and the webhook that it notifies.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use hipleak_testbed::{Process, cache, patience, tools};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Alertmanager {
    _process: Process,
    _folder: TempDir,
    pub address: SocketAddr,
    webhook: TcpListener,
    /// The latest form of each alert, by the fingerprint of its labels.
    received: BTreeMap<String, Value>,
}

impl Alertmanager {
    /// Starts it with one route, which passes on every alert at once and inhibits none.
    pub fn start() -> Self {
        let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
        webhook.set_nonblocking(true).unwrap();
        let url = format!("http://{}/", webhook.local_addr().unwrap());
        let config = json!({
            "route": {
                "receiver": "test",
                "group_by": ["..."],
                "group_wait": "0s",
                "group_interval": "2s",
                "repeat_interval": "4s",
            },
            "receivers": [{"name": "test", "webhook_configs": [{"url": url}]}],
        });
        let folder = cache::scratch().unwrap();
        fs::write(folder.path().join("alertmanager.yml"), config.to_string()).unwrap();
        let mut command = tools::alertmanager().unwrap();
        let mut process = Process::spawn(command.current_dir(folder.path()).args([
            "--config.file=alertmanager.yml",
            "--storage.path=data",
            "--web.listen-address=127.0.0.1:0",
            "--cluster.listen-address=",
        ]));
        Self {
            address: super::ready_address(&mut process),
            _process: process,
            _folder: folder,
            webhook,
            received: BTreeMap::new(),
        }
    }

    /// Every distinct alert that has reached the webhook so far.
    pub fn received(&mut self) -> Vec<Value> {
        while let Ok((stream, _)) = self.webhook.accept() {
            for alert in read_notification(&stream)["alerts"].as_array().unwrap() {
                let identity = alert["fingerprint"].to_string();
                self.received.insert(identity, alert.clone());
            }
        }
        self.received.values().cloned().collect()
    }
}

fn read_notification(mut stream: &TcpStream) -> Value {
    stream.set_read_timeout(Some(patience())).unwrap();
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|l| l.strip_prefix("Content-Length: "));
    let body = serde_json::from_reader(reader.take(length.unwrap().parse().unwrap())).unwrap();
    // Alertmanager may have given up waiting; it then sends the alert again.
    let _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n");
    body
}
