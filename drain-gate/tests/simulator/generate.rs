//! Makes a world from a seed.

use fastrand::Rng;

use crate::{
    examples::{self, *},
    history::MINUTE,
    service::{Kind, Service, USUAL_TTL},
    world::*,
};

const USERS: [&str; 6] = [
    "GET / HTTP/1.1\r\nHost: shop\r\nUser-Agent: curl/8.5.0\r\n",
    "GET /metrics/job/backup HTTP/1.1\r\nHost: gateway\r\n",
    "GET /stats/all/time?from=/metrics HTTP/1.1\r\nHost: shop\r\n",
    "GET /loki/api/v1/query_range?query=%7Bjob%3D%22web%22%7D&limit=1000&x=/metrics HTTP/1.1\r\n",
    "POST /api/v1/push HTTP/1.1\r\nHost: mimir\r\nUser-Agent: Prometheus/3.1.0\r\n",
    "PUT /v1/metrics HTTP/1.1\r\nHost: collector\r\n",
];

const MONITORS: [&str; 6] = [
    "GET /metrics HTTP/1.1\r\nHost: pod\r\n",
    "GET /actuator/prometheus?name=jvm HTTP/1.1\r\nHost: pod\r\n",
    "GET /stats/all HTTP/1.1\r\nHost: pod\r\n",
    "GET /federate HTTP/1.1\r\nHost: pod\r\nUser-Agent: Prometheus/3.1.0\r\n",
    "GET / HTTP/1.1\r\nHost: pod\r\nUser-Agent: ELB-HealthChecker/2.0\r\n",
    "GET /ready HTTP/1.1\r\nuser-agent: Envoy/HC\r\n",
];

struct Dice(Rng);

impl Dice {
    fn one_in(&mut self, times: u32) -> bool {
        self.0.u32(..times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn between(&mut self, least: Ms, most: Ms) -> Ms {
        self.0.i64(least..=most)
    }

    /// Within one of these ranges.
    fn among(&mut self, ranges: &[(Ms, Ms)]) -> Ms {
        let (least, most) = self.pick(ranges);
        self.between(least, most)
    }
}

impl World {
    pub fn generate(seed: u64) -> Self {
        let dice = &mut Dice(Rng::with_seed(seed));
        let rare = dice.pick(&[Library::Tomcat, Library::Tomcat, Library::PythonH2]);
        let library = if dice.one_in(4) { rare } else { Library::Tolerant };
        let server = Server { is_graceful: dice.one_in(3), library, is_bare: dice.one_in(5) };
        let has_proxy = dice.one_in(6);
        let number = if has_proxy { 8443 } else { APP_PORT };
        let mut ports =
            vec![Port { number, is_udp: false, is_named_for_monitoring: dice.one_in(4) }];
        for (number, is_udp, is_named_for_monitoring) in
            [(9090, false, true), (9095, false, false), (53, true, false)]
        {
            ports.extend(dice.one_in(3).then_some(Port {
                number,
                is_udp,
                is_named_for_monitoring,
            }));
        }
        let filters = match dice.between(0, 19) {
            0 | 1 => Filters::Since(dice.between(-70 * SECOND, -1)),
            2 => Filters::BypassedFrom(dice.between(-70 * SECOND, -1)),
            3 => Filters::Missing,
            _ => Filters::FromStart,
        };
        let cause = match dice.between(0, 7) {
            0 => Cause::Restart,
            1 => Cause::Eviction,
            _ => Cause::Deletion,
        };
        let uptime = dice.between(1000 * SECOND, 9_000_000 * SECOND);
        let (own_grace, containers, clients) = Default::default();
        let mut world = Self {
            seed,
            uptime,
            cause,
            grace: 30 * SECOND,
            own_grace,
            origin: Origin::Manual,
            query: "",
            hook: examples::promise(""),
            containers,
            server,
            ports,
            has_proxy,
            has_proxy_headers: dice.one_in(6),
            calls_out: dice.one_in(4),
            filters,
            shifter_latency: if dice.one_in(8) { dice.between(1, 5 * SECOND) } else { 0 },
            service: None,
            is_recreated: false,
            has_cloud_balancer: false,
            api_latency: if dice.one_in(30) { NEVER } else { dice.between(2, 60) },
            clients,
        };
        match dice.between(0, 10) {
            0..6 => world.give_label(dice),
            _ if cause == Cause::Restart && dice.one_in(4) => {
                // The probe's grace period cuts the sleep short too, so no client could be judged.
                world.copy_example(dice, LEAVE);
                world.own_grace = Some(dice.between(1, 20) * SECOND);
                return world;
            }
            _ => {
                let common = dice.pick(&["", SLEEP_15, TIMEOUT, TIMEOUT]);
                let query = if dice.one_in(2) { dice.pick(&examples::ALL) } else { common };
                world.copy_example(dice, query);
            }
        }
        world.populate(dice);
        if dice.one_in(3) {
            world.add_service(dice);
        }
        if world.has_cloud_balancer {
            world.add_cloud_balancer(dice);
        }
        world
    }

    fn copy_example(&mut self, dice: &mut Dice, query: &'static str) {
        (self.query, self.hook) = (query, examples::promise(query));
        self.grace = self.hook.sleep + dice.pick(&[15, 15, 5, 45]) * SECOND;
        self.add_container(dice, OwnHook::Sleep(self.hook.sleep));
    }

    fn give_label(&mut self, dice: &mut Dice) {
        use OwnHook::{None, Script, Sleep};

        self.grace = dice.pick(&[30, 30, 30, 10, 60]) * SECOND;
        let seconds = dice.pick(&[5, 10, 15, 15, 30]) * SECOND;
        let (usual, any) = (
            dice.pick(&[None, Sleep(seconds)]),
            [None, Sleep(seconds), Sleep(2 * seconds), Script(3 * SECOND)],
        );
        for _ in 0..dice.between(1, 3) {
            let hook = if dice.one_in(6) { dice.pick(&any) } else { usual };
            self.add_container(dice, hook);
        }
        self.origin = Origin::Label(Label {
            value: dice.pick(&["replace-sleep", "enabled"]),
            is_the_pods: dice.one_in(4),
            owner: dice.pick(&[
                "ReplicaSet",
                "ReplicaSet",
                "ReplicaSet",
                "ReplicaSet",
                "StatefulSet",
                "Cluster",
            ]),
            names_the_server: dice.one_in(8),
        });
        if self.cause != Cause::Eviction && dice.one_in(4) {
            self.own_grace = Some(dice.between(1, 50) * SECOND);
        }
        let suited = match self.containers[0].hook {
            Sleep(SLEEP) => LEAVE,
            None => MIN,
            _ => "",
        };
        self.query = dice.pick(&["", "", "", "", QUIET_AND_PORTS, suited]);
        self.hook = examples::promise(self.query);
        let is_of_deployment =
            matches!(self.origin, Origin::Label(Label { owner: "ReplicaSet", .. }));
        self.is_recreated = is_of_deployment && self.query != MIN && dice.one_in(8);
        self.has_cloud_balancer = self.had_no_hook() && self.query.is_empty() && dice.one_in(8);
        if self.has_cloud_balancer {
            self.hook.sleep = 150 * SECOND;
        }
        self.promise_the_labels_limits();
    }

    fn add_container(&mut self, dice: &mut Dice, hook: OwnHook) {
        // Many need nearly all the time that they have, and some need more.
        let has = (self.grace - hook.duration()).max(2 * SECOND);
        let needs_to_stop = dice.among(&[(0, 100), (has - SECOND, has), (0, 2 * has)]);
        self.containers.push(Container { hook, needs_to_stop });
    }

    fn promise_the_labels_limits(&mut self) {
        let sleep = self.hook.sleep;
        let added = self.own_grace.map_or(sleep, |allowed| (allowed - self.grace).clamp(0, sleep));
        let longest = match (self.containers[0].hook, self.cause) {
            (OwnHook::None, Cause::Deletion) => added,
            (hook, _) => hook.duration().min(self.own_grace.unwrap_or(self.grace)),
        };
        (self.hook.min, self.hook.sleep, self.hook.timeout) =
            (self.hook.min.min(longest), longest, longest);
    }

    fn populate(&mut self, dice: &mut Dice) {
        for _ in 0..dice.pick(&[0, 1, 1, 1, 2, 2, 3]) {
            let mut user = self.user(dice);
            for _ in 0..dice.pick(&[1, 1, 1, 3]) {
                self.schedule(dice, &mut user);
                self.clients.push(user.clone());
            }
        }
        for _ in 0..dice.pick(&[0, 0, 1, 2]) {
            let monitor = self.monitor(dice);
            self.clients.push(monitor);
        }
        match dice.between(0, 99) {
            0 => self.add_flood(dice),
            1 | 2 => self.add_crowd(dice),
            3..8 => self.add_passers_by(dice),
            8..12 => self.add_busy_and_sparse(dice),
            12..24 => self.add_channel(dice),
            24..27 => {
                self.add_passers_by(dice);
                self.add_busy_and_sparse(dice);
                self.clients.pop();
            }
            27..32 => self.leave_one_slow_query(dice),
            _ => {}
        }
    }

    /// One quick request after another, on a new connection each, with no schedule yet.
    fn plain_user(&self, dice: &mut Dice) -> Client {
        let port = if dice.one_in(3) { dice.pick(&self.ports) } else { self.ports[0] };
        let lag = dice.among(&[
            (0, SECOND),
            (0, SECOND),
            (0, 14 * SECOND),
            (0, 20 * SECOND),
            (NEVER, NEVER),
        ]);
        Client {
            address: dice.between(1, 6) as u32,
            port,
            role: Role::User,
            protocol: if port.is_udp { Protocol::Udp } else { Protocol::Http1 },
            library: Library::Tolerant,
            reuse: Reuse::Never,
            has_session: false,
            resolves_rarely: false,
            // A pod that restarts is taken out of the balancers only by its readiness probe.
            hears_at: if self.cause == Cause::Restart {
                lag + dice.between(0, 5 * SECOND)
            } else {
                lag
            },
            delay: dice.among(&[(0, 1), (1, 40), (40, 600)]),
            channel: None,
            gives_up: false,
            rhythm: Rhythm::Steady,
            connects_early_by: 0,
            head: dice.pick(&USERS),
            work: Work { shape: Shape::Think, pieces: 1, gap: dice.between(1, 80) },
            schedule: Vec::new(),
        }
    }

    fn user(&self, dice: &mut Dice) -> Client {
        use Reuse::*;

        let mut user = self.plain_user(dice);
        let thinking =
            dice.among(&[(1, 80), (1, 80), (1, 80), (500, 6 * SECOND), (6 * SECOND, 100 * SECOND)]);
        if user.protocol == Protocol::Udp {
            user.work.gap = dice.among(&[(1, 80), (SECOND, 6 * SECOND)]);
            return user;
        }
        user.reuse = dice.pick(&[
            Never,
            Never,
            Never,
            UntilTold,
            UntilTold,
            UntilTold,
            UntilTold,
            IgnoresClose,
            HalfCloses,
        ]);
        user.connects_early_by = if dice.one_in(12) { dice.between(1, 9 * SECOND) } else { 0 };
        let (is_announced, pieces) = (!dice.one_in(3), dice.between(2, 40));
        let gap = dice.among(&[
            (100, SECOND),
            (100, SECOND),
            (SECOND, 4 * SECOND),
            (4 * SECOND, 70 * SECOND),
        ]);
        user.work = match dice.between(0, 11) {
            0 | 1 => Work { shape: Shape::Paced { is_announced }, pieces, gap },
            2 => Work { shape: Shape::Backlog { is_announced }, pieces, gap },
            3 => Work { shape: Shape::Upload, pieces, gap },
            4 if user.reuse == UntilTold => {
                Work { shape: Shape::Challenge(dice.pick(&[401, 407])), pieces: 2, gap: 5 }
            }
            _ => Work { gap: thinking, ..user.work },
        };
        if user.work.shape == Shape::Upload && user.reuse == HalfCloses {
            user.reuse = Never;
        }
        match dice.between(0, 29) {
            0..5 => user.protocol = Protocol::Tls,
            5 => (user.role, user.head) = (Role::LookAlike, "GET /team/7/metrics HTTP/1.1\r\n"),
            6..14 => self.speak_http2(dice, &mut user),
            _ => {}
        }
        user
    }

    fn speak_http2(&self, dice: &mut Dice, user: &mut Client) {
        use Reuse::*;

        user.protocol = Protocol::Http2;
        user.library = self.client_library(dice);
        user.reuse =
            dice.pick(&[Never, UntilTold, UntilTold, Reconnects, Reconnects, IgnoresClose]);
        user.gives_up = dice.one_in(8);
        // Nothing that can be read tells a response's length.
        user.work.shape = match user.work.shape {
            Shape::Paced { .. } => Shape::Paced { is_announced: false },
            Shape::Backlog { .. } => Shape::Backlog { is_announced: false },
            Shape::Challenge(_) => Shape::Think,
            same => same,
        };
    }

    fn client_library(&self, dice: &mut Dice) -> Library {
        use Library::*;

        // Any GOAWAY harms a client that cannot be known, so the manual exempts it from the promise of `enabled`.
        let unknown = if self.is_enabled() { Undici } else { TunedUndici };
        let rare = dice.pick(&[PythonH2, PythonH2, Undici, Undici, unknown]);
        dice.pick(&[Tolerant, Tolerant, Tolerant, Node, Node, rare])
    }

    /// Also a client of the kind that such a Service is for.
    fn add_service(&mut self, dice: &mut Dice) {
        let stale_for = dice.among(&[(0, USUAL_TTL), (USUAL_TTL, USUAL_TTL), (0, 30 * SECOND)]);
        let headless = Kind::Headless { stale_for };
        let kind = dice.pick(&[Kind::ClusterIp, Kind::SessionAffinity, headless, headless]);
        let other_ready_at = if dice.one_in(3) { dice.between(1, 25 * SECOND) } else { -NEVER };
        self.service = Some(Service { kind, other_ready_at });

        let (has_session, resolves_rarely) =
            (kind == Kind::SessionAffinity, kind == headless && dice.one_in(2));
        let last = if has_session { dice.between(0, 20 * SECOND) } else { 35 * SECOND };
        let every = dice.between(300, 2 * SECOND) as usize;
        self.clients.push(Client {
            port: self.ports[0],
            protocol: if resolves_rarely || dice.one_in(2) {
                Protocol::Http2
            } else {
                Protocol::Http1
            },
            reuse: if resolves_rarely { Reuse::Reconnects } else { Reuse::UntilTold },
            has_session,
            resolves_rarely,
            hears_at: dice.between(0, SECOND),
            schedule: (-10 * SECOND..last).step_by(every).collect(),
            ..self.plain_user(dice)
        });
        let port = self.ports[0];
        for client in self.clients.iter_mut().filter(|client| client.is_user()) {
            match kind {
                Kind::Headless { stale_for } => client.hears_at = stale_for,
                // kube-proxy falls back on a terminating pod.
                _ if client.port == port => client.hears_at += other_ready_at.max(0),
                _ => {}
            }
        }
    }

    /// It sends a steady trickle, from a new address each time, until it hears.
    fn add_cloud_balancer(&mut self, dice: &mut Dice) {
        let (hears_at, every) =
            (dice.between(25 * SECOND, 120 * SECOND), dice.between(SECOND, 6 * SECOND));
        let user = Client {
            port: self.ports[0],
            protocol: Protocol::Http1,
            hears_at,
            ..self.plain_user(dice)
        };
        for (address, at) in (5000..).zip((-4 * every..hears_at).step_by(every as usize)) {
            let (schedule, rhythm) = (vec![at], Rhythm::PasserBy);
            self.clients.push(Client { address, schedule, rhythm, ..user.clone() });
        }
    }

    fn monitor(&self, dice: &mut Dice) -> Client {
        let port =
            dice.pick(&Vec::from_iter(self.ports.iter().copied().filter(|port| !port.is_udp)));
        let (role, head, protocol) = match dice.between(0, 9) {
            0 => (
                Role::Kubelet,
                "GET /healthz HTTP/1.1\r\nUser-Agent: kube-probe/1.34\r\n",
                Protocol::Http1,
            ),
            1 => (Role::Kubelet, "", Protocol::Tls),
            2 => (Role::Monitor, "", Protocol::Tls),
            3 => (Role::Kubelet, "", Protocol::Http2),
            4 => (Role::Monitor, "", Protocol::Http2),
            _ => (Role::Monitor, dice.pick(&MONITORS), Protocol::Http1),
        };
        let every = dice.pick(&[1, 2, 5, 10, 30]) * SECOND;
        let first = -dice.between(SECOND, 70 * SECOND);
        Client {
            // A balancer checks from the address that it also sends its clients from.
            address: if role == Role::Kubelet { 0 } else { dice.between(4, 9) as u32 },
            port,
            role,
            protocol,
            reuse: dice.pick(&[Reuse::Never, Reuse::UntilTold]),
            hears_at: NEVER,
            head,
            work: Work { shape: Shape::Think, pieces: 1, gap: dice.between(1, every * 9 / 10) },
            schedule: (first..self.hook.sleep + 10 * SECOND).step_by(every as usize).collect(),
            ..self.plain_user(dice)
        }
    }

    /// Busy, steady, sparse or in bursts.
    fn schedule(&self, dice: &mut Dice, client: &mut Client) {
        let work = client.work;
        let pause = dice.among(&[
            (150, 600),
            (150, 600),
            (600, 3 * SECOND),
            (3 * SECOND, 12 * SECOND),
            (12 * SECOND, 80 * SECOND),
        ]);
        let jitter = dice.pick(&[0, pause / 4, pause]);
        let burst = if dice.one_in(6) { dice.between(2, 12) } else { 1 };
        let pauses = dice.among(&[(0, 4), (0, 12), (500, 500)]);
        let history =
            (pause + work.duration()) * if burst > 1 && dice.one_in(2) { 1 } else { pauses };
        let mut at =
            dice.between(-SECOND, pause) - history.min(dice.between(70 * SECOND, 150 * SECOND));
        let last = if dice.one_in(5) {
            dice.between(-10 * SECOND, 10 * SECOND)
        } else {
            self.hook.timeout.min(self.hook.sleep + 20 * SECOND).min(60 * SECOND)
        };
        let mut schedule = Vec::new();
        while at < last {
            schedule.push(at);
            let is_in_burst = schedule.len() as Ms % burst != 0;
            at += work.duration() + if is_in_burst { 20 } else { pause + dice.between(0, jitter) };
        }
        client.rhythm = if burst > 1 { Rhythm::Bursts } else { Rhythm::Steady };
        client.schedule = schedule;
    }

    /// The only client sends one datagram, whose answer is still owed when the pod is deleted.
    fn leave_one_slow_query(&mut self, dice: &mut Dice) {
        let Some(&port) = self.ports.iter().find(|port| port.is_udp) else { return };
        let user = self.plain_user(dice);
        let work = Work { gap: dice.between(3 * SECOND, 14 * SECOND), ..user.work };
        let schedule = vec![-dice.between(1, SECOND)];
        self.clients = vec![Client { port, protocol: Protocol::Udp, work, schedule, ..user }];
    }

    /// Calls of different lengths on one HTTP/2 connection, as a gRPC channel has them.
    fn add_channel(&mut self, dice: &mut Dice) {
        let first = Client {
            port: self.ports[0],
            protocol: Protocol::Http2,
            reuse: dice.pick(&[Reuse::UntilTold, Reuse::Reconnects]),
            channel: Some(self.clients.len()),
            library: self.client_library(dice),
            ..self.plain_user(dice)
        };
        for _ in 0..dice.pick(&[2, 3, 5, 12]) {
            let gap = dice.among(&[(1, 80), (500, 6 * SECOND), (6 * SECOND, 40 * SECOND)]);
            let stream =
                Work { shape: Shape::Paced { is_announced: false }, pieces: 8, gap: gap / 8 + 1 };
            let work = if dice.one_in(8) { stream } else { Work { gap, ..first.work } };
            let mut member = Client { work, gives_up: dice.one_in(8), ..first.clone() };
            self.schedule(dice, &mut member);
            self.clients.push(member);
        }
    }

    /// A keep-alive client of the only replica, fast enough to run out of ports.
    fn add_flood(&mut self, dice: &mut Dice) {
        let user = self.plain_user(dice);
        self.clients.push(Client {
            port: self.ports[0],
            protocol: Protocol::Http1,
            reuse: Reuse::UntilTold,
            hears_at: dice.pick(&[NEVER, 4 * SECOND]),
            delay: 0,
            work: Work { gap: 1, ..user.work },
            schedule: (-100..8 * SECOND).step_by(4).collect(),
            ..user
        });
    }

    /// So many clients that the table of them may be full before the others come.
    fn add_crowd(&mut self, dice: &mut Dice) {
        let (user, from) = (self.plain_user(dice), -dice.between(20 * SECOND, 90 * SECOND));
        for address in 100..100 + dice.between(40, 400) as u32 {
            let schedule = vec![from + dice.between(0, SECOND)];
            self.clients.push(Client { address, schedule, ..user.clone() });
        }
        if dice.one_in(2) {
            self.add_busy_and_sparse(dice);
        }
    }

    /// Two clients of the main port, whose balancers hear at different times.
    fn add_busy_and_sparse(&mut self, dice: &mut Dice) {
        for (address, from, every) in
            [(20, -100 * SECOND, 400), (21, -18 * SECOND, dice.between(SECOND, 8 * SECOND))]
        {
            let schedule = (from..self.hook.sleep).step_by(every as usize).collect();
            let (port, protocol) = (self.ports[0], Protocol::Http1);
            self.clients.push(Client {
                address,
                port,
                protocol,
                schedule,
                ..self.plain_user(dice)
            });
        }
    }

    /// Sparse traffic in which no client comes twice.
    fn add_passers_by(&mut self, dice: &mut Dice) {
        let (user, every) = (self.plain_user(dice), dice.between(SECOND, 6 * SECOND));
        for (address, at) in
            (1000..).zip((-3 * every..self.hook.sleep.min(MINUTE)).step_by(every as usize))
        {
            self.clients.push(Client {
                address,
                schedule: vec![at],
                rhythm: Rhythm::PasserBy,
                ..user.clone()
            });
        }
    }
}
