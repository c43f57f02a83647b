//! What a seed decides: one pod, its clients, and how it is stopped.

use crate::service::Service;

/// Milliseconds from the start of the hook.
pub type Ms = i64;

pub const SECOND: Ms = 1000;
pub const NEVER: Ms = Ms::MAX / 2;

/// The default `sleep`.
pub const SLEEP: Ms = 15 * SECOND;

pub const APP_PORT: u16 = 8080;

/// What the pod's `prometheus.io/path` says.
pub const SCRAPE_PATH: &str = "/stats/all";

#[derive(Debug)]
pub struct World {
    pub seed: u64,
    /// The node's uptime at the start of the hook.
    pub uptime: Ms,
    pub cause: Cause,
    /// As the pod's manifest has it.
    pub grace: Ms,
    /// What the deletion or the liveness probe allows instead.
    pub own_grace: Option<Ms>,
    pub origin: Origin,
    /// The parameters that the pod's owner has copied from the manual.
    pub query: &'static str,
    /// What the manual promises of the hook that comes of those two.
    pub hook: Promise,
    /// The first is the server's.
    pub containers: Vec<Container>,
    pub server: Server,
    pub ports: Vec<Port>,
    /// A proxy in the pod accepts the first port's clients, and passes them on to [`APP_PORT`].
    pub has_proxy: bool,
    /// Each connection begins with a header of the PROXY protocol.
    pub has_proxy_headers: bool,
    /// The pod keeps a connection to a database busy.
    pub calls_out: bool,
    pub filters: Filters,
    /// How long the agent takes to attach the shifter, which is long when many pods go at once.
    pub shifter_latency: Ms,
    pub service: Option<Service>,
    /// Its Deployment has the strategy `Recreate`, so no pod is ready until this one has gone.
    pub is_recreated: bool,
    /// It has the readiness gate of a cloud's balancer.
    pub has_cloud_balancer: bool,
    /// `NEVER` if the API server is down, or refuses.
    pub api_latency: Ms,
    pub clients: Vec<Client>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Deletion,
    Restart,
    Eviction,
}

/// How the pod has got the gate.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// `inject` and the report's advice give the same hook.
    Label(Label),
    /// Its owner has replaced a sleep by one of the manual's examples.
    Manual,
}

#[derive(Clone, Copy, Debug)]
pub struct Promise {
    pub min: Ms,
    pub sleep: Ms,
    pub quiet: Ms,
    pub timeout: Ms,
    pub request_timeout: Ms,
    pub moves_http1: bool,
    pub moves_http2: bool,
    pub only_port: Option<u16>,
    pub is_until_quiet: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Server {
    /// After SIGTERM it goes on with the requests that it has, for as long as it needs to stop.
    pub is_graceful: bool,
    pub library: Library,
    /// Its HTTP/1 responses have no line that could be overwritten.
    pub is_bare: bool,
}

/// What an end of an HTTP/2 connection does at a GOAWAY.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Tolerant,
    /// As a client it answers with one of its own.
    Node,
    /// A server that drops its calls at the client's.
    Tomcat,
    /// As a client it drops its calls. As a server it does so at the client's, even if that is hidden.
    PythonH2,
    /// A client that drops its calls.
    Undici,
    /// The same, with settings that do not show it.
    TunedUndici,
}

#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub value: &'static str,
    pub is_the_pods: bool,
    pub owner: &'static str,
    /// The pod's owner says that the other containers do not matter.
    pub names_the_server: bool,
}

/// As it is in the control.
#[derive(Clone, Copy, Debug)]
pub struct Container {
    pub hook: OwnHook,
    pub needs_to_stop: Ms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnHook {
    None,
    Sleep(Ms),
    Script(Ms),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub number: u16,
    pub is_udp: bool,
    pub is_named_for_monitoring: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filters {
    FromStart,
    /// The agent found the pod running.
    Since(Ms),
    /// They are attached, and from then on another program takes each packet first.
    BypassedFrom(Ms),
    /// The kernel cannot load them.
    Missing,
}

/// It has one request at a time. A pool is several with one address.
#[derive(Clone, Debug)]
pub struct Client {
    pub address: u32,
    pub port: Port,
    pub role: Role,
    pub protocol: Protocol,
    pub library: Library,
    pub reuse: Reuse,
    /// Its requests are the parts of one upload, which only this pod can take.
    pub has_session: bool,
    /// It asks DNS only when it loses its connection, and at most every 30 s, as gRPC does.
    pub resolves_rarely: bool,
    /// Until then its balancer sends its new connections to this pod.
    pub hears_at: Ms,
    /// How long it takes to acknowledge what the pod sends, or to act on it.
    pub delay: Ms,
    /// Clients of HTTP/2 that have the same channel share one connection.
    pub channel: Option<usize>,
    /// It resets its HTTP/2 stream when the answer would have come.
    pub gives_up: bool,
    pub rhythm: Rhythm,
    /// How long before a request it connects.
    pub connects_early_by: Ms,
    /// Its first line and headers.
    pub head: &'static str,
    pub work: Work,
    /// When it makes its requests, whichever pod serves them.
    pub schedule: Vec<Ms>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rhythm {
    /// No pause is more than twice as long as another.
    Steady,
    Bursts,
    /// It calls once, and such clients come at a steady rate.
    PasserBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    User,
    /// A user whose requests happen to look like scrapes.
    LookAlike,
    Monitor,
    Kubelet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
    Tls,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Never,
    /// It shuts down its sending after its one request.
    HalfCloses,
    UntilTold,
    /// The same, and it then connects again at once, as a gRPC balancer does for each address.
    Reconnects,
    IgnoresClose,
}

/// What one request takes: `pieces` steps, each `gap` after the one before.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub shape: Shape,
    pub pieces: Ms,
    pub gap: Ms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The server is silent, and then answers. A long poll is one.
    Think,
    /// Answered with a 401 or a 407 first, and repeated at once on the same connection, as in NTLM.
    Challenge(u16),
    Upload,
    /// The server sets the pace.
    Paced {
        is_announced: bool,
    },
    /// The client does, and the rest waits in the pod's queue.
    Backlog {
        is_announced: bool,
    },
}

impl World {
    pub fn has_the_labels_hook(&self) -> bool {
        !matches!(self.origin, Origin::Manual)
    }

    pub fn has_a_sleep_under_the_label(&self) -> bool {
        self.has_the_labels_hook() && matches!(self.containers[0].hook, OwnHook::Sleep(_))
    }

    pub fn is_enabled(&self) -> bool {
        matches!(self.origin, Origin::Label(Label { value: "enabled", .. }))
    }

    /// Whether its gate, if it has one, is a wait that it did not have before.
    pub fn had_no_hook(&self) -> bool {
        self.containers[0].hook == OwnHook::None
    }

    /// Whether the hook's `ports` leave this one in.
    pub fn counts(&self, port: Port) -> bool {
        self.has_proxy || self.hook.only_port.is_none_or(|only| only == port.number)
    }

    pub fn moves(&self, client: &Client) -> bool {
        let may_insert = self.hook.moves_http2 && self.cause == Cause::Deletion;
        match client.protocol {
            Protocol::Http1 => self.hook.moves_http1 && (may_insert || !self.server.is_bare),
            Protocol::Http2 => {
                may_insert
                    && matches!(client.library, Library::Tolerant | Library::Node)
                    && self.server.library != Library::PythonH2
            }
            Protocol::Tls | Protocol::Udp => false,
        }
    }

    /// Whether the pod's own table of clients may be full.
    pub fn is_crowded(&self) -> bool {
        self.clients.len() >= 60
    }
}

impl OwnHook {
    pub fn duration(self) -> Ms {
        match self {
            Self::None => 0,
            Self::Sleep(duration) | Self::Script(duration) => duration,
        }
    }
}

impl Work {
    pub fn duration(self) -> Ms {
        self.pieces * self.gap
    }
}

impl Client {
    pub fn is_http(&self) -> bool {
        matches!(self.protocol, Protocol::Http1 | Protocol::Http2)
    }

    pub fn is_user(&self) -> bool {
        matches!(self.role, Role::User | Role::LookAlike)
    }
}

impl Filters {
    pub fn see_packets_at(self, now: Ms) -> bool {
        match self {
            Self::FromStart => true,
            Self::Since(found) => now >= found,
            Self::BypassedFrom(then) => now < then,
            Self::Missing => false,
        }
    }
}
