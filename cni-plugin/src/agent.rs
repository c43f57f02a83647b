//! The plugin's side of the agent. Nothing here fails: a dead or frozen agent only makes it slower.

use std::{
    cell::RefCell,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use drain_api::{
    drain::Drain,
    record::{Key, Sandbox},
    time::Uptime,
};
use drain_core::{
    client::Client,
    protocol::{Directive, Fault, Reply, Request, Tail},
    store::{self, RunDir},
};
use serde::de::IgnoredAny;

use crate::log;

/// How long a frozen agent can delay a call.
const PATIENCE: Duration = Duration::from_millis(100);

/// Results kept for an agent that is away.
const MAX_RESULTS: usize = 1000;

pub struct Agent {
    run_dir: RunDir,
    client: Option<Client>,
    /// What a restarted agent must hear again.
    introduction: Vec<Request>,
    directive: Directive,
    /// Sent last, so that they never stand between a request and its reply.
    faults: RefCell<Vec<Request>>,
}

impl Agent {
    pub fn connect(run_dir: &RunDir) -> Self {
        Self {
            run_dir: run_dir.clone(),
            client: Client::connect(run_dir).ok(),
            introduction: Vec::new(),
            directive: Directive::default(),
            faults: RefCell::default(),
        }
    }

    /// Waits for the answer, so that the pod's first connection is counted.
    pub fn add(&mut self, sandbox: Sandbox) {
        self.send(&Request::Add { sandbox });
        if let Some(client) = &mut self.client {
            let _ = client.receive::<IgnoredAny>(PATIENCE);
        }
    }

    pub fn del(&mut self, sandbox: &Sandbox) {
        self.introduce(Request::Del { sandbox: sandbox.clone() });
    }

    pub fn await_first_directive(&mut self) {
        self.receive(PATIENCE);
    }

    pub fn hold(&mut self, started: Uptime) {
        self.introduce(Request::Hold { started });
    }

    pub fn directive(&self) -> &Directive {
        &self.directive
    }

    /// Takes the directives that have arrived, and says whether there were any.
    pub fn poll(&mut self) -> bool {
        self.receive(Duration::ZERO)
    }

    /// The tail of each of these closed sockets that had sent much. `None` if the agent cannot say.
    pub fn tails(&self, sockets: &[u64]) -> Option<Vec<Tail>> {
        // Few enough to fit the socket's buffer.
        const AT_ONCE: usize = 2000;

        // A connection of its own, on which no directive can come in between.
        let mut client =
            Client::connect(&self.run_dir).ok().filter(|_| self.directive.knows_tails)?;
        let mut tails = Vec::new();
        for sockets in sockets.chunks(AT_ONCE) {
            client.send(&Request::Tails { sockets: sockets.to_vec() }).ok()?;
            let Reply::Ok(more) = client.receive::<Vec<Tail>>(PATIENCE).ok()?? else { return None };
            tails.extend(more);
        }
        Some(tails)
    }

    pub fn reconnect(&mut self) {
        if self.client.is_none() {
            self.client = Client::connect(&self.run_dir).ok();
            for request in self.introduction.clone() {
                self.send(&request);
            }
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.client.as_ref().map(Client::as_fd)
    }

    /// Files the drain first: a frozen agent takes a message, and may be killed before it reads it.
    pub fn report(&mut self, drain: &Drain) {
        let results = self.run_dir.results();
        let is_filed = self.tolerate(results.put(&drain.file_stem(), drain)).is_some();
        self.run_dir.sandboxes().remove(&drain.key.file_stem());
        self.run_dir.resets().remove(&drain.key.file_stem());
        self.reconnect();
        self.send(&Request::Done { drain: drain.clone(), is_filed });
        if self.client.is_none() {
            results.stems().iter().rev().skip(MAX_RESULTS).for_each(|stem| results.remove(stem));
        }
    }

    pub fn forget(&mut self, key: &Key) {
        self.run_dir.sandboxes().remove(&key.file_stem());
        self.run_dir.clocks().remove(&key.file_stem());
        self.run_dir.resets().remove(&key.file_stem());
        self.send(&Request::Forget { key: key.clone() });
    }

    /// Goes on without a file that could not be read or written.
    pub fn tolerate<T>(&self, result: Result<T, store::Error>) -> Option<T> {
        result.inspect_err(|error| self.fault(error.into(), error.to_string())).ok()
    }

    pub fn fault(&self, fault: Fault, detail: String) {
        log::line(format_args!("warning: {detail}"));
        self.faults.borrow_mut().push(Request::Fault { fault, detail });
    }

    fn introduce(&mut self, request: Request) {
        self.send(&request);
        self.introduction.push(request);
    }

    fn send(&mut self, request: &Request) {
        self.client.take_if(|client| client.send(request).is_err());
    }

    fn receive(&mut self, mut patience: Duration) -> bool {
        let mut received = false;
        while let Some(client) = &mut self.client {
            match client.receive(std::mem::take(&mut patience)) {
                Ok(Some(Reply::Ok(directive))) => (self.directive, received) = (directive, true),
                // The last directive stands.
                Ok(Some(Reply::Error(_))) => {}
                Ok(None) => break,
                Err(_) => self.client = None,
            }
        }
        received
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        for fault in self.faults.take() {
            self.send(&fault);
        }
    }
}
