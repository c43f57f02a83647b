//! Clients that being told to close would harm.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::Instant,
};

use drain_tests::{
    debian,
    gate::{ENDLESS, Hook},
    http,
    lab::{self, Family, Pod},
    netns,
    shell::eventually,
};

use crate::{rewrite::is_told, with_gates};

const OK: &str = "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n";

/// Serves each connection with `serve`, once responses from its port are being told to close.
fn closing_port(
    pod: &Pod,
    serve: impl Fn(TcpStream) -> io::Result<()> + Copy + Send + 'static,
) -> SocketAddr {
    let (listener, address): (TcpListener, _) = pod.listen(Family::V4);
    let client = lab::dial(pod.client(), address);
    let mut witness = (listener.accept().unwrap().0, client);
    eventually("a response that says close", || is_told(&mut witness));
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(thread::spawn(move || serve(stream))))
    });
    address
}

/// It takes NTLM's third message only on the connection on which it sent the second.
fn serve_ntlm(mut stream: TcpStream, status: u16, connection: &str) -> io::Result<()> {
    const CHALLENGE: &str = "TlRMTVNTUAACAAAAAAAAACgAAAABggAAU3J2Tm9uY2UAAAAAAAAAAA==";

    let header = if status == 401 { "WWW-Authenticate" } else { "Proxy-Authenticate" };
    let refusal = |offer: &str| {
        format!(
            "HTTP/1.1 {status} No\r\nConnection: {connection}\r\n{header}: NTLM {offer}\r\nContent-Length: 0\r\n\r\n"
        )
    };
    let mut has_challenged = false;
    loop {
        let head = http::read_head(&mut stream)?;
        let response = if head.contains("NTLM TlRMTVNTUAAB") {
            has_challenged = true;
            refusal(CHALLENGE)
        } else if head.contains("NTLM TlRMTVNTUAAD") && has_challenged {
            OK.to_owned()
        } else {
            refusal("")
        };
        stream.write_all(response.as_bytes())?;
    }
}

#[test]
fn curl_authenticates_with_ntlm_during_a_gate_and_is_moved_afterwards() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let _hook = Hook::start(&pod);
        for status in [401, 407] {
            // In the control the server's challenge itself says `close`.
            let last_heads = ["close", "keep-alive"].map(|connection| {
                let address =
                    closing_port(&pod, move |stream| serve_ntlm(stream, status, connection));
                let options = match status {
                    401 => format!("--ntlm --user u:p http://{address}/"),
                    _ => format!("--proxy-ntlm --proxy-user u:p --proxy {address} http://shop/"),
                };
                let mut curl = debian::command(&format!(
                    "curl --silent --max-time 5 --dump-header - {options}"
                ));
                let heads =
                    String::from_utf8(lab.client.enter(|| curl.output()).unwrap().stdout).unwrap();
                heads.rsplit("HTTP/1.1 ").next().unwrap().replace(' ', "")
            });
            assert!(!last_heads[0].starts_with("200"), "{last_heads:?}");
            assert!(last_heads[1].starts_with("200OK\r\nConnection:close"), "{last_heads:?}");
        }
    });
}

#[test]
fn the_only_replicas_keep_alive_client_does_not_use_up_its_ports() {
    const REQUESTS: usize = 20_000;

    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let _hook = Hook::start(&pod);
        lab.client.enter(|| netns::sysctl("ipv4/ip_local_port_range", "40000 40999"));
        // In the control the server says `close` each time.
        let [control, gated] = ["close", "keep-alive"].map(|connection| {
            let address = closing_port(&pod, move |mut stream| {
                loop {
                    http::read_head(&mut stream)?;
                    stream.write_all(OK.replace("keep-alive", connection).as_bytes())?;
                }
            });
            let (began, mut connections, mut answered) = (Instant::now(), 0, 0);
            // Each stays until it is told to close, which the last one must be too.
            while let Ok(mut stream) = lab.client.enter(|| http::connect(address)) {
                connections += 1;
                answered += 1;
                while !http::exchange(&mut stream, "/").unwrap().closes {
                    answered += 1;
                    assert!(answered < 1000 * REQUESTS, "it is never told");
                }
                if answered >= REQUESTS {
                    break;
                }
            }
            (answered, connections, began.elapsed().as_secs())
        });
        assert!(control.0 <= 1000, "{control:?}");
        assert!(gated.0 >= REQUESTS && gated.1 <= 70 + 2 * gated.2, "{gated:?}");
    });
}
