//! `/metrics`, the probes, and the routes for the kubectl plugin. Nothing here changes anything, or
//! shows a peer's address.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use drain_api::{
    status::NodeStatus,
    termination::{Selection, Terminations},
};
use hyper::{
    Method, Request, Response, StatusCode, Uri, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::{net::TcpListener, time};

use crate::listen::{self, ACCEPT_PAUSE, Backlog};

/// From the node itself, where kubelet's probes come from, and as many from elsewhere.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// An `Err` gives the reason.
pub trait Probes: Send + Sync + 'static {
    /// Hears of each request before it is answered.
    fn note_request(&self, _user_agent: &str, _local: SocketAddr, _peer: SocketAddr) {}

    fn metrics(&self) -> impl Future<Output = String> + Send;

    /// Only an agent has these two.
    fn node(&self) -> impl Future<Output = Option<NodeStatus>> + Send {
        async { None }
    }

    fn terminations(
        &self,
        _selection: Selection,
    ) -> impl Future<Output = Option<Terminations>> + Send {
        async { None }
    }

    fn liveness(&self) -> impl Future<Output = Result<(), String>> + Send;

    fn readiness(&self) -> impl Future<Output = Result<(), String>> + Send;
}

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    listen::bind(address)
        .and_then(TcpListener::from_std)
        .with_context(|| format!("cannot listen on {address}: pass another --listen"))
}

pub async fn serve(listener: TcpListener, probes: Arc<impl Probes>) {
    let [mut from_node, mut from_elsewhere] = [MAX_CONNECTIONS; 2].map(Backlog::new);
    loop {
        let accepted = listener.accept().await.and_then(|new| Ok((new.0.local_addr()?, new)));
        let Ok((local, (stream, peer))) = accepted else {
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let is_from_node = peer.ip() == local.ip() || peer.ip().to_canonical().is_loopback();
        let ticket = if is_from_node { &mut from_node } else { &mut from_elsewhere }.admit().await;
        let probes = probes.clone();
        tokio::spawn(async move {
            let service = service_fn(|request: Request<_>| {
                let (head, probes) = (request.into_parts().0, probes.clone());
                let user_agent =
                    head.headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
                probes.note_request(user_agent.unwrap_or_default(), local, peer);
                async move { Ok::<_, Infallible>(respond(&head.method, &head.uri, &*probes).await) }
            });
            let mut server = http1::Builder::new();
            server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
            let served = server.serve_connection(TokioIo::new(stream), service);
            ticket.during(time::timeout(CONNECTION_TIME, served)).await;
        });
    }
}

async fn respond(method: &Method, target: &Uri, probes: &impl Probes) -> Response<String> {
    let verdict = |result: Result<(), String>| match result {
        Ok(()) => response(StatusCode::OK, TEXT, "ok\n"),
        Err(reason) => response(StatusCode::SERVICE_UNAVAILABLE, TEXT, reason + "\n"),
    };
    match target.path() {
        _ if !matches!(*method, Method::GET | Method::HEAD) => {
            response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n")
        }
        "/metrics" => response(StatusCode::OK, OPEN_METRICS, probes.metrics().await),
        "/healthz" => verdict(probes.liveness().await),
        "/readyz" => verdict(probes.liveness().await.and(probes.readiness().await)),
        NodeStatus::ROUTE => json(probes.node().await),
        Selection::ROUTE => match Selection::from_query(target.query().unwrap_or_default()) {
            Ok(selection) => json(probes.terminations(selection).await),
            Err(problem) => response(StatusCode::BAD_REQUEST, TEXT, format!("{problem}\n")),
        },
        _ => not_found(),
    }
}

fn response(status: StatusCode, kind: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}

fn json(answer: Option<impl Serialize>) -> Response<String> {
    let text = answer.and_then(|answer| serde_json::to_string(&answer).ok());
    text.map_or_else(not_found, |text| response(StatusCode::OK, "application/json", text))
}

fn not_found() -> Response<String> {
    response(StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz or /readyz\n")
}
