//! One `kubectl proxy` for all calls, so that credentials are fetched once. It listens in a directory
//! that no other user can enter.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, path::PathBuf, process::Stdio};

use anyhow::{Context, bail};
use futures_util::{SinkExt, StreamExt};
use tempfile::TempDir;
use tokio::{net::UnixStream, process::Child};
use tokio_tungstenite::{
    client_async,
    tungstenite::{ClientRequestBuilder, Error, Message},
};

use super::{PodPort, Refusal, http, kubectl::Kubectl, path};

/// A message of a port-forward starts with its channel.
const DATA: u8 = 0;
const ERRORS: u8 = 1;

pub struct Socket {
    path: PathBuf,
    _proxy: Child,
    _dir: TempDir,
}

impl Socket {
    /// `None` where there is no place for one.
    pub async fn open(kubectl: &Kubectl) -> anyhow::Result<Option<Self>> {
        let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
        let Ok(dir) = dir else { return Ok(None) };
        let path = dir.path().join("api");
        let listen = format!("--unix-socket={}", path.display());
        // A credential helper may have something to say to the user.
        let (proxy, line) =
            kubectl.start(&["proxy", "--append-server-path", &listen], Stdio::inherit()).await?;
        Ok((!line.is_empty()).then_some(Self { path, _proxy: proxy, _dir: dir }))
    }

    pub async fn get(&self, target: &str) -> anyhow::Result<Vec<u8>> {
        http::get(self.connect().await?, target).await
    }

    pub async fn get_from_pod(&self, to: &PodPort, target: &str) -> anyhow::Result<Vec<u8>> {
        let pods = path("api/v1", Some(&to.namespace), "pods");
        let url = format!("ws://localhost{pods}/{}/portforward?ports={}", to.pod, to.port);
        let upgrade =
            ClientRequestBuilder::new(url.parse()?).with_sub_protocol("v4.channel.k8s.io");
        let mut channels = match client_async(upgrade, self.connect().await?).await {
            Err(Error::Http(answer)) => {
                let body = answer.body().as_deref().unwrap_or_default();
                return Err(Refusal::new(answer.status().as_u16(), body).into());
            }
            upgraded => upgraded?.0,
        };
        channels
            .send(Message::binary([&[DATA], http::request(target).as_bytes()].concat()))
            .await?;
        // The first two bytes on each channel are the port.
        let mut received = Vec::new();
        loop {
            let message = channels.next().await.and_then(Result::ok).filter(|one| !one.is_close());
            match message.as_ref().map(|message| message.clone().into_data()).as_deref() {
                Some([DATA, bytes @ ..]) => received.extend_from_slice(bytes),
                Some([ERRORS, text @ ..]) if text.len() > 2 => {
                    bail!("{}", String::from_utf8_lossy(text))
                }
                _ => {}
            }
            if let Some(body) =
                http::body_of(received.get(2..).unwrap_or_default(), message.is_none())?
            {
                return Ok(body);
            }
        }
    }

    async fn connect(&self) -> anyhow::Result<UnixStream> {
        UnixStream::connect(&self.path).await.context("kubectl has ended")
    }
}
