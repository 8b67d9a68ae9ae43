//! TLS, client certificates and passwords, against curl and Prometheus.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use hipleak_testbed::{Daemon, Process, http, wait_for, wait_until};
use serde_json::{Value, json};

use crate::support::certificates::Certificates;
use crate::support::prometheus::{Prometheus, job};
use crate::support::{HIPLEAK, logged_address};

const PAIR: &str = "cert_file: server.crt, key_file: server.key";
const VERIFY: &str = "client_auth_type: RequireAndVerifyClientCert, client_ca_file: ca.crt";

/// Writes the web configuration beside the certificates, which it names by relative paths.
fn configure(certificates: &Certificates, tls: &str, rest: &str) -> PathBuf {
    let path = certificates.path("web.yml");
    fs::write(&path, format!("tls_server_config: {{{tls}}}\n{rest}")).unwrap();
    path
}

struct Secured<'a> {
    daemon: Process,
    address: SocketAddr,
    certificates: &'a Certificates,
}

impl<'a> Secured<'a> {
    fn start(certificates: &'a Certificates, tls: &str, rest: &str) -> Self {
        let config = configure(certificates, tls, rest);
        let mut daemon = Daemon::builder(HIPLEAK)
            .args(["--web.config.file".as_ref(), config.as_os_str()])
            .args(["--state-dir".into(), certificates.path("state")])
            .spawn();
        Self {
            address: logged_address(&mut daemon, "listening on https://"),
            daemon,
            certificates,
        }
    }

    /// Whether curl gets metrics with these options.
    fn serves(&self, options: &str) -> bool {
        let output = Command::new("curl")
            .current_dir(self.certificates.path(""))
            .args(["--disable", "--noproxy", "*", "--max-time", "60"])
            .args(options.split(' '))
            .arg(format!("https://{}/metrics", self.address))
            .output()
            .expect("curl is installed");
        let served = String::from_utf8_lossy(&output.stdout).contains("hipleak_build_info");
        assert!(!served || output.status.success(), "{output:?}");
        served
    }

    fn serves_client(&self, name: &str) -> bool {
        self.serves(&format!(
            "--cacert ca.crt --cert {name}.crt --key {name}.key"
        ))
    }
}

#[test]
#[ignore = "needs root, openssl and Prometheus; run cargo xtask test"]
fn prometheus_gets_metrics_only_with_the_right_password_and_certificate() {
    let certificates = Certificates::new();
    certificates.authority("other-ca");
    certificates.issue("scraper", "ca", "DNS:prometheus.test");
    certificates.issue("impostor", "other-ca", "DNS:prometheus.test");
    let hash = bcrypt::hash_with_salt("secret", 4, [1; 16]).unwrap();
    let users = format!("basic_auth_users: {{prometheus: {hash}}}");
    let server = Secured::start(&certificates, &format!("{PAIR}, {VERIFY}"), &users);

    let cases = [
        ("right", Some("secret"), Some("scraper")),
        ("wrong-password", Some("guess"), Some("scraper")),
        ("no-password", None, Some("scraper")),
        ("wrong-certificate", Some("secret"), Some("impostor")),
        ("no-certificate", Some("secret"), None),
    ];
    let jobs = cases.map(|(name, password, client)| {
        let mut job = job(name, server.address);
        job["scheme"] = json!("https");
        job["tls_config"]["ca_file"] = json!(certificates.path("ca.crt"));
        if let Some(client) = client {
            job["tls_config"]["cert_file"] = json!(certificates.path(&format!("{client}.crt")));
            job["tls_config"]["key_file"] = json!(certificates.path(&format!("{client}.key")));
        }
        if let Some(password) = password {
            job["basic_auth"] = json!({"username": "prometheus", "password": password});
        }
        job
    });
    let prometheus = Prometheus::start(json!({"scrape_configs": jobs}));
    // A scrape that merely timed out on a busy machine shows nothing.
    for (job, answer) in [
        ("wrong-password", "401"),
        ("no-password", "401"),
        ("wrong-certificate", "remote error: tls"),
        ("no-certificate", "remote error: tls"),
    ] {
        wait_until(&format!("{answer:?} for {job}"), || {
            let targets = prometheus.api("targets", "the targets");
            let mut targets = targets["activeTargets"].as_array().unwrap().iter();
            targets.any(|t| t["scrapePool"] == job && text(&t["lastError"]).contains(answer))
        });
    }
    let fed = wait_for("metrics in Prometheus", || {
        let fed = prometheus.query("last_over_time(hipleak_build_info[1h])");
        (!fed.is_empty()).then_some(fed)
    });
    let jobs: Vec<_> = fed.iter().map(|s| &s["metric"]["job"]).collect();
    assert_eq!(jobs, ["right"]);
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
#[ignore = "needs root, openssl and curl; run cargo xtask test"]
fn only_clients_with_an_allowed_name_get_in() {
    let certificates = Certificates::new();
    let names = "client_allowed_sans: [a.prom.test, 'spiffe://test/prom', 127.0.0.9]";
    let server = Secured::start(&certificates, &format!("{PAIR}, {VERIFY}, {names}"), "");
    for (names, allowed) in [
        ("DNS:other.test,DNS:a.prom.test", true),
        ("URI:spiffe://test/prom", true),
        ("IP:127.0.0.9", true),
        ("DNS:b.prom.test", false),
        ("DNS:*.prom.test", false),
        ("URI:spiffe://test/prom/x", false),
        ("IP:127.0.0.1", false),
    ] {
        certificates.issue("client", "ca", names);
        assert_eq!(server.serves_client("client"), allowed, "{names}");
    }
    certificates.authority("other-ca");
    certificates.issue("impostor", "other-ca", "DNS:a.prom.test");
    assert!(!server.serves_client("impostor"));

    configure(&certificates, &format!("{PAIR}, {VERIFY}"), "");
    wait_until("the loss of the list to close the port", || {
        assert!(!server.serves_client("client"));
        let log = server.daemon.stderr();
        log.contains("no longer sets client_allowed_sans")
    });
}

#[test]
#[ignore = "needs root, openssl and curl; run cargo xtask test"]
fn a_renewed_certificate_is_used_and_a_broken_one_closes_the_port() {
    let certificates = Certificates::new();
    let server = Secured::start(&certificates, PAIR, "basic_auth_users:");
    assert!(server.daemon.stderr().contains("serves whoever reaches it"));
    assert!(server.serves("--cacert ca.crt"));
    let (status, hint) = http::get(server.address, "/metrics").unwrap();
    assert_eq!((status, hint.contains("use https")), (400, true));

    fs::write(certificates.path("server.key"), "").unwrap();
    wait_until("the port to close", || !server.serves("--cacert ca.crt"));
    let (status, body) = http::get(server.address, "/metrics").unwrap();
    assert_eq!((status, body.contains("hipleak_")), (500, false));

    certificates.authority("new-ca");
    certificates.issue("server", "new-ca", "IP:127.0.0.1");
    wait_until("the renewal", || server.serves("--cacert new-ca.crt"));
    assert!(!server.serves("--cacert ca.crt"));
}

#[test]
#[ignore = "needs root, openssl and curl; run cargo xtask test"]
fn versions_are_bounded_and_an_rsa_key_may_be_given_in_place() {
    const OLD: &str = "--cacert ca.crt --tls-max 1.2";
    const NEW: &str = "--cacert ca.crt --tlsv1.3";
    let certificates = Certificates::new();
    certificates.openssl("genrsa -traditional -out rsa.key 2048");
    certificates.openssl(
        "req -x509 -key rsa.key -out rsa.crt -subj /CN=rsa -CA ca.crt -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1",
    );
    let [cert, key] = ["rsa.crt", "rsa.key"].map(|file| {
        let pem = fs::read_to_string(certificates.path(file)).unwrap();
        json!(pem.replace('\n', "\r\n"))
    });
    let pair = format!("cert: {cert}, key: {key}");
    let server = Secured::start(&certificates, &pair, "");
    assert!(server.serves(OLD) && server.serves(NEW));
    for (bound, kept, dropped) in [
        ("min_version: TLS13", NEW, OLD),
        ("max_version: TLS12", OLD, NEW),
    ] {
        configure(&certificates, &format!("{pair}, {bound}"), "");
        wait_until(bound, || !server.serves(dropped));
        assert!(server.serves(kept), "{bound}");
    }
}

#[test]
#[ignore = "needs openssl; run cargo xtask test"]
fn mistakes_with_certificates_are_named() {
    let certificates = Certificates::new();
    certificates.openssl("pkey -in server.key -aes128 -passout pass:secret -out locked.key");
    certificates.openssl("genrsa -out weak.key 1024");
    let key = |file| format!("cert_file: server.crt, key_file: {file}");
    let pair = |keys| format!("{PAIR}, {keys}");
    let names = |list| format!("{PAIR}, {VERIFY}, client_allowed_sans: [{list}]");
    for (tls, cause) in [
        (key("ca.key"), "the key is not the first certificate's"),
        (key("locked.key"), "no unencrypted PEM private key"),
        (key("weak.key"), "RSA of 2048"),
        (key("''"), "key_file is missing"),
        (pair("client_ca_file: ca.crt"), "would have no effect"),
        (pair("client_allowed_sans: [a]"), "would have no effect"),
        (
            pair("client_auth_type: RequireAndVerifyClientCert"),
            "client_ca_file is missing",
        ),
        (pair("min_version: TLS13, max_version: TLS12"), "is above"),
        (names(""), "nobody could connect"),
        (names("a@b.test"), "`a@b.test` are not supported"),
    ] {
        let config = configure(&certificates, &tls, "");
        let bound = hipleak_daemon::server::Server::bind(([127, 0, 0, 1], 0).into(), Some(&config));
        let error = format!("{:#}", bound.unwrap_err());
        assert!(error.contains(cause), "{tls}: {error}");
    }
}
