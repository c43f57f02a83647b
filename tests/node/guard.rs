//! A change in a CNI directory ends running holds only where the runtime would stall on it.

use std::os::unix::net::{UnixListener, UnixStream};

use drain_tests::{
    agent::{self, Agent, BIN_DIR, CONF_DIR},
    lab::Family,
    nri,
    shell::sh,
    traffic::{End, Received},
};

use crate::{
    install::{LIST, only_config},
    on_node,
};

/// The `harmless` changes leave a hold running for longer than the guard would. Then `stalling`
/// ends it, with a reason that names the directory.
fn assert_guards(runtime: &[&str], harmless: &str, stalling: Option<(&str, &str)>) {
    on_node(|lab| {
        only_config("10.conflist", LIST);
        sh(format!("mkdir {CONF_DIR}/sub"));
        let change = |script| sh(format!("conf={CONF_DIR}; bin={BIN_DIR}; {script}"));
        let _agent = Agent::start_with(runtime);
        let pod = lab.pod("web");
        let (download, del) = (pod.download(Family::V4), pod.del());
        agent::await_status("web", "held", true);

        change(harmless);
        std::thread::sleep(std::time::Duration::from_secs(6));
        assert!(!del.is_finished());
        let Some((script, dir)) = stalling else {
            return assert_eq!(download.read(), Received::WHOLE);
        };
        change(script);
        assert_eq!(del.finish().outcome(), "released");
        assert_eq!(agent::drain("web")["reason"], format!("the CNI {dir} directory changed"));
        download.read().assert_cut(End::Reset);
    });
}

#[test]
fn containerd_1_never_stalls() {
    let every_change = "echo >$conf/token; mv $conf/token $conf/old; rm $conf/old; echo >$bin/new";
    assert_guards(&["--runtime", "containerd://1.7.27"], every_change, None);
}

#[test]
fn containerd_2_stalls_on_a_write_but_not_on_a_create() {
    assert_guards(
        &["--runtime", "containerd://2.1.4"],
        "touch $conf/empty; echo >$conf/sub/token; mv $conf/sub/token $conf; echo >$bin/new",
        Some(("echo >$conf/token", "config")),
    );
}

#[test]
fn cri_o_stalls_on_its_binary_directory_too() {
    assert_guards(
        &["--runtime", "cri-o://1.34.1"],
        "echo >$conf/sub/token",
        Some(("echo >$bin/new", "binary")),
    );
}

#[test]
fn an_unknown_runtime_is_guarded() {
    assert_guards(&[], "touch $conf/empty", Some(("echo >$conf/token", "config")));
}

#[test]
fn only_a_new_connection_to_the_runtimes_own_nri_socket_ends_holds() {
    on_node(|lab| {
        sh("mkdir /run/nri /run/tenant");
        let runtime = UnixListener::bind(nri::SOCKET).unwrap();
        let connect = || (UnixStream::connect(nri::SOCKET).unwrap(), runtime.accept().unwrap());
        let _earlier = connect();
        let _agent = Agent::start();
        let (pod, plugin) = (lab.pod("web"), lab.pod("plugin"));
        let (download, del) = (pod.download(Family::V4), pod.del());
        agent::await_status("web", "held", true);

        let _its_own = plugin.netns.enter(|| {
            let path = "/run/tenant/nri.sock";
            let (listener, client) = (UnixListener::bind(path).unwrap(), UnixStream::connect(path));
            (listener.accept().unwrap(), client, listener)
        });
        std::thread::sleep(std::time::Duration::from_secs(6));
        assert!(!del.is_finished());
        let _new = plugin.netns.enter(connect);
        assert_eq!(del.finish().outcome(), "released");
        assert_eq!(agent::drain("web")["reason"], "an NRI plugin connected to the runtime");
        download.read().assert_cut(End::Reset);
    });
}
