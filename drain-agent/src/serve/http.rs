//! `/metrics`, `/healthz` and `/readyz`. Nothing here changes anything.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use hyper::{
    Method, Request, Response, StatusCode, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Semaphore, time};

use crate::listen::{self, ACCEPT_PAUSE};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

/// An `Err` gives the reason.
pub trait Probes: Send + Sync + 'static {
    /// Hears of each request before it is answered.
    fn note_request(&self, _user_agent: &str, _local: SocketAddr, _peer: SocketAddr) {}

    fn metrics(&self) -> impl Future<Output = String> + Send;

    fn liveness(&self) -> impl Future<Output = Result<(), String>> + Send;

    fn readiness(&self) -> impl Future<Output = Result<(), String>> + Send;
}

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    listen::bind(address)
        .and_then(TcpListener::from_std)
        .with_context(|| format!("cannot listen on {address}: pass another --listen"))
}

pub async fn serve(listener: TcpListener, probes: Arc<impl Probes>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let accepted = listener.accept().await.and_then(|new| Ok((new.0.local_addr()?, new)));
        let Ok((local, (stream, peer))) = accepted else {
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else { continue };
        let probes = probes.clone();
        tokio::spawn(async move {
            let service = service_fn(|request: Request<_>| {
                let (head, probes) = (request.into_parts().0, probes.clone());
                let user_agent =
                    head.headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
                probes.note_request(user_agent.unwrap_or_default(), local, peer);
                async move {
                    Ok::<_, Infallible>(respond(&head.method, head.uri.path(), &*probes).await)
                }
            });
            let mut server = http1::Builder::new();
            server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
            let _ = time::timeout(
                CONNECTION_TIME,
                server.serve_connection(TokioIo::new(stream), service),
            )
            .await;
            drop(slot);
        });
    }
}

async fn respond(method: &Method, path: &str, probes: &impl Probes) -> Response<String> {
    let verdict = |result: Result<(), String>| match result {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    };
    let mut content_type = "text/plain; charset=utf-8";
    let (status, body) = match path {
        _ if !matches!(*method, Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, "read-only\n".to_owned())
        }
        "/metrics" => {
            content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            (StatusCode::OK, probes.metrics().await)
        }
        "/healthz" => verdict(probes.liveness().await),
        "/readyz" => verdict(probes.liveness().await.and(probes.readiness().await)),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
