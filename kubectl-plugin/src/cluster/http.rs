//! One GET on a connection of its own. HTTP/1.0 spares us chunks.

use anyhow::{Context, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Several times a full history, or a page of large objects.
const LONGEST_ANSWER: usize = 64 << 20;

/// An answer other than 200.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: u16,
    pub message: String,
}

impl Refusal {
    pub const FORBIDDEN: u16 = 403;
    pub const NOT_FOUND: u16 = 404;

    pub fn new(status: u16, body: &[u8]) -> Self {
        let of_api = serde_json::from_slice::<Status>(body).ok().and_then(|status| status.message);
        let text = of_api.unwrap_or_else(|| String::from_utf8_lossy(body).trim().to_owned());
        Self { status, message: if text.is_empty() { format!("status {status}") } else { text } }
    }

    pub fn status_of(error: &anyhow::Error) -> Option<u16> {
        Some(error.downcast_ref::<Self>()?.status)
    }

    pub fn is_forbidden(error: &anyhow::Error) -> bool {
        Self::status_of(error) == Some(Self::FORBIDDEN)
    }

    pub fn is_not_found(error: &anyhow::Error) -> bool {
        Self::status_of(error) == Some(Self::NOT_FOUND)
    }
}

pub fn request(target: &str) -> String {
    format!("GET {target} HTTP/1.0\r\nHost: localhost\r\n\r\n")
}

pub async fn get(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    target: &str,
) -> anyhow::Result<Vec<u8>> {
    stream.write_all(request(target).as_bytes()).await?;
    let mut received = Vec::new();
    loop {
        let has_ended = stream.read_buf(&mut received).await? == 0;
        if let Some(body) = body_of(&received, has_ended)? {
            return Ok(body);
        }
    }
}

/// `None` while more is to come. A port-forward is slow to pass the end on, so a length counts first.
pub fn body_of(received: &[u8], has_ended: bool) -> anyhow::Result<Option<Vec<u8>>> {
    ensure!(received.len() <= LONGEST_ANSWER, "the answer is too long");
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) =
        head.parse(received).context("the answer is not HTTP")?
    else {
        ensure!(!has_ended, "the connection closed with no answer");
        return Ok(None);
    };
    let length =
        head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
    let body = &received[start..];
    if !length.map_or(has_ended, |length: usize| body.len() >= length) {
        ensure!(!has_ended, "the answer is incomplete");
        return Ok(None);
    }
    match head.code.unwrap_or_default() {
        200 => Ok(Some(body.to_vec())),
        status => Err(Refusal::new(status, body).into()),
    }
}
