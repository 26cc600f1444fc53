//! Serves what the agent last published. It is read-only, and no client can make the agent wait.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinHandle;

/// Past this many connections the oldest is dropped, so that idle ones cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Published(Arc<Mutex<Arc<Pages>>>, Duration);

#[derive(Default)]
struct Pages {
    metrics: String,
    findings: String,
    trouble: Option<&'static str>,
    updated: Option<Instant>,
}

impl Published {
    pub fn set(&self, metrics: String, findings: String, trouble: Option<&'static str>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) =
            Arc::new(Pages { metrics, findings, trouble, updated: Some(Instant::now()) });
    }

    fn get(&self) -> Arc<Pages> {
        Arc::clone(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Give --listen another address or port")
    })
}

/// `interval` is how often the pages are published.
pub fn serve(listener: TcpListener, interval: Duration) -> Result<Published> {
    let published = Published(Arc::default(), LONGEST_SILENCE.max(3 * interval));
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/findings", get(findings));
    let (routes, first) = (routes.with_state(published.clone()), published.clone());
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let accept = async move {
        // A client that comes early waits for the first pages.
        while first.get().updated.is_none() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let mut open: VecDeque<JoinHandle<_>> = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|connection| !connection.is_finished());
            open.drain(..open.len().saturating_sub(MOST_CONNECTIONS - 1))
                .for_each(|oldest| oldest.abort());
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
            open.push_back(tokio::spawn(tokio::time::timeout(LONGEST_CONNECTION, connection)));
        }
    };
    std::thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(accept))?;
    Ok(published)
}

async fn metrics(State(published): State<Published>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], published.get().metrics.clone())
}

async fn findings(State(published): State<Published>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], published.get().findings.clone())
}

/// Trouble that a restart would not mend is told, but is no failure.
async fn health(State(published): State<Published>) -> impl IntoResponse {
    let pages = published.get();
    let (code, status, reason) = match pages.trouble {
        _ if pages.updated.is_none_or(|time| time.elapsed() > published.1) => {
            (StatusCode::SERVICE_UNAVAILABLE, "stalled", Some("the agent has stopped updating"))
        }
        Some(trouble) => (StatusCode::OK, "degraded", Some(trouble)),
        None => (StatusCode::OK, "ok", None),
    };
    (code, axum::Json(serde_json::json!({ "status": status, "reason": reason })))
}
