//! Asks the API server through `kubectl proxy`. Tests poll, and a kubectl for each look would
//! take a quarter of their CPU.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use serde_json::Value;

use super::node::STATE;
use crate::shell::wait_for;

/// In the daemons' directory.
pub const SOCKET: &str = "api.sock";

/// `None` if it does not exist, or the API server does not answer.
///
/// `path` starts at `/api/v1` if it begins with a slash, and otherwise in the default namespace.
pub fn get(path: &str) -> Option<Value> {
    let base = if path.starts_with('/') { "/api/v1" } else { "/api/v1/namespaces/default/" };
    serde_json::from_str(&fetch(&format!("{base}{path}"))?).ok()
}

/// The objects at a `path` as [`get`] takes it. It waits for an API server that does not answer.
#[track_caller]
pub fn list(path: &str) -> Vec<Value> {
    let mut found = wait_for(path, || get(path));
    serde_json::from_value(found["items"].take()).unwrap()
}

/// The pod as the API server would store it, with no kubectl to start.
#[track_caller]
pub fn dry_run_quickly(pod: &Value) -> Value {
    post(pod["metadata"]["namespace"].as_str().unwrap(), "pods?dryRun=All", pod)
}

/// In the default namespace, and with no kubectl to limit the rate.
#[track_caller]
pub fn create_quickly(resource: &str, object: &Value) {
    post("default", resource, object);
}

#[track_caller]
fn post(namespace: &str, resource: &str, object: &Value) -> Value {
    let body = object.to_string();
    let request = format!(
        "POST /api/v1/namespaces/{namespace}/{resource} HTTP/1.0\r\nHost: localhost\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let response = exchange(&request).unwrap();
    assert!(response.starts_with("HTTP/1.0 201 "), "{response}\n{object}");
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

pub fn is_serving() -> bool {
    fetch("/readyz").is_some()
}

fn fetch(path: &str) -> Option<String> {
    let response = exchange(&format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n")).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    head.starts_with("HTTP/1.0 200 ").then(|| body.to_owned())
}

/// An answer to HTTP/1.0 has no chunks.
fn exchange(request: &str) -> io::Result<String> {
    let (mut stream, mut response) =
        (UnixStream::connect(format!("{STATE}/{SOCKET}"))?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut response)?;
    Ok(response)
}
