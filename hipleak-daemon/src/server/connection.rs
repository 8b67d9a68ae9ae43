//! The life of one connection: handshake, request, password, answer.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::config::Config;
use super::limit::Answering;
use super::passwords::Checker;
use super::reload::LiveConfig;
use super::routes::{self, Response, Routes};

const MAX_HEADER_BYTES: usize = 16 * 1024;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\nThis port speaks TLS: use https.\n";

/// How long a client may take, from the moment it connects.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// To finish the handshake, send its request and have its password checked.
    pub request: Duration,
    /// To read the answer as well.
    pub total: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            request: Duration::from_secs(10),
            total: Duration::from_secs(30),
        }
    }
}

/// What all connections share.
pub struct Handler {
    pub routes: Routes,
    pub config: LiveConfig,
    pub passwords: Checker,
    pub timeouts: Timeouts,
}

impl Handler {
    /// Serves one connection, and closes it in time whatever the client does.
    pub async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, answering: Answering) {
        let deadline = async {
            sleep(self.timeouts.request).await;
            if answering.load(Ordering::Relaxed) {
                sleep(self.timeouts.total.saturating_sub(self.timeouts.request)).await;
            }
        };
        // Anyone can cause these, so they stay out of the default log.
        tokio::select! {
            result = self.open(stream, &answering) => if let Err(error) = result {
                log::debug!("connection from {peer}: {error:#}");
            },
            () = deadline => log::debug!("connection from {peer}: too slow"),
        }
    }

    async fn open(&self, mut stream: TcpStream, answering: &Answering) -> anyhow::Result<()> {
        // Waiting for the first byte keeps silent clients cheap, and the configuration fresh.
        let mut first = [0];
        if stream.peek(&mut first).await? == 0 {
            return Ok(());
        }
        let config = self.config.current().await;
        let Some(tls) = config.as_ref().and_then(|config| config.tls.as_ref()) else {
            return self.converse(stream, config.as_deref(), answering).await;
        };
        if first != [TLS_HANDSHAKE_RECORD] {
            // Closing on unread input would reset the connection and lose the hint.
            stream.read_buf(&mut Vec::with_capacity(4096)).await?;
            stream.write_all(USE_HTTPS).await?;
            bail!("plain HTTP on a TLS port");
        }
        let stream = tls.accept(stream).await.context("TLS handshake")?;
        self.converse(stream, config.as_deref(), answering).await
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        config: Option<&Config>,
        answering: &Answering,
    ) -> anyhow::Result<()> {
        let service = service_fn(|request| async move {
            let response = self.answer(&request, config).await;
            answering.store(response.status().is_success(), Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        });
        http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .header_read_timeout(None)
            .max_header_size(MAX_HEADER_BYTES)
            // Queues the shared body instead of copying it for each client.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service)
            .await?;
        Ok(())
    }

    async fn answer(&self, request: &Request<Incoming>, config: Option<&Config>) -> Response {
        let Some(config) = config else {
            return routes::text(
                StatusCode::INTERNAL_SERVER_ERROR,
                "The web configuration is unusable: hipleak's log says why.\n",
            );
        };
        // Health checks carry no secrets, and learn nothing about any process.
        if request.uri().path() != routes::HEALTH {
            let credentials = request.headers().get(AUTHORIZATION);
            if !self.passwords.allows(&config.users, credentials).await {
                let mut response = routes::text(
                    StatusCode::UNAUTHORIZED,
                    "The user name or password is missing or wrong.\n",
                );
                let challenge =
                    HeaderValue::from_static(r#"Basic realm="hipleak", charset="UTF-8""#);
                response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
                return response;
            }
        }
        self.routes.answer(request.method(), request.uri()).await
    }
}
