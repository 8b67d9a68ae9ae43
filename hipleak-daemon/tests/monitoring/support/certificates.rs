//! Keys and certificates that last as long as a test.

use std::path::PathBuf;
use std::process::Command;

use hipleak_testbed::{cache, command};
use tempfile::TempDir;

/// A folder of `NAME.crt` and `NAME.key`, with the authority `ca` and its `server` to begin with.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let certificates = Self(cache::scratch().unwrap());
        certificates.authority("ca");
        certificates.issue("server", "ca", "IP:127.0.0.1");
        certificates
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn authority(&self, name: &str) {
        self.make(name, "-addext basicConstraints=critical,CA:TRUE");
    }

    /// Has `authority` sign a new key for `names`, such as `DNS:a.test,IP:127.0.0.1`.
    pub fn issue(&self, name: &str, authority: &str, names: &str) {
        let signer = format!("-CA {authority}.crt -CAkey {authority}.key");
        self.make(name, &format!("{signer} -addext subjectAltName={names}"));
    }

    /// Runs `openssl` in the folder.
    pub fn openssl(&self, arguments: &str) {
        let mut openssl = Command::new("openssl");
        openssl
            .current_dir(self.0.path())
            .args(arguments.split(' '));
        command::output(openssl.env("OPENSSL_CONF", "/dev/null")).unwrap();
    }

    fn make(&self, name: &str, options: &str) {
        self.openssl(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 \
             -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        ));
    }
}
