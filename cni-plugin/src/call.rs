//! What the runtime passes: the environment, and the config on stdin.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, Read, Write},
    path::PathBuf,
};

use drain_api::{
    record::{Key, PodName, Sandbox},
    settings::{Annotations, Entry, text_of},
    text::clip,
    value::is_word,
};
use drain_core::{MAX_CONFIG_BYTES, SPEC_VERSIONS, netns::Netns};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, value::RawValue};

pub const NEWEST_VERSION: &str = SPEC_VERSIONS[SPEC_VERSIONS.len() - 1];

/// An error as the CNI spec has it.
#[derive(Debug)]
pub struct CniError {
    pub code: u8,
    pub message: String,
}

impl CniError {
    pub fn bad_environment(message: String) -> Self {
        Self { code: 4, message }
    }

    fn io(error: io::Error) -> Self {
        Self { code: 5, message: format!("cannot talk to the runtime: {error}") }
    }

    fn undecodable(message: String) -> Self {
        Self { code: 6, message }
    }
}

pub struct Invocation {
    pub key: Key,
    pub name: PodName,
    pub netns: Option<PathBuf>,
    pub config: Config,
}

impl Invocation {
    pub fn read() -> Result<Self, CniError> {
        Ok(Self {
            key: Key {
                id: clip(&variable("CNI_CONTAINERID")),
                ifname: clip(&variable("CNI_IFNAME")),
            },
            name: pod_name(&variable("CNI_ARGS")),
            netns: Some(variable("CNI_NETNS")).filter(|path| !path.is_empty()).map(PathBuf::from),
            config: Config::read()?,
        })
    }

    pub fn sandbox(&self, netns: &Netns) -> Sandbox {
        Sandbox {
            key: self.key.clone(),
            name: self.name.clone(),
            network: self.config.network(),
            netns: self.netns.clone().unwrap_or_default(),
            netns_cookie: netns.cookie(),
            entry: self.config.entry(),
            annotations: self.config.annotations(),
        }
    }
}

/// The config's values, each read only when it is needed: a bad one cannot spoil the others.
#[derive(Default)]
pub struct Config(BTreeMap<String, Box<RawValue>>);

impl Config {
    pub fn read() -> Result<Self, CniError> {
        let mut bytes = Vec::new();
        io::stdin()
            .take(MAX_CONFIG_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(CniError::io)?;
        Self::parse(&bytes)
    }

    fn parse(bytes: &[u8]) -> Result<Self, CniError> {
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(CniError::undecodable(format!(
                "the config is over the limit of {MAX_CONFIG_BYTES} bytes"
            )));
        }
        serde_json::from_str(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}'))
            .map(Self)
            .map_err(|error| {
                CniError::undecodable(format!("the config is not a JSON object: {error}"))
            })
    }

    /// Like Go's decoder, this ignores the case of keys.
    pub fn raw(&self, key: &str) -> Option<&RawValue> {
        self.0.iter().find(|(name, _)| is_word(name, key)).map(|(_, value)| &**value)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?.get()).ok()
    }

    pub fn cni_version(&self) -> String {
        self.get("cniVersion").unwrap_or_else(|| NEWEST_VERSION.to_owned())
    }

    pub fn network(&self) -> String {
        clip(&self.get::<String>("name").unwrap_or_default())
    }

    pub fn entry(&self) -> Entry {
        // What JSON allows and `Value` does not, such as 1e999, is left for the warning to quote.
        let value =
            |raw: &RawValue| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().into());
        Entry::new(self.0.iter().map(|(key, raw)| (key.clone(), value(raw))).collect())
    }

    fn annotations(&self) -> Annotations {
        let runtime: Map<String, Value> = self.get("runtimeConfig").unwrap_or_default();
        let all = runtime.get("io.kubernetes.cri.pod-annotations").and_then(Value::as_object);
        all.into_iter().flatten().map(|(key, value)| (key, text_of(value))).collect()
    }
}

/// libcni sets the variables that it has no value for to the empty string.
pub fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}

/// Writes the verb's result for the runtime.
pub fn answer(result: impl Display) -> Result<(), CniError> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{result}").and_then(|()| stdout.flush()).map_err(CniError::io)
}

fn pod_name(args: &str) -> PodName {
    let arg = |wanted| {
        let mut pairs = args.split(';').filter_map(|pair| pair.split_once('='));
        pairs
            .find(|(key, _)| is_word(key, wanted))
            .map_or(String::new(), |(_, value)| clip(value.trim()))
    };
    PodName {
        namespace: arg("K8S_POD_NAMESPACE"),
        pod: arg("K8S_POD_NAME"),
        uid: arg("K8S_POD_UID"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_bad_value_spoils_no_other() {
        let text = "\u{feff}{\"Deadline\": 7, \"idleAfter\": 1e999, \"name\": 5, \"runtimeConfig\": []}\r\n";
        let config = Config::parse(text.as_bytes()).unwrap();
        let (settings, warnings) = config.entry().settings();
        assert_eq!(settings.deadline, Duration::from_secs(7));
        assert_eq!(
            warnings.iter().map(|w| (&*w.key, &*w.value)).collect::<Vec<_>>(),
            [("idleAfter", "1e999")]
        );
        assert_eq!(config.annotations(), Annotations::default());
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn args_are_found_in_any_order_among_junk(
            pairs in Just(vec!["K8S_POD_NAME=a=b", "K8S_POD_NAMESPACE=n", "", "=", "IgnoreUnknown=1"]).prop_shuffle(),
            junk in "[^Kk]*",
        ) {
            let name = pod_name(&format!("{junk};{}", pairs.join(";")));
            prop_assert_eq!((&*name.namespace, &*name.pod, &*name.uid), ("n", "a=b", ""));
        }

        #[test]
        fn a_damaged_config_is_read_or_refused(at in 0..150usize, damage: Vec<u8>) {
            let mut bytes = br#"{"cniVersion":"1.0.0","name":"n","deadline":"15s","namespaces":["a"],
                "runtimeConfig":{"io.kubernetes.cri.pod-annotations":{"cni-drain/deadline":"1s"}}}"#.to_vec();
            bytes.splice(at..=at, damage.into_iter().take(3));
            match Config::parse(&bytes) {
                Ok(config) => {
                    let (settings, _) = config.entry().settings();
                    settings.policy("a", &config.annotations());
                    prop_assert!(settings.deadline <= Duration::from_secs(50));
                }
                Err(error) => prop_assert_eq!(error.code, 6),
            }
        }
    }
}
