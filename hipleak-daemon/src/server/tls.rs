//! The `tls_server_config` section, and the handshake that it asks for.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig, version};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use webpki::EndEntityCert;

use super::config::read_text;
use crate::text::printable;

const MAX_PEM_BYTES: u64 = 1024 * 1024;
/// One TLS record: all that a slow reader's connection holds encrypted.
const BUFFER_BYTES: usize = 16 * 1024;

/// The section as written. An empty string is the same as a missing key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "keys such as cert_file")]
pub struct TlsSection {
    cert_file: String,
    key_file: String,
    client_ca_file: String,
    cert: String,
    key: String,
    client_ca: String,
    client_auth_type: ClientAuth,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
}

/// The toolkit's other policies let in clients that nobody vouches for.
#[derive(Default, Deserialize, PartialEq)]
enum ClientAuth {
    #[default]
    #[serde(alias = "")]
    NoClientCert,
    RequireAndVerifyClientCert,
}

#[derive(Clone, Copy, Deserialize, PartialEq, PartialOrd)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls12,
    Tls13,
}

/// The section, ready for handshakes.
#[derive(Debug)]
pub struct Tls {
    server: Arc<ServerConfig>,
    verifies_clients: bool,
    allowed_names: Option<Vec<String>>,
}

impl TlsSection {
    /// Reads the files that it names, relative to the configuration's folder.
    pub fn load(self, folder: &Path) -> anyhow::Result<Tls> {
        let chain = pem("cert", &self.cert, &self.cert_file, folder, certificates)?;
        let key = pem("key", &self.key, &self.key_file, folder, private_key)?;
        let allowed =
            self.min_version.unwrap_or(Version::Tls12)..=self.max_version.unwrap_or(Version::Tls13);
        ensure!(
            !allowed.is_empty(),
            "min_version is above max_version. Remove one of them"
        );
        let versions: Vec<_> = [
            (Version::Tls13, &version::TLS13),
            (Version::Tls12, &version::TLS12),
        ]
        .into_iter()
        .filter_map(|(name, version)| allowed.contains(&name).then_some(version))
        .collect();

        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is far lighter to build and link"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = self.client_verifier(folder, &provider)?;
        let verifies_clients = clients.client_auth_mandatory();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key)
            .map_err(|error| explain_pair(&error))?;
        server.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // A resumed session would skip the check of a certificate that has since expired.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Tls {
            server: Arc::new(server),
            verifies_clients,
            allowed_names: self.client_allowed_sans,
        })
    }

    fn client_verifier(
        &self,
        folder: &Path,
        provider: &Arc<CryptoProvider>,
    ) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
        let (inline, file) = (&self.client_ca, &self.client_ca_file);
        if self.client_auth_type == ClientAuth::NoClientCert {
            ensure!(
                inline.is_empty() && file.is_empty() && self.client_allowed_sans.is_none(),
                "client_ca_file and client_allowed_sans would have no effect. \
                 Add `client_auth_type: RequireAndVerifyClientCert`"
            );
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        if let Some(names) = &self.client_allowed_sans {
            ensure!(
                !names.is_empty(),
                "client_allowed_sans is empty, so nobody could connect. List a name or remove it"
            );
            for name in names {
                ensure!(
                    name.contains(':') || !name.contains('@'),
                    "client_allowed_sans: e-mail addresses such as `{}` are not supported. \
                     Use a DNS name, an IP address or a URI",
                    printable(name)
                );
            }
        }
        let roots = pem("client_ca", inline, file, folder, authorities)?;
        Ok(
            WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(provider))
                .build()?,
        )
    }
}

impl Tls {
    pub fn verifies_clients(&self) -> bool {
        self.verifies_clients
    }

    pub fn restricts_names(&self) -> bool {
        self.allowed_names.is_some()
    }

    /// Shakes hands, and fails unless the client is one that the configuration allows.
    pub async fn accept(&self, stream: TcpStream) -> anyhow::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(Arc::clone(&self.server));
        let mut stream = acceptor.accept(stream).await?;
        let session = stream.get_mut().1;
        session.set_buffer_limit(Some(BUFFER_BYTES));
        if let Some(names) = &self.allowed_names {
            let leaf = session.peer_certificates().and_then(<[_]>::first);
            ensure!(
                leaf.is_some_and(|leaf| names.iter().any(|name| is_for(leaf, name))),
                "the client's certificate has none of client_allowed_sans"
            );
        }
        Ok(stream)
    }
}

/// Names match exactly, as in the toolkit: a wildcard certificate is not one for every scraper.
fn is_for(certificate: &CertificateDer, name: &str) -> bool {
    EndEntityCert::try_from(certificate).is_ok_and(|certificate| match name.parse::<IpAddr>() {
        Ok(address) => certificate
            .verify_is_valid_for_subject_name(&address.into())
            .is_ok(),
        Err(_) => certificate
            .valid_dns_names()
            .chain(certificate.valid_uri_names())
            .any(|own| own == name),
    })
}

/// Parses PEM text that is given either in place as `NAME`, or as `NAME_file`.
fn pem<T>(
    name: &str,
    inline: &str,
    file: &str,
    folder: &Path,
    parse: fn(&str) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    match (inline, file) {
        ("", "") => bail!("{name}_file is missing. Add it"),
        (text, "") => parse(text).context(name.to_owned()),
        // The message for a missing file would copy the key into the log.
        ("", file) if file.contains("-----") => {
            bail!("{name}_file takes a path. Give PEM text as `{name}`")
        }
        ("", file) => {
            let path = folder.join(file);
            read_text(&path, MAX_PEM_BYTES)
                .and_then(|text| parse(&text))
                .with_context(|| format!("{name}_file {}", printable(path.display().to_string())))
        }
        _ => bail!("both {name} and {name}_file are set. Keep one"),
    }
}

fn certificates(text: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty())
        .context("it holds no whole PEM certificate. Give one that starts with BEGIN CERTIFICATE")
}

fn private_key(text: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(text.as_bytes()).ok().context(
        "it holds no unencrypted PEM private key. `openssl pkey -in OLD -out NEW` converts one",
    )
}

fn authorities(text: &str) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(text)? {
        roots
            .add(certificate)
            .context("one of its certificates is damaged. Replace it")?;
    }
    Ok(roots)
}

fn explain_pair(error: &rustls::Error) -> anyhow::Error {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("the key is not the first certificate's. Give a pair that belongs together")
        }
        rustls::Error::InvalidCertificate(_) => anyhow!(
            "the certificate is unusable ({error}). Issue an X.509 v3 one, with a subjectAltName"
        ),
        _ => anyhow!(
            "the key is unusable ({error}). Use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
        ),
    }
}
