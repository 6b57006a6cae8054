//! The desired state of one file.

use glowplug_cluster::kube::control_plane::ComponentFolder;

#[derive(Clone)]
pub struct File {
    pub path: String,
    /// `None` if the file must not exist.
    pub contents: Option<Vec<u8>>,
    pub mode: u32,
    /// `None` means the user who runs glowplug.
    pub owner: Option<u32>,
    /// The unit that must restart when this file changes.
    pub restarts: Option<&'static str>,
    /// Whether the old or the new contents are secret, whatever the mode.
    pub is_hidden: bool,
}

impl File {
    pub fn public(path: &str, contents: impl Into<Vec<u8>>) -> Self {
        Self::optional(path, Some(contents))
    }

    pub fn optional(path: &str, contents: Option<impl Into<Vec<u8>>>) -> Self {
        Self {
            path: path.to_owned(),
            contents: contents.map(Into::into),
            mode: 0o644,
            owner: None,
            restarts: None,
            is_hidden: false,
        }
    }

    pub fn secret(path: &str, contents: impl Into<Vec<u8>>) -> Self {
        Self {
            mode: 0o600,
            ..Self::public(path, contents)
        }
    }

    pub fn secret_in(home: ComponentFolder, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        Self {
            owner: Some(home.owner),
            ..Self::secret(&home.file(name), contents)
        }
    }

    pub fn hidden(self) -> Self {
        Self {
            is_hidden: true,
            ..self
        }
    }

    pub fn read_at_start_by(self, unit: &'static str) -> Self {
        Self {
            restarts: Some(unit),
            ..self
        }
    }

    /// Returns a unified diff from `present` to the desired contents, with secrets hidden. The diff
    /// is empty for a file that is not world-readable.
    pub fn diff(&self, present: Option<&[u8]>) -> String {
        let masked = |bytes: Option<&[u8]>| -> String {
            let line = |line: &str| match line.split_once(':') {
                _ if line.contains("client-key-data") || line.contains("token\"") => {
                    "(hidden)\n".to_owned()
                }
                Some((key, _)) if key.ends_with("token") || key.ends_with("password") => {
                    format!("{key}: (hidden)\n")
                }
                _ => format!("{line}\n"),
            };
            String::from_utf8_lossy(bytes.unwrap_or_default())
                .lines()
                .map(line)
                .collect()
        };
        if self.is_hidden || self.mode & 0o004 == 0 {
            return String::new();
        }
        let (old, new) = (masked(present), masked(self.contents.as_deref()));
        let diff = similar::TextDiff::configure()
            .timeout(std::time::Duration::from_secs(1))
            .diff_lines(&old, &new);
        diff.unified_diff()
            .header(&self.path, &self.path)
            .to_string()
    }
}
