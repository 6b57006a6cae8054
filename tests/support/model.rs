//! The states that an interrupted install or renewal may leave.

use super::Sandbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Old,
    /// No table, one with only the kept partitions, or only the backup table of a whole new system.
    NoSystem,
    New,
}

impl Sandbox {
    /// Makes `old`, and a copy as `disk`. It has a system in the image's way and two partitions of
    /// data beyond it. Old bytes lie all over it, with holes between so that it is quick to copy.
    pub fn disk_with_data(&self) {
        use std::os::unix::fs::FileExt;
        self.blank_file("old");
        let old = std::fs::File::options()
            .write(true)
            .open(self.path("old"))
            .unwrap();
        for offset in (0..old.metadata().unwrap().len()).step_by(128 << 10) {
            old.write_all_at(&b"old data".repeat(512), offset).unwrap();
        }
        self.sh("sgdisk -o -n 1:0:+100M -c 1:OLD -n 2:230M:+30M -c 2:data-a -A 2:set:60 -n 12:260M:+39M -c 12:data-b old; cp old disk");
    }

    #[track_caller]
    pub fn assert_data_kept(&self) {
        let data = |disk: &str| {
            let mut found = self.partitions(disk);
            found.retain(|(label, _)| label.starts_with("data-"));
            found
        };
        assert_eq!(data("disk"), data("old"));
        for (label, range) in data("old") {
            assert!(
                self.bytes("disk", range.clone()) == self.bytes("old", range),
                "{label}"
            );
        }
    }

    /// Which of the allowed states `disk` is in, by sgdisk's reading. `old` is its earlier self.
    #[track_caller]
    pub fn outcome(&self) -> Outcome {
        let size = self.path("disk").metadata().unwrap().len();
        let start = self.bytes("disk", 0..1024);
        if start != [0; 1024]
            && self
                .partitions("disk")
                .iter()
                .any(|(label, _)| label == "OLD")
        {
            self.sh(&format!("cmp -n {} old disk", size - 33 * 512));
            return Outcome::Old;
        }
        if start[..440] == self.bytes("image.bin", 0..440) {
            self.assert_installed_with_config("disk");
            return Outcome::New;
        }
        // Firmware falls back on a backup table, so one may lead only to a whole system.
        let backup = self.bytes("disk", size - 33 * 512..size);
        let names = |label: &[u8]| {
            backup
                .chunks(128)
                .any(|entry| entry[56..].starts_with(label))
        };
        if backup[32 * 512..].starts_with(b"EFI PART") {
            assert!(!names(b"O\0L\0D\0"));
            if names(b"U\0S\0R\0") {
                self.sh(
                    "cp --sparse=always disk mended; dd if=image.bin of=mended count=34 conv=notrunc; sgdisk -e mended",
                );
                self.assert_installed_with_config("mended");
                return Outcome::NoSystem;
            }
        }
        assert!(
            start == [0; 1024]
                || self
                    .partitions("disk")
                    .iter()
                    .all(|(label, _)| label.starts_with("data-"))
        );
        Outcome::NoSystem
    }

    /// The node's two certificates under `root`, each of which must match its key, by OpenSSL's reading.
    #[track_caller]
    pub fn matching_pairs(&self, root: &str) -> [String; 2] {
        ["node", "kubelet"].map(|name| {
            let path = format!("{root}/etc/kubernetes/ssl/{name}");
            let public = self.sh(&format!("openssl x509 -noout -pubkey -in {path}.pem"));
            assert_eq!(
                public,
                self.sh(&format!("openssl pkey -pubout -in {path}-key.pem"))
            );
            public
        })
    }
}
