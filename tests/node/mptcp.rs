//! MPTCP keeps its queue above its subflows, and wipes their counters when it closes them.

use std::{
    fs,
    io::Write,
    net::{Shutdown, SocketAddr, TcpStream},
};

use drain_tests::{
    agent,
    lab::{FAMILIES, Family, Lab, Pod},
    traffic::{BODY, Download, End, Received},
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use crate::with_agent;

fn connect(lab: &Lab, pod: &Pod, family: Family) -> (TcpStream, Download) {
    let address = SocketAddr::new(pod.ip(family), 80);
    let socket = || {
        // Some kernels start each network namespace with it off.
        fs::write("/proc/sys/net/mptcp/enabled", "1").unwrap();
        Socket::new(Domain::for_address(address), Type::STREAM, Some(Protocol::MPTCP)).unwrap()
    };
    let (listener, client) = (pod.netns.enter(socket), lab.client.enter(socket));
    listener.bind(&address.into()).and_then(|()| listener.listen(1)).unwrap();
    client.connect(&address.into()).unwrap();
    let server = TcpStream::from(listener.accept().unwrap().0);
    setsockopt(&server, sockopt::SndBufForce, &(8 << 20)).unwrap();
    (server, pod.download_on(client.into()))
}

#[test]
fn what_is_delivered_is_not_reported_lost() {
    with_agent(|lab, _| {
        for (family, client_closes_first) in FAMILIES.into_iter().zip([true, false]) {
            let pod = lab.pod("web");
            let (mut server, download) = connect(lab, &pod, family);
            if client_closes_first {
                download.stream.shutdown(Shutdown::Write).unwrap();
            }
            server.write_all(&BODY).unwrap();
            drop(server);
            assert_eq!(agent::list(&["flows", "web"], "flows")[0]["state"], "ESTABLISHED");
            let del = pod.del_and_hold();
            assert_eq!(download.read(), Received::WHOLE);
            let log = del.finish();
            assert_eq!((log.outcome(), log.field("bytesLost")), ("drained", "0"), "{log:?}");
            assert!(log.number("bytesQueued") > 1 << 20, "{log:?}");
        }
    });
}

#[test]
fn what_is_not_delivered_is_never_called_drained() {
    with_agent(|lab, _| {
        let start = |pod: &Pod| {
            let (mut server, download) = connect(lab, pod, Family::V4);
            server.write_all(&BODY).unwrap();
            download
        };
        let pod = lab.pod("aborted");
        let (download, del) = (start(&pod), pod.del_and_hold());
        drop(download);
        assert_eq!(del.finish().outcome(), "peer-reset");

        let pod = lab.pod_with("stalled", json!({"deadline": "1s"}));
        let (download, log) = (start(&pod), pod.del().finish());
        let received = download.read();
        assert_eq!(log.outcome(), "deadline");
        assert!(log.number("bytesLost").abs_diff(received.lost()) < 100, "{log:?}, {received:?}");
        // Its subflow was reset, but the client's connection waits for another.
        assert_eq!(
            (received.end, log.number("flowsReset"), log.number("flowsNotReset")),
            (End::Hung, 0, 1)
        );
    });
}
