//! What each path answers.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode, Uri};
use tokio::sync::watch;

use super::Latest;
use super::reports::{Callers, Missing, Reports};
use crate::model::Snapshot;
use crate::output::report::{self, Format};
use crate::output::{metrics, page};

pub const HEALTH: &str = "/health";
const PLAIN: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";

/// The page shows names that traced processes choose, so nothing in it may run or be fetched.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; \
                      form-action 'none'; frame-ancestors 'none'";

pub type Response = hyper::Response<Full<Bytes>>;

/// The paths, over the latest snapshot.
pub struct Routes {
    seen: watch::Receiver<Seen>,
    latest: Latest,
    stale_after: Duration,
    reports: Option<Reports>,
    metrics: Rendering,
    page: Rendering,
}

/// What takes every snapshot to know, whether or not a client asks for it.
struct Seen {
    /// When the last one came. The wall clock of its `taken_at` can be stepped.
    at: Instant,
    callers: Callers,
}

impl Routes {
    pub(super) fn new(latest: Latest, stale_after: Duration, reports: Option<Reports>) -> Self {
        let (follower, seen) = watch::channel(Seen {
            at: Instant::now(),
            callers: Callers::default(),
        });
        let mut news = latest.clone();
        news.mark_changed();
        tokio::spawn(async move {
            while news.changed().await.is_ok() && !follower.is_closed() {
                let snapshot = Arc::clone(&news.borrow());
                follower.send_modify(|seen| {
                    seen.at = Instant::now();
                    seen.callers.follow(&snapshot);
                });
            }
        });
        Self {
            seen,
            latest,
            stale_after,
            reports,
            metrics: Rendering::default(),
            page: Rendering::default(),
        }
    }

    /// Answers a request that has been let in. hyper leaves out the body for HEAD.
    pub async fn answer(&self, method: &Method, uri: &Uri) -> Response {
        if method != Method::GET && method != Method::HEAD {
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "Use GET or HEAD.\n");
            let methods = HeaderValue::from_static("GET, HEAD");
            response.headers_mut().insert(header::ALLOW, methods);
            return response;
        }
        let snapshot = Arc::clone(&self.latest.borrow());
        if let Some(id) = uri.path().strip_prefix("/report/") {
            return self
                .report(id, uri.query().unwrap_or_default(), &snapshot)
                .await;
        }
        let stalled = self.latest.has_changed().is_err()
            || self.seen.borrow().at.elapsed() > self.stale_after;
        match uri.path() {
            "/metrics" => {
                let body = self.metrics.of(&snapshot, |snapshot| self.scrape(snapshot));
                respond(StatusCode::OK, metrics::CONTENT_TYPE, body)
            }
            "/" => {
                let render = |snapshot: &Snapshot| page::render(snapshot, self.reports.is_some());
                respond(StatusCode::OK, HTML, self.page.of(&snapshot, render))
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

    fn scrape(&self, snapshot: &Snapshot) -> Vec<u8> {
        let mut body = metrics::render(snapshot);
        if let Some(reports) = &self.reports {
            metrics::links(
                &mut body,
                &reports.links(snapshot, &self.seen.borrow().callers),
            );
        }
        body
    }

    async fn report(&self, id: &str, query: &str, snapshot: &Snapshot) -> Response {
        let Some(reports) = &self.reports else {
            return text(
                StatusCode::NOT_FOUND,
                "Reports are not served: --web.reports turns that on.\n",
            );
        };
        let asked = query
            .split('&')
            .find_map(|pair| pair.strip_prefix("format="));
        let Ok(format) = asked.map_or(Ok(Format::Html), |name| Format::from_str(name, true)) else {
            return text(
                StatusCode::BAD_REQUEST,
                "The format is one of html, markdown and json.\n",
            );
        };
        let content_type = match format {
            Format::Html => HTML,
            Format::Markdown => PLAIN,
            Format::Json => "application/json",
        };
        match reports.find(&id.replace("%40", "@"), snapshot).await {
            Ok(process) => respond(
                StatusCode::OK,
                content_type,
                report::render(&process, format).into(),
            ),
            Err(Missing::NoSuch) => text(
                StatusCode::NOT_FOUND,
                "No traced process or stored report has this pid.\n",
            ),
            Err(Missing::Unreadable) => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "The state folder cannot be read.\n",
            ),
        }
    }
}

/// The bytes last rendered, which every client of that snapshot shares.
#[derive(Default)]
struct Rendering(Mutex<(Weak<Snapshot>, Bytes)>);

impl Rendering {
    fn of<T: Into<Bytes>>(
        &self,
        snapshot: &Arc<Snapshot>,
        render: impl FnOnce(&Snapshot) -> T,
    ) -> Bytes {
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
    respond(status, PLAIN, message.into())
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
