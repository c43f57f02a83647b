//! Reads and replaces files in the CNI directories, which the runtime watches.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use drain_core::MAX_CONFIG_BYTES;

use super::configs::{Configs, Edit, LIST_EXTENSION};

/// No runtime takes this for a config, and there is only ever one, however often we crash.
const DRAFT_NAME: &str = ".cni-drain.draft";

/// The files in `dir` that a runtime takes for configs, or may come to.
pub fn read_configs(dir: &Path) -> anyhow::Result<Configs> {
    let mut configs = Configs { dir: dir.to_owned(), ..Configs::default() };
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(configs),
        result => result.map_err(cannot("read", dir))?,
    };
    let readable = |path: PathBuf| read(&path).ok().map(|text| (path, text));
    for path in entries.flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            let inner =
                fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
            configs
                .drop_ins
                .extend(inner.filter(|path| ends_in(path, &["conf"])).filter_map(readable));
        } else if ends_in(&path, &["cilium_bak"]) {
            configs.backups.extend(readable(path));
        } else if ends_in(&path, &["conf", LIST_EXTENSION, "json"]) {
            if path.is_symlink() {
                configs.symlinks.insert(path.clone());
            }
            configs.files.insert(path.clone(), read(&path).map_err(|error| format!("{error:#}")));
        }
    }
    Ok(configs)
}

fn ends_in(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found == *known))
}

/// `dir` is the config directory.
pub fn apply(edit: &Edit, dir: &Path) -> anyhow::Result<()> {
    let Some(subdirectory) = edit.path.parent().filter(|&parent| parent != dir) else {
        return change(edit);
    };
    let made = fs::create_dir_all(subdirectory).map_err(cannot("make", subdirectory));
    let changed = made.and_then(|()| change(edit));
    // This fails, as it should, for one that still has a file.
    let _ = fs::remove_dir(subdirectory);
    changed?;
    // containerd watches only the directory itself, and reloads when a file there is removed.
    let draft = dir.join(DRAFT_NAME);
    File::create(&draft)
        .and_then(|_| fs::remove_file(&draft))
        .map_err(|error| explain(error, &draft))
        .with_context(|| format!("cannot have the runtime read {}", edit.path.display()))
}

fn change(edit: &Edit) -> anyhow::Result<()> {
    let write =
        |text: &String| Draft::write(&edit.path, text.as_bytes(), Owner::of(&edit.replaces)?);
    let draft = edit.text.as_ref().map(write).transpose()?;
    // The file's owner takes no lock. Looking again just before the change is the best there is.
    let found = read(&edit.path).ok();
    if found == edit.text {
        // A symlink to a file that was edited before it.
        return Ok(());
    }
    ensure!(found == edit.was, "{} changed while it was being edited", edit.path.display());
    match draft {
        Some(draft) => draft.publish(),
        None => fs::remove_file(&edit.path).map_err(cannot("remove", &edit.path)),
    }
}

/// Keeps the agent and a `drain-agent install` from sharing a draft.
pub fn lock(dir: &Path) -> anyhow::Result<File> {
    let file = fs::create_dir_all(dir).and_then(|()| File::open(dir));
    file.and_then(|file| file.lock().map(|()| file)).map_err(cannot("use", dir))
}

/// Words an error as "cannot VERB PATH", followed by its cause and any remedy.
fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> anyhow::Error {
    move |error| explain(error, path).context(format!("cannot {verb} {}", path.display()))
}

/// Adds the remedy to a "Permission denied" that comes of who owns `path`, or its directory.
fn explain(error: io::Error, path: &Path) -> anyhow::Error {
    let owner_of = |part: &Path| Some((part.to_owned(), fs::metadata(part).ok()?.uid()));
    let nearest: Vec<_> = path.ancestors().filter_map(owner_of).take(2).collect();
    let remedy = match nearest.iter().find(|(_, user)| *user != 0) {
        _ if error.kind() != io::ErrorKind::PermissionDenied => return error.into(),
        _ if !nix::unistd::geteuid().is_root() => "run this as root".to_owned(),
        Some((part, user)) => {
            format!("{} belongs to user {user}, so give the agent CAP_DAC_OVERRIDE", part.display())
        }
        None => "if SELinux or AppArmor forbids it, set the chart's `privileged`".to_owned(),
    };
    anyhow::anyhow!("{error}: {remedy}")
}

fn read(path: &Path) -> anyhow::Result<String> {
    let metadata = fs::metadata(path).with_context(|| match fs::read_link(path) {
        Ok(target) => {
            format!("it is a symlink to {}, which cannot be reached from here", target.display())
        }
        Err(_) => "it cannot be read".to_owned(),
    })?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| explain(error, path))
        .context("it cannot be read")?;
    ensure!(bytes.len() <= MAX_CONFIG_BYTES, "it is over the limit of {MAX_CONFIG_BYTES} bytes");
    String::from_utf8(bytes).context("it is not UTF-8")
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o100 != 0)
}

#[derive(Clone, Copy)]
struct Owner {
    mode: u32,
    ids: Option<(u32, u32)>,
}

impl Owner {
    fn of(path: &Path) -> anyhow::Result<Self> {
        let metadata =
            fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { mode: metadata.mode() & 0o7777, ids: Some((metadata.uid(), metadata.gid())) })
    }
}

pub fn replace_executable(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    Draft::write(path, bytes, Owner { mode: 0o755, ids: None })?.publish()
}

/// A whole new file beside the one that it will replace. It is removed unless it is published.
struct Draft {
    draft: PathBuf,
    path: PathBuf,
    /// What `path` resolves to. A symlink stays a symlink.
    target: PathBuf,
}

impl Draft {
    fn write(path: &Path, bytes: &[u8], owner: Owner) -> anyhow::Result<Self> {
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let this = Self { draft: target.with_file_name(DRAFT_NAME), path: path.to_owned(), target };
        let write = || {
            let _ = fs::remove_file(&this.draft);
            let mut file = File::create_new(&this.draft)?;
            file.set_permissions(Permissions::from_mode(owner.mode))?;
            if let Some((user, group)) = owner.ids {
                // Without CAP_CHOWN the file becomes root's, which every runtime can read.
                let _ = fchown(&file, Some(user), Some(group));
            }
            file.write_all(bytes)?;
            file.sync_all()
        };
        write()
            .map_err(|error| explain(error, &this.draft))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(this)
    }

    fn publish(self) -> anyhow::Result<()> {
        let publish = || {
            fs::rename(&self.draft, &self.target)?;
            // The runtime watches only its own directory, so the link is renewed to wake it.
            if let Ok(link) = fs::read_link(&self.path) {
                let draft = self.path.with_file_name(DRAFT_NAME);
                let _ = fs::remove_file(&draft);
                symlink(link, &draft)?;
                fs::rename(draft, &self.path)?;
            }
            io::Result::Ok(())
        };
        publish().map_err(cannot("replace", &self.path))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}
