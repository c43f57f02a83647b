//! Without unix sockets, `kubectl proxy` would lend the user's credentials to everyone on the machine.

use super::{PodPort, kubectl::Kubectl};

pub enum Socket {}

impl Socket {
    pub async fn open(_: &Kubectl) -> anyhow::Result<Option<Self>> {
        Ok(None)
    }

    pub async fn get(&self, _: &str) -> anyhow::Result<Vec<u8>> {
        match *self {}
    }

    pub async fn get_from_pod(&self, _: &PodPort, _: &str) -> anyhow::Result<Vec<u8>> {
        match *self {}
    }
}
