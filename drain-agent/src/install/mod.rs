//! Puts the plugin into the node's CNI chain, and takes it out again.
//!
//! `plan.rs` decides what the config directory should hold. This file makes it so.

mod chain;
mod configs;
mod conflist;
mod files;
pub mod guard;
mod json;
pub mod keeper;
mod loadable;
mod multus;
mod nri;
mod plan;
mod runtime;

use std::{
    fs, io,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use drain_api::{
    settings::{DEFAULT_RUN_DIR, Entry},
    time::Uptime,
};
use drain_core::{PLUGIN_NAME, store::RunDir};
use serde_json::{Value, json};

pub use self::{chain::Chain, runtime::Runtime};
use self::{
    configs::{Configs, Step},
    plan::{Plan, Wanted},
};
use crate::host;

/// An owner that watches its list has put it back long before this.
const PROBATION: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Installer {
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    pub run_dir: RunDir,
    /// `None` accepts an entry that is already there, whatever its keys.
    pub entry: Option<Entry>,
    /// The runtime searches `bin_dir`, even if the chain's other plugins are elsewhere.
    pub trusts_bin_dir: bool,
    pub converts_any_single: bool,
    pub runtime: Runtime,
    /// The list's owner is known to take our entry out again.
    pub is_list_restored: bool,
}

/// What one install or uninstall did. Even one that fails may have taken entries out.
pub struct Pass<T> {
    pub written: Vec<PathBuf>,
    pub removed: Vec<PathBuf>,
    pub result: anyhow::Result<T>,
}

impl Installer {
    /// An entry that is written into a list counts only once its owner has let it stay.
    pub fn install(&self) -> Pass<Chain> {
        let mut pass = self.write_once();
        let is_new =
            |chain: &&Chain| pass.written.contains(&chain.path) && chain.our_drop_in().is_none();
        let Some(chain) = pass.result.as_ref().ok().filter(is_new) else { return pass };
        if self.entry_stays() {
            return pass;
        }
        if chain.drop_in_dir.is_none() || self.runtime.reads_drop_ins() != Some(true) {
            pass.result = Err(self.restored(chain));
            return pass;
        }
        let second = Self { is_list_restored: true, ..self.clone() }.write_once();
        Pass { removed: [pass.removed, second.removed].concat(), ..second }
    }

    fn entry_stays(&self) -> bool {
        let has_entry = || {
            let chain = files::read_configs(&self.conf_dir).and_then(|now| Chain::find(&now));
            chain.is_ok_and(|chain| chain.types.iter().any(|kind| kind == PLUGIN_NAME))
        };
        let end = Uptime::now() + PROBATION;
        while has_entry() {
            if Uptime::now() >= end {
                return true;
            }
            sleep(PROBATION / 20);
        }
        false
    }

    fn restored(&self, chain: &Chain) -> anyhow::Error {
        let other_way = match (&chain.drop_in_dir, self.runtime.reads_drop_ins()) {
            (None, _) => "this config takes no plugin from another file",
            (_, None) => {
                "the runtime is not known (--runtime). containerd 2.1 and later take ours from another file"
            }
            (_, Some(_)) => "only containerd 2.1 and later take a plugin from another file",
        };
        anyhow!(
            "the owner of {} takes our entry out again, so no pod is held, and {other_way}. \
             With Cilium, cni.exclusive=false lets the entry stay; the change restarts Cilium",
            chain.path.display()
        )
    }

    /// The binary goes first: an entry without it would block every pod on the node.
    fn write_once(&self) -> Pass<Chain> {
        let patience = self.patience();
        let mut binary = host::plugin_can_hold();
        let is_bin_dir_wrong = || {
            files::read_configs(&self.conf_dir).is_ok_and(|now| self.plan(&now).is_bin_dir_wrong)
        };
        if binary.is_ok() && !is_bin_dir_wrong() {
            binary = self.place_binary(patience);
        }
        let went = || bail!("{} is not there: run the install again", self.binary().display());
        let mut pass = self.edit(patience, |configs| {
            let Plan { configs: after, chain, .. } = self.plan(configs);
            // An older binary still serves an entry that is there, but gets no new one.
            match (files::is_executable(&self.binary()), &binary) {
                (true, Ok(())) => (after, chain),
                (true, Err(_)) => (configs.clone(), chain),
                (false, _) => (plan::uninstall(configs), chain.and_then(|_| went())),
            }
        });
        pass.result = binary.and(pass.result);
        pass
    }

    /// A file that cannot be read does not stop the others.
    pub fn uninstall(&self) -> Pass<()> {
        self.edit(self.patience(), |configs| {
            let after = plan::uninstall(configs);
            let result = plan::uncleaned(&after).pop().map_or(Ok(()), Err);
            (after, result)
        })
    }

    pub fn check_binary(&self) -> anyhow::Result<PathBuf> {
        let path = self.binary();
        let remedy = "run `drain-agent install`, and check --cni-bin-dir";
        ensure!(
            files::is_executable(&path),
            "{} is missing or not executable: {remedy}",
            path.display()
        );
        // With no copy beside the agent there is nothing to compare with.
        ensure!(
            !matches!(self.missing_binary(), Ok(Some(_))),
            "{} is from another release: {remedy}",
            path.display()
        );
        Ok(path)
    }

    /// The chain in use, if an install would change nothing.
    pub fn check_entry(&self) -> anyhow::Result<Chain> {
        let configs = files::read_configs(&self.conf_dir)?;
        let plan = self.plan(&configs);
        let chain = plan.chain?;
        match configs.edits_to(&plan.configs).first() {
            None => Ok(chain),
            Some(edit) => bail!(
                "{} lacks our entry, or has another: run `drain-agent install`",
                edit.replaces.display()
            ),
        }
    }

    fn plan(&self, configs: &Configs) -> Plan {
        // A link counts even if it dangles: k3s's and MicroK8s's lead out of the agent's pod.
        let is_in_bin_dir = |plugin: &str| {
            let found = fs::symlink_metadata(self.bin_dir.join(plugin));
            self.trusts_bin_dir
                || !found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let wanted = Wanted {
            entry: self.our_entry(),
            keeps_keys: self.entry.is_none(),
            converts_any_single: self.converts_any_single,
            reads_drop_ins: self.runtime.reads_drop_ins(),
            is_list_restored: self.is_list_restored,
            bin_dir: &self.bin_dir,
            is_in_bin_dir: &is_in_bin_dir,
        };
        plan::install(configs, &wanted)
    }

    /// Makes the config directory what `decide` says, and writes nothing if it is that already.
    fn edit<T>(
        &self,
        patience: Uptime,
        decide: impl Fn(&Configs) -> (Configs, anyhow::Result<T>),
    ) -> Pass<T> {
        let (mut written, mut removed) = (Vec::new(), Vec::new());
        let look = || {
            let before = files::read_configs(&self.conf_dir)?;
            let (after, result) = decide(&before);
            anyhow::Ok((before.edits_to(&after), result))
        };
        let result = look().and_then(|(edits, result)| {
            if edits.is_empty() {
                return result;
            }
            self.await_holds(patience);
            let _lock = files::lock(&self.conf_dir)?;
            // The files may have changed during the wait.
            let (edits, result) = look()?;
            let mut failure = None;
            for edit in edits {
                // Each step relies on those before it.
                if failure.is_some() && edit.step(&self.conf_dir) > Step::ChangeOrRemoveEntry {
                    break;
                }
                match files::apply(&edit, &self.conf_dir) {
                    Ok(()) if edit.text.is_some() => written.push(edit.path),
                    Ok(()) => removed.push(edit.path),
                    Err(error) => failure = Some(error),
                }
            }
            failure.map_or(result, Err)
        });
        Pass { written, removed, result }
    }

    fn binary(&self) -> PathBuf {
        self.bin_dir.join(PLUGIN_NAME)
    }

    fn place_binary(&self, patience: Uptime) -> anyhow::Result<()> {
        let Some(binary) = self.missing_binary()? else { return Ok(()) };
        // CRI-O reloads on a change in this directory too.
        self.await_holds(patience);
        let _lock = files::lock(&self.bin_dir)?;
        files::replace_executable(&self.binary(), &binary)
    }

    /// The plugin's bytes, unless they are in place already.
    fn missing_binary(&self) -> anyhow::Result<Option<Vec<u8>>> {
        let source = std::env::current_exe()
            .context("cannot find the agent's own binary")?
            .with_file_name(PLUGIN_NAME);
        let binary = fs::read(&source).with_context(|| {
            format!("cannot read {}: put the plugin beside the agent", source.display())
        })?;
        let target = self.binary();
        let is_in_place =
            files::is_executable(&target) && fs::read(&target).is_ok_and(|found| found == binary);
        Ok((!is_in_place).then_some(binary))
    }

    fn our_entry(&self) -> Value {
        let mut entry = json!({"type": PLUGIN_NAME, "capabilities": {"io.kubernetes.cri.pod-annotations": true}});
        if self.run_dir.path() != Path::new(DEFAULT_RUN_DIR) {
            entry["runDir"] = self.run_dir.path().to_string_lossy().into();
        }
        for (key, value) in self.entry.iter().flat_map(Entry::keys) {
            entry[key] = value.clone();
        }
        entry
    }

    fn patience(&self) -> Uptime {
        Uptime::now() + self.entry.clone().unwrap_or_default().settings().0.max_deadline
    }

    /// On some runtimes, a reload during a hold blocks every ADD until the hold ends.
    fn await_holds(&self, limit: Uptime) {
        while self.run_dir.has_running_hold() && Uptime::now() < limit {
            sleep(Duration::from_millis(50));
        }
    }
}
