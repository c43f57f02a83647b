//! Puts the plugin into the node's CNI chain, and takes it out again.

mod conflist;
mod files;
pub mod keeper;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use drain_core::{
    PLUGIN_NAME,
    settings::{DEFAULT_RUN_DIR, Entry},
    store::RunDir,
    time::Uptime,
};
use serde_json::{Value, json};

use self::conflist::Conflist;
use crate::cli::Cni;

#[derive(Clone)]
pub struct Installer {
    conf_dir: PathBuf,
    bin_dir: PathBuf,
    run_dir: RunDir,
    /// `None` accepts an entry that is already there, whatever its keys.
    entry: Option<Entry>,
}

pub struct Installed {
    pub conflist: PathBuf,
    pub was_written: bool,
}

/// One file's new content, under its own name or another.
struct Edit {
    from: PathBuf,
    was: String,
    to: PathBuf,
    text: String,
}

impl Installer {
    pub fn new(cni: &Cni) -> Self {
        let (conf_dir, bin_dir) = (cni.cni_conf_dir.clone(), cni.cni_bin_dir.clone());
        Self { conf_dir, bin_dir, run_dir: cni.run_dir.get(), entry: cni.plugin_config.clone() }
    }

    /// The binary goes first: an entry without it would block every pod on the node.
    pub fn install(&self) -> anyhow::Result<Installed> {
        let patience = self.patience();
        if let Some(binary) = self.missing_binary()? {
            // CRI-O reloads on a change in this directory too.
            self.await_holds(patience);
            fs::create_dir_all(&self.bin_dir)
                .with_context(|| format!("cannot create {}", self.bin_dir.display()))?;
            let _lock = lock(&self.bin_dir)?;
            files::replace(&self.bin_dir.join(PLUGIN_NAME), &binary, files::Owner::EXECUTABLE)?;
        }
        let (conflist, edit) = self.plan()?;
        if edit.is_none() {
            return Ok(Installed { conflist, was_written: false });
        }
        self.await_holds(patience);
        let _lock = lock(&self.conf_dir)?;
        // The file may have changed during the wait.
        let (conflist, edit) = self.plan()?;
        Ok(Installed { conflist, was_written: edit.map(Edit::apply).transpose()?.is_some() })
    }

    /// Gives the files that it changed. One that cannot be read does not stop the others.
    pub fn uninstall(&self) -> anyhow::Result<Vec<PathBuf>> {
        let patience = self.patience();
        let (mut changed, mut failure) = (Vec::new(), None);
        for path in files::configs(&self.conf_dir)? {
            let undone = plan_removal(&path).and_then(|edit| {
                if edit.is_none() {
                    return Ok(None);
                }
                self.await_holds(patience);
                let _lock = lock(&self.conf_dir)?;
                plan_removal(&path)?.map(Edit::apply).transpose()
            });
            match undone {
                Ok(path) => changed.extend(path),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(changed), Err)
    }

    pub fn check_binary(&self) -> anyhow::Result<PathBuf> {
        let path = self.bin_dir.join(PLUGIN_NAME);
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

    pub fn check_entry(&self) -> anyhow::Result<PathBuf> {
        match self.plan()? {
            (conflist, None) => Ok(conflist),
            (_, Some(edit)) => bail!(
                "{} lacks our entry, or has another: run `drain-agent install`",
                edit.from.display()
            ),
        }
    }

    /// The plugin's bytes, unless they are in place already.
    fn missing_binary(&self) -> anyhow::Result<Option<Vec<u8>>> {
        let source = std::env::current_exe()
            .context("cannot find the agent's own binary")?
            .with_file_name(PLUGIN_NAME);
        let binary = fs::read(&source).with_context(|| {
            format!("cannot read {}: put the plugin beside the agent", source.display())
        })?;
        let target = self.bin_dir.join(PLUGIN_NAME);
        let is_in_place =
            files::is_executable(&target) && fs::read(&target).is_ok_and(|found| found == binary);
        Ok((!is_in_place).then_some(binary))
    }

    /// The list that the runtime will use, and the edit that it needs.
    fn plan(&self) -> anyhow::Result<(PathBuf, Option<Edit>)> {
        let configs = files::configs(&self.conf_dir)?;
        let Some(from) = configs.first().cloned() else {
            bail!(
                "{} has no CNI config yet: install the main CNI, or check --cni-conf-dir",
                self.conf_dir.display()
            );
        };
        let left_alone = || format!("{} is left alone", from.display());
        let was = files::read(&from).with_context(left_alone)?;
        let to = from.with_extension(files::LIST_EXTENSION);
        let list = if to == from {
            was.clone()
        } else {
            wrap(&from, &to, &was, &configs).with_context(left_alone)?
        };
        let text = Conflist::parse(&list)
            .and_then(|list| list.with_entry(&self.our_entry(), self.entry.is_some()))
            .with_context(left_alone)?;
        Ok((to.clone(), (text != was).then_some(Edit { from, was, to, text })))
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

    /// From containerd 2.0.1, a reload during a hold blocks every ADD until the hold ends.
    fn await_holds(&self, limit: Uptime) {
        while self.run_dir.has_running_hold() && Uptime::now() < limit {
            sleep(Duration::from_millis(50));
        }
    }
}

impl Edit {
    /// Gives the path of the file that now holds the config.
    fn apply(self) -> anyhow::Result<PathBuf> {
        let owner = files::Owner::of(&self.from)?;
        let draft = files::Draft::write(&self.to, self.text.as_bytes(), owner)?;
        // The file's owner takes no lock. Looking again just before the rename is the best there is.
        ensure!(
            files::read(&self.from)? == self.was,
            "{} changed while it was being edited",
            self.from.display()
        );
        draft.publish()?;
        if self.from != self.to {
            fs::remove_file(&self.from)
                .with_context(|| format!("cannot remove {}", self.from.display()))?;
        }
        Ok(self.to)
    }
}

/// A single config as a list, if that list can take its place.
fn wrap(from: &Path, to: &Path, text: &str, configs: &[PathBuf]) -> anyhow::Result<String> {
    const REMEDY: &str = "have its owner write a .conflist";

    ensure!(
        !from.is_symlink(),
        "it is a symlink to a single config, which cannot become a list; {REMEDY}"
    );
    if let Some(next) = configs.get(1).filter(|next| next.as_path() < to) {
        bail!("as a list it would sort after {}; {REMEDY}", next.display());
    }
    let is_ours =
        |text: String| Conflist::parse(&text).is_ok_and(|list| list.converted_from().is_some());
    ensure!(
        !to.exists() || files::read(to).is_ok_and(is_ours),
        "as a list it would overwrite {}; remove one of the two",
        to.display()
    );
    conflist::wrap(text, &from.file_name().unwrap_or_default().to_string_lossy())
}

fn plan_removal(path: &Path) -> anyhow::Result<Option<Edit>> {
    let left_alone = || format!("{} is left alone", path.display());
    let was = files::read(path).with_context(left_alone)?;
    if !was.contains(PLUGIN_NAME)
        || path.extension().is_none_or(|extension| extension != files::LIST_EXTENSION)
    {
        return Ok(None);
    }
    let mut text = Conflist::parse(&was).with_context(left_alone)?.without_entry();
    let mut to = path.to_owned();
    if let Some((name, single)) = Conflist::parse(&text).ok().and_then(|list| list.unwrap_single())
    {
        // Only the extension is taken from the file, so it cannot name another directory.
        to.set_extension(if name.ends_with(".json") { "json" } else { "conf" });
        // The owner may have written its config again since.
        text = if to.exists() { files::read(&to)? } else { single };
    }
    Ok((text != was).then(|| Edit { from: path.to_owned(), was, to, text }))
}

/// Keeps the agent and a `drain-agent install` from sharing a draft.
fn lock(dir: &Path) -> anyhow::Result<File> {
    let file = File::open(dir).and_then(|file| file.lock().map(|()| file));
    file.with_context(|| format!("cannot lock {}", dir.display()))
}
