//! What counting, and the gate's filters, cost a running pod.
//!
//! Each rival's programs are attached to a cgroup of their own, and this process moves between
//! those. The kernel's own `bpf_stats` would be a machine-wide switch, so two small programs read
//! the clock before and after the one that is timed.

use std::{
    fs,
    io::{BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use aya::maps::{Array, PerCpuArray};
use drain_ebpf::Stopwatch;
use drain_tests::{
    agent::Agent,
    cgroup, debian, gate,
    http2::{self, DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, SETTINGS, frame},
    instruments::Instruments,
    lab::{Family, Lab, Pod},
    netns::{Netns, sysctl},
    shell::{eventually, sh},
};
use serde_json::json;

use crate::stats::{Samples, in_turn, ratio_at_most, target};

const CONNECTIONS: usize = 2000;

fn child_cgroup(name: &str) -> PathBuf {
    let path = cgroup().join(name);
    fs::create_dir(&path).unwrap();
    path
}

fn join(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

fn start_agent(cgroup: &Path) -> Agent {
    Agent::start_with(&["--cgroup", cgroup.to_str().unwrap()])
}

/// Opens and closes connections from the client to the pod, one after another.
fn connections(lab: &Lab, pod: &Pod) {
    let (listener, address) = pod.listen(Family::V4);
    lab.client.enter(|| {
        sysctl("ipv4/tcp_max_tw_buckets", "0");
        for _ in 0..CONNECTIONS {
            drop((TcpStream::connect(address).unwrap(), listener.accept().unwrap()));
        }
    });
}

struct Timed {
    cgroup: PathBuf,
    instruments: Instruments,
}

impl Timed {
    fn new(name: &str, attach_subject: impl FnOnce(&mut Instruments, &Path)) -> Self {
        let (cgroup, mut instruments) = (child_cgroup(name), Instruments::load());
        instruments.attach("stopwatch_start", &cgroup);
        attach_subject(&mut instruments, &cgroup);
        instruments.attach("stopwatch_stop", &cgroup);
        Self { cgroup, instruments }
    }

    /// The nanoseconds that the subject spends on one netns's callbacks during `work`.
    fn measure(&mut self, netns: &Netns, work: impl FnOnce()) -> u64 {
        let cookie = netns.enter(drain_core::netns::current_cookie).unwrap();
        Array::try_from(self.instruments.0.map_mut("timed_netns").unwrap())
            .unwrap()
            .set(0, cookie, 0)
            .unwrap();
        let watches: PerCpuArray<_, Stopwatch> =
            self.instruments.0.map("stopwatch").unwrap().try_into().unwrap();
        let total = || watches.get(&0, 0).unwrap().iter().map(|watch| watch.total_ns).sum::<u64>();
        join(&self.cgroup);
        let before = total();
        work();
        total() - before
    }
}

pub fn ebpf_time() {
    let lab = Lab::start();
    let mut agent = None;
    let mut subjects = [
        Timed::new("ours", |_, cgroup| agent = Some(start_agent(cgroup))),
        Timed::new("floor", |instruments, cgroup| instruments.attach("floor", cgroup)),
        Timed::new("empty", |instruments, cgroup| instruments.attach("empty", cgroup)),
    ];
    let pod = lab.pod("web");
    let cases = [(0, &pod.netns), (1, &pod.netns), (0, &lab.client), (2, &lab.client)];
    let mut nanos: [Samples; 4] = Default::default();
    for case in in_turn::<4>(40) {
        let (subject, netns) = cases[case];
        nanos[case].push(
            subjects[subject].measure(netns, || connections(&lab, &pod)) as f64
                / CONNECTIONS as f64,
        );
    }
    for (name, pair) in ["watched", "unwatched"].into_iter().zip(nanos.chunks(2)) {
        println!("{name}, ns a connection: cni-drain {:.0}, floor {:.0}", pair[0], pair[1]);
        ratio_at_most(name, &pair[0], &pair[1], 2.5);
    }
}

const BULK_BYTES: usize = 64 << 20;
const REQUESTS: usize = 200;

/// The pod's end of a connection and the client's. One thread drives both, which takes the
/// scheduler out of the figure.
fn pair(lab: &Lab, pod: &Pod) -> (TcpStream, TcpStream) {
    let (listener, address) = pod.listen(Family::V4);
    let client = lab.client.enter(|| TcpStream::connect(address)).unwrap();
    let (server, _) = listener.accept().unwrap();
    socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
    (server, client)
}

fn pass(from: &mut TcpStream, to: &mut TcpStream, bytes: &[u8], buffer: &mut [u8]) {
    from.write_all(bytes).and_then(|()| to.read_exact(&mut buffer[..bytes.len()])).unwrap();
}

const REQUEST: &[u8] = b"GET /cart/items HTTP/1.1\r\nHost: shop.example\r\nUser-Agent: curl/8.14.1\r\nAccept: */*\r\n\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nDate: Fri, 25 Dec 2026 09:00:00 GMT\r\nConnection: keep-alive\r\nContent-Length: 3\r\n\r\nok\n";

fn bulk(lab: &Lab, pod: &Pod) {
    let ((mut server, mut client), chunk) = (pair(lab, pod), vec![0; 256 << 10]);
    let mut buffer = chunk.clone();
    pass(&mut client, &mut server, REQUEST, &mut buffer);
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {BULK_BYTES}\r\n\r\n");
    pass(&mut server, &mut client, head.as_bytes(), &mut buffer);
    (0..BULK_BYTES / chunk.len()).for_each(|_| pass(&mut server, &mut client, &chunk, &mut buffer));
}

fn ping_pong(lab: &Lab, pod: &Pod) {
    let ((mut server, mut client), mut buffer) = (pair(lab, pod), [0; 256]);
    for _ in 0..REQUESTS {
        pass(&mut client, &mut server, REQUEST, &mut buffer);
        pass(&mut server, &mut client, RESPONSE, &mut buffer);
    }
}

/// `GET /` to the host `pod`, from HPACK's static table.
fn get(id: u32) -> Vec<u8> {
    frame(HEADERS, END_HEADERS | END_STREAM, id, b"\x82\x86\x84\x01\x03pod")
}

/// A call whose answer is the message that it sends.
fn echo(id: u32) -> Vec<u8> {
    const BLOCK: &[u8] =
        b"\x83\x86\x04\x08/Test/Up\x01\x03pod\x0f\x10\x10application/grpc\0\x02te\x08trailers";

    [frame(HEADERS, END_HEADERS, id, BLOCK), frame(DATA, END_STREAM, id, b"\0\0\0\0\x02ok")]
        .concat()
}

fn http2_calls(lab: &Lab, pod: &Pod, port: u16, request: fn(u32) -> Vec<u8>) {
    let stream = lab.client.enter(|| TcpStream::connect((pod.ip(Family::V4), port))).unwrap();
    let (mut writer, mut reader) = (&stream, BufReader::new(&stream));
    stream.set_nodelay(true).unwrap();
    writer.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()).unwrap();
    for id in (1..).step_by(2).take(REQUESTS) {
        writer.write_all(&request(id)).unwrap();
        let mut is_answered = false;
        loop {
            let frame = http2::read_frame(&mut reader).unwrap();
            is_answered |= frame[3] == DATA && frame.ends_with(b"ok");
            if matches!(frame[3], DATA | HEADERS) && frame[4] & END_STREAM != 0 {
                break;
            }
        }
        assert!(is_answered);
    }
}

/// `load` runs for our side with 0, and for the rival's with 1.
fn compare(unit: &str, rounds: usize, amount: usize, least: Option<f64>, load: impl Fn(usize)) {
    let mut rates: [Samples; 2] = Default::default();
    for rival in in_turn::<2>(rounds) {
        let began = Instant::now();
        load(rival);
        rates[rival].push(amount as f64 / began.elapsed().as_secs_f64());
    }
    let ratio = rates[0].median() / rates[1].median();
    println!("{unit} a second: with {:.0}, without {:.0}, ratio {ratio:.3}", rates[0], rates[1]);
    least.into_iter().for_each(|least| target(format_args!("at least {least}"), ratio >= least));
}

/// A pod with no hook, with the agent's programs and without.
pub fn traffic() {
    let lab = Lab::start();
    let cgroups = ["with-agent", "without"].map(child_cgroup);
    let _agent = start_agent(&cgroups[0]);
    let pod = lab.pod("web");
    let loads =
        [("connections", CONNECTIONS, connections as fn(_, _)), ("MiB", BULK_BYTES >> 20, bulk)];
    for (unit, amount, load) in loads {
        compare(unit, 100, amount, Some(0.97), |rival| {
            join(&cgroups[rival]);
            load(&lab, &pod);
        });
    }
}

/// A pod with the gate's filters, and one without.
pub fn filters() {
    let lab = Lab::start();
    gate::declare_with("gated", "", json!({"isTerminating": false}));
    let _agent = Agent::start();
    let pods = [lab.gated_pod("gated"), lab.pod("plain")];
    sh("echo 'daemon off; pid /run/nginx.pid; events {} http { access_log off; keepalive_requests 1000000;
            client_body_temp_path /run; fastcgi_temp_path /run; proxy_temp_path /run; scgi_temp_path /run; uwsgi_temp_path /run;
            server { listen 80; listen 81 http2; return 200 ok; } }' >/run/nginx.conf");
    let _servers = pods.each_ref().map(|pod| {
        let server = pod.netns.enter(|| {
            Command::new("nginx").args(["-e", "stderr", "-c", "/run/nginx.conf"]).spawn()
        });
        eventually("nginx", || !pod.netns.sh("ss -tlH sport 80").is_empty());
        server
    });
    compare("requests to nginx", 1000, REQUESTS, Some(0.95), |rival| {
        let mut stream =
            lab.client.enter(|| TcpStream::connect((pods[rival].ip(Family::V4), 80))).unwrap();
        let mut buffer = [0; 1024];
        for _ in 0..REQUESTS {
            let length = stream.write_all(REQUEST).and_then(|()| stream.read(&mut buffer)).unwrap();
            assert!(buffer[..length].ends_with(b"ok"));
        }
    });
    compare("HTTP/2 calls to nginx", 1000, REQUESTS, Some(0.95), |rival| {
        http2_calls(&lab, &pods[rival], 81, get)
    });
    debian::mount();
    let _grpc_servers = pods
        .each_ref()
        .map(|pod| pod.netns.enter(|| debian::start("python3 /tmp/fixtures/grpc_server.py")));
    compare("calls to grpcio", 300, REQUESTS, Some(0.95), |rival| {
        http2_calls(&lab, &pods[rival], 8080, echo)
    });
    compare("exchanges with no server", 1000, REQUESTS, None, |rival| {
        ping_pong(&lab, &pods[rival])
    });
    compare("MiB", 400, BULK_BYTES >> 20, Some(0.95), |rival| bulk(&lab, &pods[rival]));
}
