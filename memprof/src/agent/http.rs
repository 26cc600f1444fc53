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
use serde_json::{Value, json};
use tokio::task::JoinHandle;

/// Past this many connections the oldest is dropped, so that idle ones cannot keep a scraper out.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(30);
const COLLECTOR_DOWN: &str = "the collector is dead or does not answer, so only counters are read";

#[derive(Clone)]
pub struct Publisher {
    pages: Arc<Mutex<Arc<Pages>>>,
    /// With no complete events for this long, the agent counts as stalled.
    stall_timeout: Duration,
}

#[derive(Clone, Copy, Default)]
pub enum Health {
    #[default]
    Ok,
    NotRecording,
    NoGpus,
    CollectorDown,
}

#[derive(Default)]
struct Pages {
    metrics: String,
    findings: String,
    health: Health,
    updated: Option<Instant>,
    /// How old the newest complete events were at the update.
    lag: Duration,
}

impl Publisher {
    pub fn publish(&self, metrics: String, findings: String, health: Health, lag: Duration) {
        *self.pages.lock().unwrap_or_else(PoisonError::into_inner) =
            Arc::new(Pages { metrics, findings, health, updated: Some(Instant::now()), lag });
    }

    fn get(&self) -> Arc<Pages> {
        Arc::clone(&self.pages.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The reply of `/healthz`. A fault that a restart would not fix is reported, but with 200.
    fn health_at(&self, now: Instant) -> (StatusCode, Value) {
        let pages = self.get();
        let age = pages.updated.map_or(Duration::MAX, |time| now - time);
        let stalled = |reason| (StatusCode::SERVICE_UNAVAILABLE, "stalled", Some(reason));
        let degraded = |reason| (StatusCode::OK, "degraded", Some(reason));
        let (code, status, reason) = match pages.health {
            _ if age > self.stall_timeout => stalled("the agent has stopped updating"),
            Health::CollectorDown if age + pages.lag > self.stall_timeout => {
                stalled(COLLECTOR_DOWN)
            }
            _ if age + pages.lag > self.stall_timeout => {
                stalled("events have stopped arriving, or are far behind")
            }
            Health::CollectorDown => degraded(COLLECTOR_DOWN),
            Health::NotRecording => degraded("the recording cannot be written"),
            Health::NoGpus => degraded("no GPU is visible; `memprof info` says why"),
            Health::Ok => (StatusCode::OK, "ok", None),
        };
        (code, json!({ "status": status, "reason": reason }))
    }
}

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Give --listen another address or port")
    })
}

/// `interval` is how often the pages are published.
pub fn serve(listener: TcpListener, interval: Duration) -> Result<Publisher> {
    let publisher =
        Publisher { pages: Arc::default(), stall_timeout: MIN_STALL_TIMEOUT.max(3 * interval) };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/findings", get(findings));
    let (routes, first) = (routes.with_state(publisher.clone()), publisher.clone());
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
            open.drain(..open.len().saturating_sub(MAX_CONNECTIONS - 1))
                .for_each(|oldest| oldest.abort());
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
            open.push_back(tokio::spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection)));
        }
    };
    std::thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(accept))?;
    Ok(publisher)
}

async fn metrics(State(publisher): State<Publisher>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], publisher.get().metrics.clone())
}

async fn findings(State(publisher): State<Publisher>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], publisher.get().findings.clone())
}

async fn health(State(publisher): State<Publisher>) -> impl IntoResponse {
    let (code, body) = publisher.health_at(Instant::now());
    (code, axum::Json(body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stalled_agent_fails_its_health_check() {
        let stall_timeout = Duration::from_secs(3600);
        let publisher = Publisher { pages: Arc::default(), stall_timeout };
        let check = |health, age, lag| {
            publisher.publish(String::new(), String::new(), health, lag);
            let (code, body) = publisher.health_at(Instant::now() + age);
            format!("{} {}", code.as_u16(), body["status"].as_str().unwrap())
        };
        let (none, long) = (Duration::ZERO, 2 * stall_timeout);
        assert_eq!(check(Health::Ok, none, none), "200 ok");
        assert_eq!(check(Health::NotRecording, none, none), "200 degraded");
        assert_eq!(check(Health::CollectorDown, none, none), "200 degraded");
        assert_eq!(check(Health::Ok, long, none), "503 stalled");
        assert_eq!(check(Health::Ok, none, long), "503 stalled");
        assert_eq!(check(Health::CollectorDown, none, long), "503 stalled");
    }
}
