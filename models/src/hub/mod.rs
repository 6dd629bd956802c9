//! Downloads from the Hugging Face hub, into the cache that its other clients share.

mod meter;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hf_hub::{HFClient, HFClientBuilder, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use self::meter::Meter;
use crate::error::{ModelError, Result};

/// How long the hub may take over its first answer before the cache stands in for it.
const FIRST_ANSWER: Duration = Duration::from_secs(15);
/// How long a download may make no progress.
const STALL: Duration = Duration::from_secs(120);
const GO_ONLINE: &str = "run once with a network and without HF_HUB_OFFLINE, or name a folder that holds the model";

/// One revision of one repository.
pub(crate) struct Hub {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    /// A commit while online, so that all files belong together even if the branch moves.
    revision: String,
    online: bool,
    /// Our own folder in the cache, for this repository's lock and for the marks of unfinished downloads.
    notes: PathBuf,
}

impl Hub {
    /// Follows `HF_HUB_OFFLINE`. The client itself follows `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE` and `HF_TOKEN`.
    pub fn from_env(id: &str, revision: Option<&str>, anchor: &str) -> Result<Self> {
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let hub = Self::offline(HFClient::builder(), id, revision.unwrap_or("main"))?;
        if offline { Ok(hub) } else { hub.connect(anchor) }
    }

    fn offline(client: HFClientBuilder, id: &str, revision: &str) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("rekindle/", env!("CARGO_PKG_VERSION")))
            .read_timeout(STALL)
            .build();
        let failure = |cause: HFError| {
            ModelError::Invalid(format!("cannot set up the hub's client ({}); check HF_ENDPOINT", root_cause(&cause)))
        };
        let http = http.map_err(|cause| failure(cause.into()))?;
        let client = client.client(http).retry_max_attempts(3).build().map_err(failure)?;
        let (owner, name) = hf_hub::split_id(id);
        let notes = client.cache_dir().join(format!(".locks/rekindle--{owner}--{name}"));
        let repository = HFClientSync::from_inner(client).map_err(failure)?.model(owner, name);
        Ok(Self { id: id.into(), repository, revision: revision.into(), online: false, notes })
    }

    /// Goes online if the hub serves `anchor`. If not, stays with the cache, provided that it holds `anchor`.
    fn connect(mut self, anchor: &str) -> Result<Self> {
        let cached = self.cached(anchor).ok();
        match (self.current_commit(anchor), cached) {
            (Ok(commit), cached) => {
                self.online = true;
                // Only a download by the branch's name records its commit, which is how the cache is found offline.
                if !cached.as_ref().is_some_and(|path| path.ends_with(Path::new(&commit).join(anchor))) {
                    self.download(anchor, cached.is_some())?;
                }
                self.revision = commit;
            }
            (Err(cause), Some(_)) => tracing::warn!("using the cached copy of {}: {}", self.id, explain(&cause).0),
            (Err(cause), None) => return Err(self.failure(anchor, explain(&cause))),
        }
        Ok(self)
    }

    fn current_commit(&self, file: &str) -> Result<String, HFError> {
        let (repository, revision, file) = (self.repository.clone(), self.revision.clone(), file.to_owned());
        let (sender, receiver) = mpsc::channel();
        // The client has no deadline for a connection, and a network that drops packets would hold it for minutes.
        std::thread::spawn(move || {
            let metadata = repository.get_file_metadata().filepath(file).revision(&revision).send();
            sender.send(metadata.map(|metadata| metadata.commit_hash)).ok();
        });
        receiver.recv_timeout(FIRST_ANSWER).unwrap_or_else(|_| Err(HFError::Other("no answer".into())))
    }

    pub fn is_online(&self) -> bool {
        self.online
    }

    /// The path of `file` in the cache, after a download if need be, or `None` if it is not to be had.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.cached(file) {
            Err(HFError::LocalEntryNotFound { .. }) if self.online => self.download(file, false),
            // Offline, a file that the cache lacks passes for one that the model lacks, unless we know better.
            Err(HFError::LocalEntryNotFound { .. }) if self.unfinished_mark(file).exists() => {
                Err(self
                    .failure(file, ("an earlier download did not finish, and the hub is not in use".into(), GO_ONLINE)))
            }
            cached => Ok(cached.ok()),
        }
    }

    /// Downloads `file` whatever the cache holds.
    pub fn fetch_anew(&self, file: &str) -> Result<Option<PathBuf>> {
        self.download(file, true)
    }

    pub fn missing(&self, file: &str, remedy: &'static str) -> ModelError {
        let (place, remedy) = match self.online {
            true => (self.id.clone(), remedy),
            false => (format!("the hub is not in use, and the cache of {} at {}", self.id, self.revision), GO_ONLINE),
        };
        ModelError::Missing { place, file: file.into(), remedy }
    }

    fn cached(&self, file: &str) -> Result<PathBuf, HFError> {
        self.repository.download_file().filename(file).revision(&self.revision).local_files_only(true).send()
    }

    fn download(&self, file: &str, force: bool) -> Result<Option<PathBuf>> {
        let _turn = self.take_turn();
        if !force && let Ok(fetched_meanwhile) = self.cached(file) {
            return Ok(Some(fetched_meanwhile));
        }
        // Where the mark cannot be written, neither can the file, and the transfer says so.
        _ = File::create(self.unfinished_mark(file));
        let path = self.transfer(file, force)?;
        _ = std::fs::remove_file(self.unfinished_mark(file));
        Ok(path)
    }

    fn unfinished_mark(&self, file: &str) -> PathBuf {
        self.notes.join(format!("{}.unfinished", file.replace('/', "--")))
    }

    /// The client names a file only when its transfer has ended, but it takes an error page for the file's body.
    fn transfer(&self, file: &str, force: bool) -> Result<Option<PathBuf>> {
        let meter = Arc::new(Meter::new(format!("{}/{file}", self.id)));
        let request = self.repository.download_file().filename(file).revision(&self.revision);
        let outcome = request.force_download(force).progress(Arc::clone(&meter)).send();
        let announced = meter.finish();
        let path = match outcome {
            Ok(path) => path,
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(cause) => return Err(self.failure(file, explain(&cause))),
        };
        let received = path.metadata().map_err(|cause| ModelError::unreadable(&path, cause))?.len();
        if let Some(announced) = announced.filter(|&announced| announced != received) {
            discard(&path).map_err(|cause| ModelError::damaged(&path, format!("and cannot be removed: {cause}")))?;
            let cause = format!("{received} bytes arrived instead of {announced}, and were dropped");
            return Err(self.failure(file, (cause, "try again, and check any proxy or mirror in between")));
        }
        Ok(Some(path))
    }

    /// Waits for whoever else is downloading this model, which the client would do for only ten seconds. If the cache
    /// is read-only there is no lock, and nobody to wait for.
    fn take_turn(&self) -> Option<File> {
        std::fs::create_dir_all(&self.notes).ok()?;
        let file = File::create(self.notes.join("lock")).ok()?;
        if file.try_lock().is_err() {
            tracing::info!("waiting for another download of {}", self.id);
            file.lock().ok()?;
        }
        Some(file)
    }

    fn failure(&self, file: &str, (cause, remedy): (String, &'static str)) -> ModelError {
        ModelError::Download { repository: self.id.clone(), file: file.into(), cause, remedy }
    }
}

/// Removes a cache entry: the blob, and the snapshot's link to it.
fn discard(entry: &Path) -> std::io::Result<()> {
    std::fs::remove_file(entry.canonicalize()?)?;
    if entry.is_symlink() { std::fs::remove_file(entry) } else { Ok(()) }
}

/// A failure's cause and its remedy.
fn explain(error: &HFError) -> (String, &'static str) {
    match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => (
            format!("the hub refused with {}", context.status),
            "check the name; for a private or gated model, get access on its page and set HF_TOKEN; \
             or name a folder that holds the model",
        ),
        HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => (
            "the hub has no such model, revision or file, and no folder has that name".into(),
            "check the name and --revision",
        ),
        HFError::RateLimited { .. } => ("the hub is limiting requests".into(), "wait a little, or set HF_TOKEN"),
        HFError::Http { context } => (format!("the hub answered {}", context.status), "try again later"),
        HFError::Io(_) | HFError::CacheLockTimeout { .. } => (
            format!("cannot write to the cache ({error})"),
            "check its free space and permissions, or set HF_HOME to another folder",
        ),
        _ => (
            format!("the connection to the hub failed ({})", root_cause(error)),
            "check the network and HF_ENDPOINT and try again, or name a folder that holds the model",
        ),
    }
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
