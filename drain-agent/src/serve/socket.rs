//! The unix socket that the plugin and the command line talk to. It is root's alone.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use drain_api::{record::Sandbox, status::Info};
use drain_core::{
    protocol::{Directive, Fault, MAX_REQUEST_BYTES, Reply, Request},
    store::RunDir,
};
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time,
};

use crate::{
    journal::metrics::Metrics,
    listen::ACCEPT_PAUSE,
    node::{Handle, Message, WaitingDel},
};

pub const MAX_CONNECTIONS: usize = 1024;

/// How long a connection that is not a hold may stay silent.
const IDLE: Duration = Duration::from_secs(10);

/// Longer than any DEL lives.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

/// Takes the run dir for this agent, until the returned file is closed.
pub fn lock(run_dir: &RunDir) -> anyhow::Result<File> {
    let path = run_dir.path().display();
    let dir = run_dir.create().and_then(|()| File::open(run_dir.path()));
    let dir = dir.with_context(|| format!("cannot create {path}: pass a writable --run-dir"))?;
    match dir.try_lock() {
        Ok(()) => Ok(dir),
        Err(fs::TryLockError::WouldBlock) => {
            bail!("another agent is running on {path}: stop it first")
        }
        Err(fs::TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {path}"))
        }
    }
}

pub fn bind(run_dir: &RunDir) -> anyhow::Result<UnixListener> {
    let path = run_dir.socket();
    let _ = fs::remove_file(&path);
    let bound = UnixListener::bind(&path).and_then(|listener| {
        fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
    });
    bound.with_context(|| {
        format!("cannot listen on {}: pass a writable --run-dir with a short path", path.display())
    })
}

pub async fn serve(
    listener: UnixListener,
    node: Handle,
    metrics: Arc<Metrics>,
    info: impl Fn() -> Info,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if !stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
            continue;
        }
        let slot = slots.clone().try_acquire_owned();
        let mut session = Session {
            stream: BufReader::with_capacity(1024, stream),
            line: Vec::new(),
            node: node.clone(),
            metrics: metrics.clone(),
            info: info(),
            deleting: None,
            hold: None,
        };
        tokio::spawn(async move {
            if slot.is_ok() {
                let _ = session.run().await;
            } else {
                let problem = format!("the agent has its limit of {MAX_CONNECTIONS} connections");
                session.refuse(Fault::TooManyConnections, problem).await;
            }
        });
    }
}

struct Session {
    stream: BufReader<UnixStream>,
    line: Vec<u8>,
    node: Handle,
    metrics: Arc<Metrics>,
    info: Info,
    deleting: Option<Sandbox>,
    /// The hold ends with the connection, because the runtime cancels a DEL by killing it.
    hold: Option<WaitingDel>,
}

impl Session {
    async fn run(&mut self) -> io::Result<()> {
        loop {
            let room = (MAX_REQUEST_BYTES + 1).saturating_sub(self.line.len());
            let patience = if self.hold.is_some() { LONGEST_HOLD } else { IDLE };
            let mut limited = (&mut self.stream).take(room as u64);
            tokio::select! {
                // When the other branch wins, what was read stays in `line`.
                read = time::timeout(patience, limited.read_until(b'\n', &mut self.line)) => read??,
                Some(directive) = next_directive(&mut self.hold) => {
                    self.reply(Ok(directive)).await;
                    continue;
                }
            };
            let line = std::mem::take(&mut self.line);
            if line.len() > MAX_REQUEST_BYTES {
                self.refuse(
                    Fault::BadRequest,
                    format!("a request is over the limit of {MAX_REQUEST_BYTES} bytes"),
                )
                .await;
                return Ok(());
            }
            if !line.ends_with(b"\n") {
                return Ok(());
            }
            match serde_json::from_slice(&line) {
                Ok(request) => self.handle(request).await,
                Err(error) => {
                    self.refuse(Fault::BadRequest, format!("cannot read a request: {error}")).await
                }
            }
        }
    }

    async fn handle(&mut self, request: Request) {
        let node = self.node.clone();
        match request {
            Request::Add { sandbox } => {
                node.ask(|reply| Message::Add(sandbox, reply)).await;
                self.reply(Ok(())).await;
            }
            Request::Del { sandbox } => {
                self.deleting = Some(sandbox.clone());
                self.reply(Ok(node.ask(|reply| Message::BeginDel(sandbox, reply)).await)).await;
            }
            Request::Tails { sockets } => {
                self.reply(node.tails(sockets).await.map_err(|error| error.to_string())).await;
            }
            Request::Hold { started } => {
                if let Some(sandbox) = self.deleting.take() {
                    self.hold = Some(node.begin_hold(sandbox, started));
                }
            }
            Request::Done { drain, is_filed } => {
                node.tell(Message::FinishDel((!is_filed).then_some(drain)))
            }
            Request::Forget { key } => node.tell(Message::Forget(key)),
            Request::Fault { fault, detail } => {
                self.metrics.fault(fault, format_args!("the plugin reports: {detail}"))
            }
            Request::Info => self.reply(Ok(self.info.clone())).await,
            Request::Status => self.reply(Ok(node.ask(Message::Status).await)).await,
            Request::History => self.reply(Ok(node.ask(Message::History).await)).await,
            Request::Flows { pod } => {
                self.reply(node.flows(pod).await.map_err(|error| format!("{error:#}"))).await;
            }
            Request::CheckFilters { pod } => {
                self.reply(node.check_filters(pod).await.map_err(|error| error.to_string())).await;
            }
            Request::CheckNetwork { pod } => {
                self.reply(node.check_network(pod).await.map_err(|error| format!("{error:#}")))
                    .await;
            }
            Request::Release { pod } => {
                let released = node.ask(|reply| Message::Release(pod, reply)).await;
                self.reply(released.map_err(|error| error.to_string())).await;
            }
        }
    }

    async fn refuse(&mut self, fault: Fault, problem: String) {
        let problem = drain_api::text::clip(&problem);
        self.metrics.fault(fault, &problem);
        self.reply::<()>(Err(problem)).await;
    }

    /// A failure is ignored: a plugin that has exited may have left more requests to read.
    async fn reply<T: Serialize>(&mut self, result: Result<T, String>) {
        let Ok(mut line) = serde_json::to_vec(&result.map_or_else(Reply::Error, Reply::Ok)) else {
            return;
        };
        line.push(b'\n');
        let _ = time::timeout(IDLE, self.stream.write_all(&line)).await;
    }
}

async fn next_directive(hold: &mut Option<WaitingDel>) -> Option<Directive> {
    let directives = &mut hold.as_mut()?.directives;
    directives.changed().await.ok()?;
    Some(directives.borrow_and_update().clone())
}
