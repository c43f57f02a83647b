//! Runs kubectl, with the flags that the user gave us for it.

use std::{env, ffi::OsString, fs, net::SocketAddr, process::Stdio};

use anyhow::Context;
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use super::{PodPort, Refusal, http};
use crate::args::KubectlFlags;

const MISSING: &str = "cannot run kubectl: put it on your PATH, or name it in KUBECTL_PATH";
const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

pub struct Kubectl {
    flags: Vec<OsString>,
}

/// What we need of the kubeconfig.
pub struct Config {
    pub namespace: String,
    pub is_behind_proxy: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Kubeconfig {
    current_context: Option<String>,
    contexts: Option<Vec<Entry>>,
    clusters: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    name: String,
    #[serde(alias = "context", alias = "cluster")]
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Fields {
    cluster: Option<String>,
    namespace: Option<String>,
    proxy_url: Option<String>,
}

impl Kubectl {
    pub fn new(flags: &KubectlFlags) -> Self {
        Self { flags: flags.to_args() }
    }

    /// It runs no credential helper.
    pub async fn config(&self, flags: &KubectlFlags) -> anyhow::Result<Config> {
        let json = self.output(&["config", "view", "--output=json"]).await?;
        let config: Kubeconfig =
            serde_json::from_slice(&json).context("cannot read the kubeconfig")?;
        let find = |entries: Option<Vec<Entry>>, name: Option<String>| {
            Some(entries?.into_iter().find(|entry| Some(&entry.name) == name.as_ref())?.fields)
        };
        let context = find(config.contexts, flags.context.clone().or(config.current_context));
        let in_pod = || fs::read_to_string(OWN_NAMESPACE).ok();
        let Fields { cluster, namespace, .. } =
            context.unwrap_or_else(|| Fields { namespace: in_pod(), ..Fields::default() });
        let proxy_url =
            find(config.clusters, flags.cluster.clone().or(cluster)).and_then(|one| one.proxy_url);
        let variables =
            ["HTTPS_PROXY", "https_proxy"].into_iter().filter_map(|name| env::var(name).ok());
        Ok(Config {
            namespace: namespace
                .filter(|name| !name.is_empty())
                .unwrap_or_else(|| "default".to_owned()),
            is_behind_proxy: variables.chain(proxy_url).any(|url| !url.is_empty()),
        })
    }

    pub async fn get(&self, target: &str) -> anyhow::Result<Vec<u8>> {
        self.output(&["get", "--raw", target]).await
    }

    pub async fn get_from_pod(&self, to: &PodPort, target: &str) -> anyhow::Result<Vec<u8>> {
        let (namespace, pod) = (format!("--namespace={}", to.namespace), format!("pod/{}", to.pod));
        let words =
            ["port-forward", "--address=127.0.0.1", &namespace, &pod, &format!(":{}", to.port)];
        let (child, line) = self.start(&words, Stdio::piped()).await?;
        let Some(address) = line.split(' ').find_map(|word| word.parse::<SocketAddr>().ok()) else {
            return Err(refusal(&child.wait_with_output().await?.stderr));
        };
        http::get(TcpStream::connect(address).await?, target).await
    }

    /// With the first line that it prints, which is empty if it ends first.
    pub async fn start(&self, words: &[&str], stderr: Stdio) -> anyhow::Result<(Child, String)> {
        let mut child = self.command(words).stderr(stderr).spawn().context(MISSING)?;
        let mut line = String::new();
        if let Some(stdout) = &mut child.stdout {
            BufReader::new(stdout).read_line(&mut line).await?;
        }
        Ok((child, line))
    }

    pub async fn output(&self, words: &[&str]) -> anyhow::Result<Vec<u8>> {
        let child = self.command(words).stderr(Stdio::piped()).spawn().context(MISSING)?;
        let output = child.wait_with_output().await?;
        if output.status.success() { Ok(output.stdout) } else { Err(refusal(&output.stderr)) }
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command =
            Command::new(env::var_os("KUBECTL_PATH").unwrap_or_else(|| "kubectl".into()));
        command.args(words).args(&self.flags).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }
}

/// kubectl gives the status only in words.
fn refusal(stderr: &[u8]) -> anyhow::Error {
    let text = String::from_utf8_lossy(stderr).to_lowercase();
    let statuses = [("forbidden", Refusal::FORBIDDEN), ("(notfound)", Refusal::NOT_FOUND)];
    let status = statuses.into_iter().find(|(word, _)| text.contains(word));
    Refusal::new(status.map_or(0, |(_, status)| status), stderr).into()
}
