//! The state folder: locking it, and creating and opening its database.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::files;
use glowplug_base::text;

use super::migrations::{self, NEWEST_VERSION, migrate, version_of};
use super::{Db, connect, explain, holds_cluster};

pub const DEFAULT_FOLDER: &str = "/var/lib/glowplug-server";
pub(super) const DATABASE: &str = "state.db";
const SNAPSHOT: &str = "etcd-snapshot.db";
/// This file holds the cluster's name, and shows that a server has run on the folder.
const SERVED_MARK: &str = "cluster-name";

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn database(&self) -> PathBuf {
        self.0.join(DATABASE)
    }

    /// The newest snapshot of etcd that a controller has sent, or that a backup held.
    pub fn snapshot(&self) -> PathBuf {
        self.0.join(SNAPSHOT)
    }

    /// Whether the path is that of the database, its journal or the snapshot.
    pub fn owns(&self, path: &Path) -> bool {
        let name = files::name_of(path);
        files::folder_of(path).canonicalize().ok() == self.0.canonicalize().ok()
            && (name.starts_with(DATABASE) || name == SNAPSHOT)
    }

    /// Returns the command line that runs `arguments` on this folder.
    pub fn command(&self, arguments: &str) -> String {
        if self.0 == Path::new(DEFAULT_FOLDER) {
            return format!("glowplug-server {arguments}");
        }
        let folder = text::shell_quote(&self.0.to_string_lossy());
        format!("glowplug-server {arguments} --state {folder}")
    }

    /// Creates the folder, and locks every server out of it until the result is dropped.
    pub fn claim(&self) -> Result<File> {
        files::make_folders(&self.0)?;
        let claim = || {
            let handle = File::open(&self.0)?;
            // The permissions of a folder that holds unrelated files are left alone.
            if self.database().exists() || files::entries(&self.0).is_empty() {
                handle.set_permissions(fs::Permissions::from_mode(0o700))?;
            }
            let lock = files::lock(&handle, Duration::from_secs(2)).ok();
            lock.context("a running glowplug-server is using it; stop that first")?;
            anyhow::Ok(handle)
        };
        claim().with_context(|| format!("the state folder {}", self.0.display()))
    }

    /// Whether a server is running on this folder.
    pub fn is_claimed(&self) -> bool {
        File::open(&self.0).is_ok_and(|handle| handle.try_lock_shared().is_err())
    }

    /// Gives the file to the folder's owner. Root may run commands on the folder of a server that
    /// runs as another user.
    pub(crate) fn chown_to_owner(&self, file: &Path) -> Result<()> {
        let owner = self.0.metadata()?;
        if nix::unistd::geteuid().is_root() && owner.uid() != 0 {
            std::os::unix::fs::lchown(file, Some(owner.uid()), Some(owner.gid()))?;
        }
        Ok(())
    }

    /// Creates the database, or migrates it to the newest version. The caller must have claimed the
    /// folder.
    pub fn create(&self) -> Result<Db> {
        let path = self.database();
        self.check_not_emptied()?;
        let create = || {
            let mut options = File::options();
            options.append(true).create(true).mode(0o600).open(&path)?;
            self.chown_to_owner(&path)?;
            files::sync_folder_of(&path)?;
            let mut db = connect(&path)?;
            let version = version_of(&db)?;
            db.pragma_update(None, "journal_mode", "WAL")?;
            migrate(&mut db, version)?;
            anyhow::Ok(db)
        };
        create()
            .map_err(explain)
            .with_context(|| path.display().to_string())
    }

    /// Fails if the database is empty although a server has run on the folder. That means the state
    /// was lost, and must not be taken for a new cluster.
    fn check_not_emptied(&self) -> Result<()> {
        let is_cut_short = self.database().metadata().is_ok_and(|file| file.len() == 0);
        let was_served =
            self.0.join(SERVED_MARK).exists() || (is_cut_short && self.0.join("assets").exists());
        ensure!(
            !was_served || self.peek(holds_cluster)? == Some(true),
            "{} is missing or empty, but a cluster has been served from its folder; restore a backup, or remove the whole folder to start a new cluster",
            self.database().display()
        );
        Ok(())
    }

    pub fn mark_served(&self, cluster_name: &str) -> Result<()> {
        let path = self.0.join(SERVED_MARK);
        files::refresh(&path, format!("{cluster_name}\n").as_bytes(), 0o600)?;
        self.chown_to_owner(&path)
    }

    /// Reads a database of this or an older version as if it were migrated, and changes nothing.
    /// Returns None if there is no database, or an empty one.
    pub fn peek<T>(&self, read: impl FnOnce(&Db) -> Result<T>) -> Result<Option<T>> {
        let path = self.database();
        let peek = || {
            let mut db = connect(&path)?;
            let version = version_of(&db)?;
            if version == 0 {
                return Ok(None);
            }
            // The transaction is rolled back when it is dropped.
            let transaction = db.transaction()?;
            migrations::run_scripts(&transaction, version)?;
            read(&transaction).map(Some)
        };
        let outcome = path.exists().then(peek).transpose().map_err(explain);
        Ok(outcome
            .with_context(|| path.display().to_string())?
            .flatten())
    }

    pub fn open(&self) -> Result<Db> {
        self.open_from_version(NEWEST_VERSION)
    }

    pub(crate) fn open_from_version(&self, oldest: usize) -> Result<Db> {
        let path = self.database();
        let exists = path.try_exists().with_context(|| {
            format!(
                "{} is not accessible to this user; use sudo",
                self.0.display()
            )
        })?;
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            self.check_not_emptied()?;
        }
        ensure!(
            exists,
            "{} holds no state; start glowplug-server run first, or name its folder with --state",
            self.0.display()
        );
        let open = || {
            let db = connect(&path)?;
            ensure!(
                version_of(&db)? >= oldest,
                "it has an older schema version, or is not yet initialised; start glowplug-server run first"
            );
            Ok(db)
        };
        open()
            .map_err(explain)
            .with_context(|| path.display().to_string())
    }
}
