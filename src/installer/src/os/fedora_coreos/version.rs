//! Fedora CoreOS's names, versions such as 44.20260707.3.1, and release file names.

pub use glowplug_agent::system::os::fedora_coreos::STREAMS;

pub const ID: &str = "fedora-coreos";
pub const NAME: &str = "Fedora CoreOS";
pub const FILE_NAME_PREFIX: &str = "fedora-coreos-";

#[derive(Clone, Copy)]
pub struct Version {
    pub fedora: u32,
    pub date: u32,
    /// The stream, or `None` for a development build.
    pub stream: Option<&'static str>,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let [fedora, date, stream, _] = Vec::from_iter(text.split('.'))[..] else {
            return None;
        };
        let index = stream
            .parse::<usize>()
            .ok()
            .and_then(|number| number.checked_sub(1));
        Some(Self {
            fedora: fedora.parse().ok()?,
            date: date.parse().ok().filter(|_| date.len() == 8)?,
            stream: index.and_then(|index| STREAMS.get(index).copied()),
        })
    }
}

pub fn in_file_name(name: &str) -> Option<&str> {
    let version = name.strip_prefix(FILE_NAME_PREFIX)?.split('-').next()?;
    Version::parse(version).map(|_| version)
}
