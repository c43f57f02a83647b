//! The run dir: one small, versioned JSON file for each thing to remember.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, Read, Write},
    marker::PhantomData,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use drain_api::{
    drain::Drain,
    record::{BegunReset, Clock, Sandbox},
    time::Uptime,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Raise this only for a change that older readers would get wrong. New fields need no new version.
pub const FORMAT_VERSION: u32 = 1;

const MAX_FILE_BYTES: u64 = 1 << 20;
const EXTENSION: &str = ".json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is corrupt: {cause}", path.display())]
    Corrupt { path: PathBuf, cause: serde_json::Error },
    #[error("{} has format {version}, which a newer release wrote", path.display())]
    Newer { path: PathBuf, version: u32 },
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> io::Result<()> {
        create_private_dir(&self.0)
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("agent.sock")
    }

    pub fn sandboxes(&self) -> RecordDir<Sandbox> {
        self.record_dir("sandboxes")
    }

    pub fn clocks(&self) -> RecordDir<Clock> {
        self.record_dir("clocks")
    }

    /// The resets that a DEL has begun, one a line.
    pub fn resets(&self) -> RecordDir<BegunReset> {
        self.record_dir("resets")
    }

    /// Drains that the agent has yet to take into its history.
    pub fn results(&self) -> RecordDir<Drain> {
        self.record_dir("results")
    }

    pub fn record_dir<T>(&self, name: &str) -> RecordDir<T> {
        RecordDir { dir: self.0.join(name), holds: PhantomData }
    }

    /// Whether any DEL is holding. This needs no agent.
    pub fn has_running_hold(&self) -> bool {
        let (clocks, now) = (self.clocks(), Uptime::now());
        let is_running =
            |clock: Clock| clock.outcome.is_none() && (clock.started..clock.expires).contains(&now);
        clocks.stems().iter().any(|stem| clocks.get(stem).ok().flatten().is_some_and(is_running))
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// A directory of files of one type. A reader never sees half a file.
pub struct RecordDir<T> {
    dir: PathBuf,
    holds: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> RecordDir<T> {
    pub fn get(&self, stem: &str) -> Result<Option<T>, Error> {
        #[derive(Deserialize)]
        struct Anything {}

        let path = self.path(stem);
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(Error::Io { path, cause }),
        }
        match serde_json::from_slice::<Versioned<Anything>>(&bytes) {
            Ok(Versioned { version, .. }) if version > FORMAT_VERSION => {
                Err(Error::Newer { path, version })
            }
            _ => serde_json::from_slice(&bytes)
                .map(Some)
                .map_err(|cause| Error::Corrupt { path, cause }),
        }
    }

    pub fn put(&self, stem: &str, value: &T) -> Result<(), Error> {
        self.write(stem, value, |draft, path| fs::rename(draft, path))
    }

    /// Of two writers at once, exactly one gets `true`.
    pub fn put_if_absent(&self, stem: &str, value: &T) -> Result<bool, Error> {
        match self.write(stem, value, |draft, path| fs::hard_link(draft, path)) {
            Ok(()) => Ok(true),
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::AlreadyExists => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// For a file with a value on each line, which a writer that is killed still leaves readable.
    pub fn appender(&self, stem: &str) -> Result<impl Fn(&T) + use<T>, Error> {
        let path = self.path(stem);
        let open = |()| File::options().append(true).create(true).mode(0o600).open(&path);
        let file = create_private_dir(&self.dir).and_then(open);
        let file = file.map_err(|cause| Error::Io { path: path.clone(), cause })?;
        Ok(move |value: &T| {
            if let Ok(mut line) =
                serde_json::to_vec(&Versioned { version: FORMAT_VERSION, body: value })
            {
                line.push(b'\n');
                let _ = (&file).write_all(&line);
            }
        })
    }

    /// The values of such a file that can be read.
    pub fn lines(&self, stem: &str) -> impl Iterator<Item = T> + use<T> {
        let lines =
            File::open(self.path(stem)).into_iter().flat_map(|file| BufReader::new(file).lines());
        let values = lines.map_while(Result::ok).flat_map(|line| serde_json::from_str(&line));
        values.filter_map(|Versioned { version, body }| (version <= FORMAT_VERSION).then_some(body))
    }

    /// A file that cannot be removed now is met again by the reaper.
    pub fn remove(&self, stem: &str) {
        let _ = fs::remove_file(self.path(stem));
    }

    pub fn path(&self, stem: &str) -> PathBuf {
        self.dir.join(format!("{stem}{EXTENSION}"))
    }

    /// In sort order. A directory that cannot be read is empty.
    pub fn stems(&self) -> Vec<String> {
        let stem = |entry: fs::DirEntry| {
            Some(entry.file_name().to_str()?.strip_suffix(EXTENSION)?.to_owned())
        };
        let mut stems: Vec<_> = self.entries().filter_map(stem).collect();
        stems.sort();
        stems
    }

    /// Removes what killed writers left behind.
    pub fn remove_stale_drafts(&self) {
        // Far longer than a write takes.
        const STALE: Duration = Duration::from_secs(5);

        for draft in
            self.entries().filter(|entry| !entry.file_name().to_string_lossy().ends_with(EXTENSION))
        {
            let modified = draft.metadata().and_then(|metadata| metadata.modified());
            if modified.is_ok_and(|time| time.elapsed().map_or(true, |age| age > STALE)) {
                let _ = fs::remove_file(draft.path());
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = fs::DirEntry> + use<T> {
        fs::read_dir(&self.dir).into_iter().flatten().flatten()
    }

    fn write(
        &self,
        stem: &str,
        value: &T,
        publish: fn(&Path, &Path) -> io::Result<()>,
    ) -> Result<(), Error> {
        let path = self.path(stem);
        let draft = self.dir.join(format!("{stem}.{}.draft", std::process::id()));
        let attempt = || {
            let bytes = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, body: value })?;
            create_private_dir(&self.dir)?;
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?
                .write_all(&bytes)?;
            publish(&draft, &path)
        };
        let result = attempt();
        let _ = fs::remove_file(&draft);
        result.map_err(|cause| Error::Io { path, cause })
    }
}

fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
