//! Real HTTP/2 clients and servers. All speak one unary gRPC call, whose message says for how many
//! seconds the server thinks, so nearly any two can talk.

use std::{
    fmt::Display,
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Stdio},
};

use crate::debian;

const FIXTURES: &str = "/tmp/fixtures/peers";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Node,
    Grpcio,
    Go,
    Tomcat,
    Hypercorn,
    Grpclib,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Node,
    GrpcJs,
    Grpcio,
    Go,
    Httpx,
    Undici,
    /// With the one window that makes its settings look like those of .NET.
    TunedUndici,
}

impl Server {
    /// It listens on port 8080, and says so in its first line.
    pub fn words(self) -> String {
        const TOMCAT: &str =
            "/usr/share/java/tomcat10-embed-core.jar:/usr/share/java/tomcat10-annotations-api.jar";

        match self {
            Self::Node => format!("node {FIXTURES}/server.js"),
            Self::Grpcio => "python3 /tmp/fixtures/grpc_server.py".to_owned(),
            Self::Go => debian::GO_PEER.to_owned(),
            Self::Tomcat => format!("{} -cp {TOMCAT} {FIXTURES}/Server.java", debian::JAVA),
            Self::Hypercorn => format!("python3 {FIXTURES}/servers.py hypercorn"),
            Self::Grpclib => format!("python3 {FIXTURES}/servers.py grpclib"),
        }
    }

    /// Hypercorn sends no trailers, in which gRPC has its status.
    pub fn can_serve(self, client: Client) -> bool {
        self != Self::Hypercorn || !matches!(client, Client::GrpcJs | Client::Grpcio)
    }
}

impl Client {
    /// It runs in this thread's netns, and keeps one connection. `address` has a host and a port.
    pub fn start(self, address: impl Display) -> Caller {
        let program = match self {
            Self::Node => format!("node {FIXTURES}/clients.js node"),
            Self::GrpcJs => format!("node {FIXTURES}/clients.js grpc-js"),
            Self::Undici => format!("node {FIXTURES}/clients.js undici"),
            Self::TunedUndici => format!("node {FIXTURES}/clients.js tuned-undici"),
            Self::Grpcio => format!("python3 {FIXTURES}/clients.py grpcio"),
            Self::Httpx => format!("python3 {FIXTURES}/clients.py httpx"),
            Self::Go => debian::GO_PEER.to_owned(),
        };
        let mut command = debian::command(&format!("{program} {address}"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let results = BufReader::new(process.stdout.take().unwrap()).lines();
        Caller { client: self, process, results, running: 0 }
    }
}

/// A running client. It begins a call for each line that it reads, and prints a line as each ends.
pub struct Caller {
    client: Client,
    process: Child,
    results: Lines<BufReader<ChildStdout>>,
    running: usize,
}

impl Caller {
    pub fn begin(&mut self, seconds: u32) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{seconds}").unwrap();
        self.running += 1;
    }

    /// Waits for the calls that it has begun, and gives those that failed, each with its client.
    pub fn finish(&mut self) -> Vec<String> {
        let results = (0..std::mem::take(&mut self.running)).map(|_| self.results.next());
        let failed = results.map(|line| line.unwrap().unwrap()).filter(|line| line != "OK");
        failed.map(|line| format!("{:?}: {line}", self.client)).collect()
    }
}

/// Has each make one call, all at once. Gives those that failed.
pub fn call_all(callers: &mut [Caller], seconds: u32) -> Vec<String> {
    callers.iter_mut().for_each(|caller| caller.begin(seconds));
    callers.iter_mut().flat_map(Caller::finish).collect()
}

impl Drop for Caller {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
