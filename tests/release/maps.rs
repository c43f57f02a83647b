//! The maps and the pods' filters that version 0.2.0 left, through an upgrade and a rollback.

use std::{io::Write, net::TcpStream, process::Command};

use drain_tests::{
    agent::{self, Agent, PIN_DIR},
    exchanges::DECOY,
    gate::{self, ENDLESS, Hook},
    http, isolated,
    lab::{self, Family, Lab, Pod},
    shell::{eventually, provided, sh},
    traffic::{BODY, Received},
};

fn agent_0_2() -> Agent {
    let program = provided("CNI_DRAIN_RELEASE_0_2").join("bin/drain-agent");
    Agent::spawn(agent::with_test_paths(Command::new(program)).arg("run"))
}

fn is_told(server: &mut TcpStream, client: &mut TcpStream) -> bool {
    http::send(client, "/").and_then(|()| http::read_head(server)).unwrap();
    server.write_all(DECOY.as_bytes()).and_then(|()| http::receive(client)).unwrap().closes
}

/// Stops one agent and starts another, and waits until that has swapped its own filters in.
fn replace(old: Agent, pod: &Pod, start: fn() -> Agent) -> Agent {
    let filter = || pod.netns.sh("tc filter show dev eth0 ingress");
    let before = filter();
    old.stop();
    let new = start();
    eventually("the new filters", || filter() != before);
    agent::await_status(&pod.name, "gate", "listening");
    new
}

#[test]
fn connections_stay_known_and_tails_are_migrated() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let old = agent_0_2();
        let (pod, closing) = (lab.gated_pod("web"), lab.pod("closing"));
        let (mut server, mut client) = pod.connect(Family::V4);
        assert!(!is_told(&mut server, &mut client.stream));
        // One peer may still be reading, and the other, the control, was sent too little for that.
        let [reading, _idle] = [BODY.len(), 1].map(|bytes| {
            let (listener, address) = closing.listen(Family::V4);
            let download =
                closing.download_on(lab::dial_with_buffer(&lab.client, address, 8 << 20));
            listener.accept().unwrap().0.write_all(&BODY[..bytes]).map(|()| download).unwrap()
        });
        eventually("FIN_WAIT2", || closing.netns.sh("ss -tanH").matches("FIN-WAIT-2").count() == 2);

        let new = replace(old, &pod, Agent::start);
        let pins = sh(format!("ls {PIN_DIR}"));
        assert!(
            !["drain_notes", "drain_stand_ins", "drain_tails\n"]
                .iter()
                .any(|old| pins.contains(old))
        );
        assert_eq!(agent::sandbox("web").unwrap()["correction"], 0);
        assert_eq!(closing.del().finish().number("flowsReset"), 1);
        assert_eq!(reading.read(), Received::WHOLE);
        let hook = Hook::start(&pod);
        eventually("the old connection to be told", || is_told(&mut server, &mut client.stream));
        hook.release();
        assert!(!new.log().contains("WARN"), "{}", new.log());

        let mut running = new;
        for start in [agent_0_2, Agent::start] {
            running = replace(running, &pod, start);
            assert_eq!(agent::sandbox("web").unwrap()["correction"], 0);
            let (mut server, mut client) = pod.connect(Family::V4);
            let hook = Hook::start(&pod);
            eventually("a new connection to be told", || is_told(&mut server, &mut client.stream));
            hook.release();
        }
    });
}
