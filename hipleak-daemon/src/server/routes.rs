//! What each path answers.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use tokio::sync::watch;

use super::Latest;
use crate::model::Snapshot;
use crate::output::{metrics, page};

pub const HEALTH: &str = "/health";

/// The page shows names that traced processes choose, so nothing in it may run or be fetched.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; \
                      form-action 'none'; frame-ancestors 'none'";

pub type Response = hyper::Response<Full<Bytes>>;

/// The paths, over the latest snapshot.
pub struct Routes {
    latest: Latest,
    /// When `latest` goes stale. The wall clock of `taken_at` can be stepped.
    fresh_until: watch::Receiver<Instant>,
    metrics: Rendering,
    page: Rendering,
}

impl Routes {
    pub fn new(latest: Latest, stale_after: Duration) -> Self {
        let (renew, fresh_until) = watch::channel(Instant::now() + stale_after);
        let mut news = latest.clone();
        tokio::spawn(async move {
            while news.changed().await.is_ok() && renew.send(Instant::now() + stale_after).is_ok() {
            }
        });
        Self {
            latest,
            fresh_until,
            metrics: Rendering::default(),
            page: Rendering::default(),
        }
    }

    /// Answers a request that has been let in. hyper leaves out the body for HEAD.
    pub fn answer(&self, method: &Method, path: &str) -> Response {
        if method != Method::GET && method != Method::HEAD {
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "Use GET or HEAD.\n");
            let methods = HeaderValue::from_static("GET, HEAD");
            response.headers_mut().insert(header::ALLOW, methods);
            return response;
        }
        let snapshot = Arc::clone(&self.latest.borrow());
        let stalled =
            self.latest.has_changed().is_err() || *self.fresh_until.borrow() < Instant::now();
        match path {
            "/metrics" => {
                let body = self.metrics.of(&snapshot, metrics::render);
                respond(StatusCode::OK, metrics::CONTENT_TYPE, body)
            }
            "/" => {
                let body = self.page.of(&snapshot, page::render);
                respond(StatusCode::OK, "text/html; charset=utf-8", body)
            }
            HEALTH if stalled => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "The main loop has stopped or hangs.\n",
            ),
            HEALTH if snapshot.daemon.ready => text(StatusCode::OK, "OK\n"),
            HEALTH => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "The probes are not ready yet.\n",
            ),
            _ => text(
                StatusCode::NOT_FOUND,
                "Not found. Try /metrics, /health or /.\n",
            ),
        }
    }
}

/// The bytes last rendered, which every client of that snapshot shares.
#[derive(Default)]
struct Rendering(Mutex<(Weak<Snapshot>, Bytes)>);

impl Rendering {
    fn of<T: Into<Bytes>>(&self, snapshot: &Arc<Snapshot>, render: fn(&Snapshot) -> T) -> Bytes {
        let mut guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (source, bytes) = &mut *guard;
        if source.as_ptr() != Arc::as_ptr(snapshot) {
            // Frees the old bytes first, so that the two are not held at once.
            (*source, *bytes) = Default::default();
            *bytes = render(snapshot).into();
            *source = Arc::downgrade(snapshot);
        }
        bytes.clone()
    }
}

/// A one-line answer for people.
pub fn text(status: StatusCode, message: &'static str) -> Response {
    respond(status, "text/plain; charset=utf-8", message.into())
}

fn respond(status: StatusCode, content_type: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().extend(
        [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ]
        .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_of_one_snapshot_share_its_bytes() {
        let rendering = Rendering::default();
        let render = |snapshot: &Snapshot| snapshot.taken_at.to_string();
        let first = Arc::new(Snapshot::default());
        let [a, b] = [(); 2].map(|()| rendering.of(&first, render));
        assert_eq!(a.as_ptr(), b.as_ptr());

        drop(first);
        let second = Arc::new(Snapshot {
            taken_at: 5.0,
            ..Snapshot::default()
        });
        assert_eq!(rendering.of(&second, render), "5");
    }
}
