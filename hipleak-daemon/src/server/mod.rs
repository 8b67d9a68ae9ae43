//! The HTTP port, with `/metrics`, `/health`, a summary page and optionally the reports, and the Unix [`socket`].
//!
//! A connection carries one request. That costs a TLS handshake a scrape, and in return no client
//! outlives a change of the web configuration, and every connection has a fixed time to live.

mod config;
mod connection;
mod limit;
mod listen;
pub(crate) mod lookup;
mod name;
mod passwords;
mod reload;
mod reports;
mod routes;
pub mod socket;
#[cfg(test)]
mod tests;
mod tls;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use listen::parse_listen_address;
pub(crate) use name::Name;
pub(crate) use reports::parse_external_url;
use tokio::net::TcpListener;

use self::connection::{Handler, Timeouts};
use self::limit::Connections;
use self::passwords::Checker;
use self::reload::LiveConfig;
use self::reports::Reports;
use self::routes::Routes;
use crate::model::Snapshot;

/// The latest snapshot. Readers clone the `Arc` and let go, so none can delay the main loop.
pub type Latest = tokio::sync::watch::Receiver<Arc<Snapshot>>;

/// How long `/health` waits for a new snapshot: the longest `--interval`, and 20 s more.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(50);

/// A bound port that is ready to serve.
#[derive(Debug)]
pub struct Server {
    listener: std::net::TcpListener,
    url: String,
    config: LiveConfig,
    timeouts: Timeouts,
    stale_after: Duration,
    reports: Option<Reports>,
}

impl Server {
    /// Reads the web configuration and takes the port. Needs no runtime.
    pub fn bind(address: SocketAddr, config_file: Option<&Path>) -> anyhow::Result<Self> {
        let (config, tls) = LiveConfig::load(config_file)?;
        let listener = listen::bind(address)?;
        let scheme = if tls { "https" } else { "http" };
        Ok(Self {
            url: format!("{scheme}://{}", listener.local_addr()?),
            listener,
            config,
            timeouts: Timeouts::default(),
            stale_after: STALE_AFTER,
            reports: None,
        })
    }

    /// Serves the reports too, and with them stacks and paths.
    pub(crate) fn serve_reports(&mut self, state_dir: &Path, external_url: Option<String>) {
        if !self.config.has_file() {
            log::warn!(
                "--web.reports shows call stacks and paths to whoever reaches {}. Set a password with --web.config.file",
                self.url
            );
        }
        self.reports = Some(Reports::new(state_dir.to_owned(), external_url));
    }

    /// Where it listens, such as `http://127.0.0.1:10477`.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// Answers requests until dropped. The runtime needs its I/O and time drivers.
    pub async fn serve(self, latest: Latest) {
        let listener = match TcpListener::from_std(self.listener) {
            Ok(listener) => listener,
            Err(error) => return log::error!("cannot serve {}: {error}", self.url),
        };
        let handler = Arc::new(Handler {
            routes: Routes::new(latest, self.stale_after, self.reports),
            config: self.config,
            passwords: Checker::default(),
            timeouts: self.timeouts,
        });
        let mut connections = Connections::default();
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => connections.admit(peer.ip(), |answering| {
                    Arc::clone(&handler).serve(stream, peer, answering)
                }),
                // Out of descriptors or memory: trying again at once would spin.
                Err(error) => {
                    log::warn!("cannot accept a connection on {}: {error}", self.url);
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
            // Lets the newcomer speak, and whoever made room close, before the next one enters.
            tokio::task::yield_now().await;
        }
    }
}
