//! The programs of other projects that the tests run.

use std::path::{Path, PathBuf};

use anyhow::Context;
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    suite::{self, ROOT_SUITE},
    tools,
};

/// The Debian suite that has containerd 2 and CNI plugins that speak spec 1.1.0.
pub const NEWEST_SUITE: &str = "forky";

/// The programs that some tests use as witnesses and as clients.
pub struct Witnesses {
    /// Those that run on this machine's own libraries.
    pub root: PathBuf,
    /// A whole root, with those that must be newer.
    pub debian: PathBuf,
    pub node_modules: PathBuf,
    pub go_peer: PathBuf,
}

/// What a Kubernetes is made of, and its users' tools.
pub struct Cluster {
    /// The root of the daemons that Debian packages.
    pub daemons: PathBuf,
    pub kubernetes: PathBuf,
    /// The directories of Helm, CoreDNS and kustomize.
    pub others: [PathBuf; 3],
}

pub fn fetch_all(sh: &Shell) -> anyhow::Result<()> {
    cni_plugins(sh)?;
    witnesses(sh)?;
    cluster(sh)?;
    newest_runtime(sh).map(drop)
}

/// The directory of the reference plugins. It also installs what it takes to wire a namespace.
pub fn cni_plugins(sh: &Shell) -> anyhow::Result<PathBuf> {
    tools::install(
        sh,
        &[
            ("ethtool", "ethtool"),
            ("ip", "iproute2"),
            ("nft", "nftables"),
            ("unshare", "util-linux"),
        ],
    )?;
    Ok(tools::unpack(sh, "cni-plugins", &["containernetworking-plugins"])?.join("usr/lib/cni"))
}

pub fn witnesses(sh: &Shell) -> anyhow::Result<Witnesses> {
    if tools::which("bpftool").is_none() {
        tools::update_package_lists(sh)?;
        // Ubuntu builds it for each kernel.
        let for_kernel = format!("linux-tools-{}", cmd!(sh, "uname -r").read()?);
        let package = if tools::has_package(sh, "bpftool") { "bpftool" } else { &for_kernel };
        tools::install(sh, &[("bpftool", package)])?;
    }
    tools::install(sh, &[("curl", "curl"), ("openssl", "openssl"), ("strace", "strace")])?;
    let packages = ["libfaketime", "nghttp2-client", "nghttp2-server", "prometheus"];
    let newer = [
        "base-files",
        "curl",
        "dash",
        "default-jdk-headless",
        "haproxy",
        "libnetty-java",
        "libtomcat10-embed-java",
        "nginx",
        "node-ws",
        "nodejs",
        "pgbouncer",
        "postgresql-17",
        "puma",
        "python3",
        "python3-grpcio",
        "python3-grpclib",
        "python3-httpx",
        "python3-hypercorn",
        "python3-redis",
        "redis-server",
    ];
    Ok(Witnesses {
        root: tools::unpack(sh, "witnesses", &packages)?,
        debian: suite::unpack_root(sh, "programs", Arch::native()?, &newer)?,
        node_modules: tools::npm(sh, "npm", &["@grpc/grpc-js@1.14.7", "undici@7.30.5"])?,
        go_peer: go_peer(sh)?,
    })
}

/// Builds the tests' Go program, which needs only the standard library.
fn go_peer(sh: &Shell) -> anyhow::Result<PathBuf> {
    const SOURCE: &str = "tests/fixtures/peers/peer.go";

    let root = suite::unpack(sh, "go", ROOT_SUITE, &["golang-1.24-go", "golang-1.24-src"])?;
    let (go, peer) = (root.join("usr/lib/go-1.24/bin/go"), tools::cache("go-build/peer"));
    cmd!(sh, "{go} build -o {peer} {SOURCE}")
        .env_remove("GOROOT")
        .env("CGO_ENABLED", "0")
        .env("GOCACHE", tools::cache("go-build/cache"))
        .quiet()
        .run()?;
    Ok(peer)
}

pub fn cluster(sh: &Shell) -> anyhow::Result<Cluster> {
    tools::install(sh, &[("iptables", "iptables"), ("conntrack", "conntrack")])?;
    let daemons = ["busybox-static", "containerd", "etcd-server", "nginx", "runc"];
    Ok(Cluster {
        daemons: tools::unpack(sh, "daemons", &daemons)?,
        kubernetes: tools::kubernetes(sh)?,
        others: [
            tools::helm(sh)?.parent().context("helm has no directory")?.to_owned(),
            tools::conda(sh, "coredns", &["coredns"])?.join("bin"),
            tools::conda(sh, "kustomize", &["kustomize"])?.join("bin"),
        ],
    })
}

pub fn newest_runtime(sh: &Shell) -> anyhow::Result<PathBuf> {
    let packages = ["containerd", "containernetworking-plugins"];
    let root = suite::unpack(sh, "newest-runtime", NEWEST_SUITE, &packages)?;
    // They may need a newer C library than this machine has.
    for (program, args) in [("usr/bin/containerd", &["--version"][..]), ("usr/lib/cni/ptp", &[])] {
        sh.cmd(root.join(program)).args(args).quiet().output()?;
    }
    Ok(root)
}

pub fn busybox(root: &Path) -> anyhow::Result<PathBuf> {
    ["bin/busybox", "usr/bin/busybox"]
        .into_iter()
        .map(|path| root.join(path))
        .find(|path| path.exists())
        .context("no busybox")
}
