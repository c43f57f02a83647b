//! The plugin gets into a cluster in every way that kubectl does.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use drain_tests::{
    cluster::{self, ADMIN_CONFIG, Cluster, NODE_IP, kubectl},
    http::read_head,
    isolated,
    shell::{fail, sh, succeed},
};
use serde_json::{Value, json};

fn serve(answer: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || answer(stream));
        }
    });
    address
}

/// It speaks SOCKS5 and CONNECT, and takes every name for the API server's.
fn proxy(mut client: TcpStream) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first)?;
    if first == [5] {
        let _greeting = client.read(&mut [0; 512])?;
        client.write_all(&[5, 0])?;
        let _request = client.read(&mut [0; 512])?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        read_head(&mut client)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let server = TcpStream::connect((NODE_IP, 6443))?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &server, &mut &client));
        io::copy(&mut &client, &mut &server).and(server.shutdown(std::net::Shutdown::Both))
    })
}

/// An OIDC issuer that gives this token for any refresh.
fn issuer(token: String) -> SocketAddr {
    serve(move |mut stream| {
        read_head(&mut stream)?;
        let endpoint = format!("http://{}/token", stream.local_addr()?);
        let body =
            json!({"token_endpoint": endpoint, "access_token": "a", "id_token": token}).to_string();
        let head = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: {}",
            body.len()
        );
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        io::copy(&mut stream, &mut io::sink()).map(drop)
    })
}

struct Case {
    /// These replace the fields of the admin's cluster, and its user.
    cluster: Value,
    user: Option<Value>,
    flags: String,
    variable: (&'static str, String),
}

impl Case {
    fn run(&self, words: &str) -> std::process::Command {
        let mut config: Value = serde_json::from_slice(&fs::read(ADMIN_CONFIG).unwrap()).unwrap();
        let [cluster, user] = ["clusters", "users"].map(|key| config[key][0].clone());
        for (key, mut spare) in [("clusters", cluster), ("users", user)] {
            spare["name"] = "spare".into();
            config[key].as_array_mut().unwrap().push(spare);
        }
        config["clusters"][0]["cluster"]
            .as_object_mut()
            .unwrap()
            .extend(self.cluster.as_object().unwrap().clone());
        self.user.iter().for_each(|user| config["users"][0]["user"] = user.clone());
        fs::write("/run/case.conf", config.to_string()).unwrap();
        let mut command = cluster::tool("kubectl");
        command.args(format!("{words} {}", self.flags).split_whitespace());
        command.env("KUBECONFIG", "/run/case.conf").env(self.variable.0, &self.variable.1);
        command
    }
}

#[test]
fn whatever_gets_kubectl_in_gets_the_plugin_in() {
    isolated(|| {
        let _cluster = Cluster::with_chart(&[]);
        kubectl("create serviceaccount root");
        kubectl(
            "create clusterrolebinding root --clusterrole=cluster-admin --serviceaccount=default:root",
        );
        let token = kubectl("create token root").trim().to_owned();
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}});
        fs::write("/run/credential", credential.to_string()).unwrap();
        sh("cd /run/cluster
            openssl req -newkey rsa:2048 -nodes -keyout v1.key -subj /O=system:masters/CN=old | openssl x509 -req -CA ca.crt -CAkey ca.key -out v1.crt");
        let proxy = serve(proxy);
        // The second part of this token is {"exp":1}.
        let oidc = json!({"idp-issuer-url": format!("http://{}", issuer(token.clone())), "client-id": "a", "refresh-token": "b", "id-token": "e30.eyJleHAiOjF9.e30"});
        let helper = json!({"apiVersion": credential["apiVersion"], "interactiveMode": "Never", "command": "sh", "args": ["-c", "echo >>/run/calls; cat /run/credential"]});

        let plain = || Case {
            cluster: json!({}),
            user: None,
            flags: String::new(),
            variable: ("UNUSED", String::new()),
        };
        let at = |host: &str, proxy_url: Option<String>| json!({"server": format!("https://{host}:6443"), "tls-server-name": NODE_IP, "proxy-url": proxy_url});
        let with_user =
            |user, flags: &str| Case { user: Some(user), flags: flags.to_owned(), ..plain() };
        let with_helper = with_user(json!({"exec": helper}), "");
        let cases = [
            Case { variable: ("KUBECONFIG", "/run/missing:/run/case.conf".to_owned()), ..plain() },
            Case { variable: ("TMPDIR", "/run/missing".to_owned()), ..plain() },
            Case { cluster: at("api.invalid", Some(format!("socks5://{proxy}"))), ..plain() },
            Case {
                cluster: at("api.invalid", None),
                variable: ("HTTPS_PROXY", proxy.to_string()),
                ..plain()
            },
            Case {
                cluster: at("127.0.0.1", None),
                variable: ("HTTPS_PROXY", "http://127.0.0.1:1".to_owned()),
                ..plain()
            },
            Case {
                cluster: at("api.invalid", None),
                flags: "--cluster spare".to_owned(),
                ..plain()
            },
            Case {
                cluster: json!({"certificate-authority": null}),
                flags: "--insecure-skip-tls-verify".to_owned(),
                ..plain()
            },
            Case {
                flags: "--as nobody --as-group other --as-group system:masters".to_owned(),
                ..plain()
            },
            with_user(
                json!({"client-certificate": "/run/cluster/v1.crt", "client-key": "/run/cluster/v1.key"}),
                "",
            ),
            with_user(json!({"token": "wrong"}), "--user spare"),
            with_user(json!({"token": "wrong"}), &format!("--token {token}")),
            with_user(json!({"auth-provider": {"name": "oidc", "config": oidc}}), ""),
        ];
        for case in &cases {
            succeed(&mut case.run("get pods --namespace=kube-system"));
            assert!(succeed(&mut case.run("cni-drain doctor")).contains("node1  ok"));
        }
        assert!(succeed(&mut with_helper.run("cni-drain doctor")).contains("node1  ok"));
        assert_eq!(fs::read_to_string("/run/calls").unwrap(), "\n");

        for variable in [plain().variable, cases[1].variable.clone()] {
            let stranger = Case { flags: "--as nobody".to_owned(), variable, ..plain() };
            assert!(
                fail(&mut stranger.run("cni-drain report")).contains("cannot list Events instead")
            );
        }
        let wrong = with_user(json!({"token": "wrong"}), "");
        assert!(fail(&mut wrong.run("cni-drain doctor")).contains("Unauthorized"));
        assert_eq!(
            sh("cat /proc/[0-9]*/cmdline | grep -ac 'append-server-pat[h]' || true").trim(),
            "0"
        );
    });
}
