//! The HTTP port: `/metrics`, `/health` and a summary page.
//!
//! A connection carries one request. That costs a TLS handshake a scrape, and in return no client
//! outlives a change of the web configuration, and every connection has a fixed time to live.

mod config;
mod connection;
mod listen;
mod passwords;
mod reload;
mod routes;
mod seats;
#[cfg(test)]
mod tests;
mod tls;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use listen::parse_listen_address;
use tokio::net::TcpListener;

use self::connection::{Site, Timeouts};
use self::reload::LiveConfig;
use self::seats::Seats;
use crate::model::Latest;

/// A bound port that is ready to serve.
#[derive(Debug)]
pub struct Server {
    listener: std::net::TcpListener,
    url: String,
    config: LiveConfig,
    timeouts: Timeouts,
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
        })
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
        let site = Arc::new(Site::new(latest, self.config, self.timeouts));
        let mut seats = Seats::default();
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => seats.admit(peer.ip(), |answering| {
                    Arc::clone(&site).serve(stream, peer, answering)
                }),
                // Out of descriptors or memory: trying again at once would spin.
                Err(error) => {
                    log::warn!("cannot accept a connection on {}: {error}", self.url);
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
            // Lets the newcomer speak, and whoever lost a seat close, before the next one enters.
            tokio::task::yield_now().await;
        }
    }
}
