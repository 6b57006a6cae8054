//! A config's storage section, and the resources that it and others point to.

use super::part::{Json, Part};
use super::section::{self, Section, sections};

sections! {
    struct Storage {
        disks: Vec<Disk>,
        raid: Vec<Raid>,
        luks: Vec<Luks>,
        filesystems: Vec<Filesystem>,
        directories: Vec<Node>,
        files: Vec<Node>,
        links: Vec<Node>,
        /// Butane's.
        trees: Vec<Tree>,
    }

    struct Disk {
        device: String,
        wipe_table: bool = "wipeTable",
        partitions: Vec<Partition>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::device).cloned()
        }
    }

    struct Partition {
        /// Zero for the next free one.
        number: i64,
        label: Option<String>,
        start_mib: Option<i64> = "startMiB",
        size_mib: Option<i64> = "sizeMiB",
        type_guid: String = "typeGuid",
        guid: String,
        wipe_partition_entry: bool = "wipePartitionEntry",
        should_exist: Option<bool> = "shouldExist",
        resize: bool,
        /// Spec 2's, in sectors.
        start: Option<i64>,
        /// Spec 2's, in sectors.
        size: Option<i64>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            match self.number {
                number @ 1.. => Some(format!("number {number}")),
                _ => Some(format!("label {}", self.label.as_ref()?)),
            }
        }
    }

    struct Raid {
        name: String,
        level: String,
        devices: Vec<String>,
        spares: i64,
        options: Vec<String>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
        }
    }

    struct Luks {
        name: String,
        device: String,
        key_file: Resource = "keyFile",
        label: String,
        uuid: String,
        options: Vec<String>,
        open_options: Vec<String> = "openOptions",
        discard: bool,
        wipe_volume: bool = "wipeVolume",
        clevis: Clevis,
        cex: Cex,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
        }
    }

    struct Clevis {
        tang: Vec<Tang>,
        tpm2: bool,
        threshold: i64,
        custom: CustomPin,
    }

    struct Tang {
        url: String,
        thumbprint: String,
        advertisement: String,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::url).cloned()
        }
    }

    struct CustomPin {
        pin: String,
        config: String,
        needs_network: bool = "needsNetwork",
    }

    struct Cex {
        enabled: bool,
    }

    struct Filesystem {
        device: String,
        format: String,
        path: String,
        wipe_filesystem: bool = "wipeFilesystem",
        label: String,
        uuid: String,
        options: Vec<String>,
        mount_options: Vec<String> = "mountOptions",
        /// Butane's.
        with_mount_unit: bool = "withMountUnit",
        /// Spec 2's, by which its files refer to it.
        name: String,
        /// Spec 2 has the settings one level down.
        mount: Option<Box<Filesystem>>,
        /// Spec 2's.
        create: Option<Creation>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::device).cloned()
        }
    }

    struct Creation {
        force: bool,
        options: Vec<String>,
    }

    /// A file, a directory or a link.
    struct Node {
        path: String,
        overwrite: bool,
        user: Owner,
        group: Owner,
        mode: Option<i64>,
        contents: Resource,
        append: Vec<Resource>,
        target: String,
        hard: bool,
        /// Spec 2's.
        filesystem: String,
        /// Spec 2's: whether the contents are appended.
        appends: bool = "append",
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::path).cloned()
        }
    }

    struct Owner {
        id: Option<i64>,
        name: String,
    }

    /// A local folder that Butane turns into nodes.
    struct Tree {
        local: String,
        path: Option<String>,
        file_mode: Option<i64> = "fileMode",
        dir_mode: Option<i64> = "dirMode",
        user: Owner,
        group: Owner,
    }

    /// Bytes that a config embeds or points to.
    struct Resource {
        source: Option<String>,
        compression: String,
        http_headers: Vec<Header> = "httpHeaders",
        verification: Verification,
        /// Butane's.
        inline: Option<String>,
        /// Butane's.
        local: Option<String>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.source.clone()
        }
    }

    struct Header {
        name: String,
        value: Option<String>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
        }

        fn is_removal(&self) -> bool {
            self.value.is_none()
        }
    }

    struct Verification {
        hash: Option<String>,
    }
}

impl Storage {
    /// Whether it asks for anything of disks, arrays, encrypted volumes or filesystems.
    pub fn has_devices(&self) -> bool {
        !self.disks.is_empty() || self.has_volumes()
    }

    /// Whether it asks for more of them than partitions.
    pub fn has_volumes(&self) -> bool {
        !(self.raid.is_empty() && self.luks.is_empty() && self.filesystems.is_empty())
    }

    /// Whether any setting of those devices holds this text, be it among their options.
    pub fn devices_mention(&self, text: &str) -> bool {
        let lists: [&dyn Json; 4] = [&self.disks, &self.raid, &self.luks, &self.filesystems];
        let mentions = |list: &dyn Json| list.to_json().to_string().contains(text);
        lists.into_iter().any(mentions)
    }
}

impl Partition {
    /// As a partition table counts. One that is out of range is beyond every table.
    pub fn table_number(&self) -> u32 {
        u32::try_from(self.number).unwrap_or(u32::MAX)
    }

    /// For a message.
    pub fn name(&self) -> String {
        match (self.number, &self.label) {
            (0, Some(label)) => format!("the partition {label}"),
            (number, Some(label)) => format!("partition {number} ({label})"),
            (number, None) => format!("partition {number}"),
        }
    }
}

impl Raid {
    /// One that is negative is more than any array has.
    pub fn spare_count(&self) -> usize {
        usize::try_from(self.spares).unwrap_or(usize::MAX)
    }
}

impl Luks {
    /// Whether opening it stores options in its header.
    pub fn has_lasting_options(&self) -> bool {
        self.discard || !self.open_options.is_empty()
    }
}

impl Node {
    /// A file that replaces what is there.
    pub fn file(path: &str, mode: u32, contents: Resource) -> Self {
        Self::default()
            .with(Self::path, path)
            .with(Self::mode, i64::from(mode))
            .with(Self::overwrite, true)
            .with(Self::contents, contents)
    }

    pub fn link(path: &str, target: &str) -> Self {
        Self::default()
            .with(Self::path, path)
            .with(Self::target, target)
    }

    /// A file's contents, then what is appended to them.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        [&self.contents].into_iter().chain(&self.append)
    }
}

impl Resource {
    pub fn at(url: &str) -> Self {
        Self::default().with(Self::source, url.to_owned())
    }

    /// Empty if there is none.
    pub fn url(&self) -> &str {
        self.source.as_deref().unwrap_or_default()
    }

    pub fn is_embedded(&self) -> bool {
        self.url().starts_with("data:")
    }
}
