//! Reads and replaces files in the CNI directories, which the runtime watches.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use drain_core::MAX_CONFIG_BYTES;

pub const LIST_EXTENSION: &str = "conflist";

/// No runtime takes this for a config, and there is only ever one, however often we crash.
const DRAFT_NAME: &str = ".cni-drain.draft";

/// The configs in the order in which the runtime tries them.
pub fn configs(dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.with_context(|| format!("cannot read {}", dir.display()))?,
    };
    let is_config = |path: &PathBuf| {
        path.extension().is_some_and(|found| {
            ["conf", LIST_EXTENSION, "json"].iter().any(|known| found == *known)
        }) && !path.is_dir()
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_config).collect();
    paths.sort();
    Ok(paths)
}

pub fn read(path: &Path) -> anyhow::Result<String> {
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
        .context("it cannot be read")?;
    ensure!(bytes.len() <= MAX_CONFIG_BYTES, "it is over the limit of {MAX_CONFIG_BYTES} bytes");
    String::from_utf8(bytes).context("it is not UTF-8")
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o100 != 0)
}

#[derive(Clone, Copy)]
pub struct Owner {
    mode: u32,
    ids: Option<(u32, u32)>,
}

impl Owner {
    pub const EXECUTABLE: Self = Self { mode: 0o755, ids: None };

    pub fn of(path: &Path) -> anyhow::Result<Self> {
        let metadata =
            fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { mode: metadata.mode() & 0o7777, ids: Some((metadata.uid(), metadata.gid())) })
    }
}

pub fn replace(path: &Path, bytes: &[u8], owner: Owner) -> anyhow::Result<()> {
    Draft::write(path, bytes, owner)?.publish()
}

/// A whole new file beside the one that it will replace. It is removed unless it is published.
pub struct Draft {
    draft: PathBuf,
    path: PathBuf,
    /// What `path` resolves to. A symlink stays a symlink.
    target: PathBuf,
}

impl Draft {
    pub fn write(path: &Path, bytes: &[u8], owner: Owner) -> anyhow::Result<Self> {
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
        write().with_context(|| format!("cannot write {}", this.draft.display()))?;
        Ok(this)
    }

    pub fn publish(self) -> anyhow::Result<()> {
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
        publish().with_context(|| format!("cannot replace {}", self.path.display()))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}
