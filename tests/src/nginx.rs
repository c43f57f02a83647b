//! nginx, outside any pod.

use std::{
    fs,
    net::SocketAddr,
    process::{Child, Command},
};

use crate::shell::{eventually, sh};

/// Starts it in this thread's netns, with this in its `http` block, and waits until it listens at `address`.
pub fn start(address: SocketAddr, http: &str) -> Child {
    let file = format!("/run/nginx-{address}.conf");
    let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|kind| format!("{kind}_temp_path /run;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid /run/nginx.pid; events {{}}
        http {{ access_log off; keepalive_requests 1000000; {temporary} {http} }}"
    );
    fs::write(&file, config).unwrap();
    let nginx = Command::new("nginx").args(["-e", "stderr", "-c", &file]).spawn().unwrap();
    eventually("nginx", || !sh(format!("ss -tlH sport {}", address.port())).is_empty());
    nginx
}
