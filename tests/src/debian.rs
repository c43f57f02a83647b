//! Real servers and clients from Debian's packages, run in a root of their own.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::Once,
};

use crate::shell::{project, provided, sh};

pub const ROOT: &str = "/run/debian";

/// Inside that root.
pub const GO_PEER: &str = "/tmp/go-peer";

pub const JAVA: &str =
    "/usr/lib/jvm/default-java/bin/java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC";

/// Mounts the root at [`ROOT`], with the project's fixtures, their npm packages and a certificate in its `/tmp`.
pub fn mount() {
    static MOUNTED: Once = Once::new();

    MOUNTED.call_once(|| {
        sh(format!(
            "mkdir {ROOT}; mount --bind '{}' {ROOT}; cd {ROOT}
            mount -t tmpfs tmpfs tmp; mount --rbind /dev dev; mount -t proc proc proc
            cp -r '{}' tmp/fixtures; cp '{}' .{GO_PEER}
            cp -a etc tmp; echo nobody:x:65534:65534::/tmp: >tmp/etc/passwd; echo nogroup:x:65534: >tmp/etc/group; mount --bind tmp/etc etc
            mkdir tmp/node_modules; mount --bind '{}' tmp/node_modules
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout tmp/key.pem -out tmp/cert.pem",
            provided("CNI_DRAIN_DEBIAN").display(),
            project("tests/fixtures").display(),
            provided("CNI_DRAIN_GO_PEER").display(),
            provided("CNI_DRAIN_NODE_MODULES").display(),
        ));
    });
}

/// The command line that runs `words` in that root, wherever it is mounted.
pub fn chrooted(root: &str, words: &str) -> Vec<String> {
    ["chroot", root].into_iter().chain(words.split(' ')).map(str::to_owned).collect()
}

pub fn command(words: &str) -> Command {
    mount();
    let line = chrooted(ROOT, words);
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).env_clear().env("PATH", "/usr/bin:/usr/sbin");
    command
}

/// Starts a program, and waits for the first line that it prints.
pub fn start(words: &str) -> Child {
    let mut child = command(words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut first = BufReader::with_capacity(1, child.stdout.as_mut().unwrap());
    assert_ne!(first.read_line(&mut String::new()).unwrap(), 0, "{words} ended");
    child
}

/// The words that start a Redis which saves nothing.
pub fn redis(port: u16) -> String {
    format!("redis-server --save --protected-mode no --port {port}")
}
