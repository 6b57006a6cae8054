//! A config's storage section, and the `Resource` type that several sections use.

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
        /// Only Butane has this key.
        trees: Vec<Tree>,
    }

    struct Disk {
        device: String,
        wipe_table: bool = "wipeTable",
        partitions: Vec<Partition>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::device).cloned()
        }
    }

    struct Partition {
        /// Zero means the next free number.
        number: i64,
        label: Option<String>,
        start_mib: Option<i64> = "startMiB",
        size_mib: Option<i64> = "sizeMiB",
        type_guid: String = "typeGuid",
        guid: String,
        wipe_partition_entry: bool = "wipePartitionEntry",
        should_exist: Option<bool> = "shouldExist",
        resize: bool,
        /// The start in sectors. Only spec 2 has this key.
        start: Option<i64>,
        /// The size in sectors. Only spec 2 has this key.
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
            self.if_present(Self::name).cloned()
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
            self.if_present(Self::name).cloned()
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
            self.if_present(Self::url).cloned()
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
        /// Only Butane has this key.
        with_mount_unit: bool = "withMountUnit",
        /// The name by which files refer to this filesystem. Only spec 2 has this key.
        name: String,
        /// Spec 2 nests the filesystem's settings under this key.
        mount: Option<Box<Filesystem>>,
        /// Only spec 2 has this key.
        create: Option<Creation>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::device).cloned()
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
        /// Only spec 2 has this key.
        filesystem: String,
        /// Whether the contents are appended. Only spec 2 has a boolean under this key.
        appends: bool = "append",
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::path).cloned()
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
        /// Only Butane has this key.
        inline: Option<String>,
        /// Only Butane has this key.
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
            self.if_present(Self::name).cloned()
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
    /// Returns whether the config has any disks, RAID arrays, LUKS volumes or filesystems.
    pub fn has_devices(&self) -> bool {
        !self.disks.is_empty() || self.has_volumes()
    }

    /// Returns whether the config has any RAID arrays, LUKS volumes or filesystems.
    pub fn has_volumes(&self) -> bool {
        !(self.raid.is_empty() && self.luks.is_empty() && self.filesystems.is_empty())
    }

    /// Returns whether `text` appears in any setting of a disk, array, LUKS volume or filesystem,
    /// including their options.
    pub fn devices_mention(&self, text: &str) -> bool {
        let lists: [&dyn Json; 4] = [&self.disks, &self.raid, &self.luks, &self.filesystems];
        let mentions = |list: &dyn Json| list.to_json().to_string().contains(text);
        lists.into_iter().any(mentions)
    }
}

impl Partition {
    /// Returns the number for a partition table. An out-of-range number becomes `u32::MAX`, which
    /// no table has room for.
    pub fn table_number(&self) -> u32 {
        u32::try_from(self.number).unwrap_or(u32::MAX)
    }

    /// Describes the partition for a message.
    pub fn name(&self) -> String {
        match (self.number, &self.label) {
            (0, Some(label)) => format!("the partition {label}"),
            (number, Some(label)) => format!("partition {number} ({label})"),
            (number, None) => format!("partition {number}"),
        }
    }
}

impl Raid {
    /// Returns the number of spares. A negative number becomes `usize::MAX`, which no array can
    /// satisfy.
    pub fn spare_count(&self) -> usize {
        usize::try_from(self.spares).unwrap_or(usize::MAX)
    }
}

impl Luks {
    /// Returns whether opening the volume stores options in its LUKS header.
    pub fn has_persistent_options(&self) -> bool {
        self.discard || !self.open_options.is_empty()
    }
}

impl Node {
    /// Returns a file node that overwrites any existing file.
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

    /// Returns a file's contents, followed by the resources that are appended to them.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        [&self.contents].into_iter().chain(&self.append)
    }
}

impl Resource {
    pub fn at(url: &str) -> Self {
        Self::default().with(Self::source, url.to_owned())
    }

    /// Returns the source URL, or an empty string if there is none.
    pub fn url(&self) -> &str {
        self.source.as_deref().unwrap_or_default()
    }

    pub fn is_embedded(&self) -> bool {
        self.url().starts_with("data:")
    }
}
