//! As much of an NRI plugin as it takes to register with containerd.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use crate::shell::PATIENCE;

pub const SOCKET: &str = "/run/nri/nri.sock";

/// The two ttrpc connections that share the socket.
const RUNTIME_CALLS: u32 = 1;
const PLUGIN_CALLS: u32 = 2;

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

pub struct Plugin(UnixStream);

impl Plugin {
    /// The runtime then waits for its lock.
    pub fn register() -> Self {
        let field =
            |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
        let mut plugin = Self(UnixStream::connect(SOCKET).unwrap());
        plugin.0.set_read_timeout(Some(PATIENCE)).unwrap();
        let name_and_index = [field(1, b"test"), field(2, b"10")].concat();
        let call = [
            field(1, b"nri.pkg.api.v1alpha1.Runtime"),
            field(2, b"RegisterPlugin"),
            field(3, &name_and_index),
        ];
        plugin.send(PLUGIN_CALLS, REQUEST, &call.concat());
        plugin.await_call("Configure");
        plugin.send(RUNTIME_CALLS, RESPONSE, &[]);
        plugin
    }

    /// Returns when the runtime has got its lock.
    pub fn await_synchronize(mut self) {
        self.await_call("Synchronize");
    }

    /// On the connection's first stream.
    fn send(&mut self, connection: u32, kind: u8, body: &[u8]) {
        let length = body.len() as u32;
        let headers = [connection, length + 10, length, 1].map(u32::to_be_bytes).concat();
        self.0.write_all(&[&headers[..], &[kind, 0], body].concat()).unwrap();
    }

    fn await_call(&mut self, method: &str) {
        let (mut received, mut byte) = (Vec::new(), [0]);
        while !received.ends_with(method.as_bytes()) {
            self.0.read_exact(&mut byte).unwrap();
            received.extend(byte);
        }
    }
}
