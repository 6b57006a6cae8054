//! Loop devices, and checks on what was written to a disk.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::Sandbox;

pub const DISK_SIZE: &str = "300M";

pub struct Loop<'a> {
    sandbox: &'a Sandbox,
    pub path: String,
}

impl Sandbox {
    pub fn attach(&self, arguments: &str) -> Loop<'_> {
        Loop {
            sandbox: self,
            path: self.sh(&format!("losetup --find --show {arguments}")),
        }
    }

    /// Takes every other disk out of sight, and other tests' loop devices with them.
    pub fn show_only(&self, disks: &[&Loop<'_>]) {
        let folders = disks
            .iter()
            .map(|disk| disk.path.replace("/dev/", " /sys/block/"));
        let folders: String = folders.collect();
        self.sh(&format!(
            "mkdir /run/block; cp -a {folders} /run/block; mount --bind /run/block /sys/block"
        ));
    }

    /// As `show_only`, and the loop devices pass for the machine's real disks.
    pub fn show_as_hardware(&self, disks: &[&Loop<'_>]) {
        self.show_only(disks);
        self.sh("mkdir /run/empty; for disk in /sys/block/*; do mount --bind /run/empty $disk/loop; done");
    }

    pub fn blank_file(&self, name: &str) {
        self.sh(&format!("rm -f {name}; truncate -s {DISK_SIZE} {name}"));
    }

    /// A disk with a table, and no zeros anywhere else.
    pub fn used_file(&self, name: &str) {
        self.sh(&format!(
            "head -c {DISK_SIZE} <(yes old data) > {name}; sgdisk -o -n 1:0:0 -c 1:OLD {name}"
        ));
    }

    /// The words of each partition's line from sgdisk.
    fn partition_lines(&self, disk: &str) -> Vec<Vec<String>> {
        let table = self.sh(&format!("sgdisk -p {disk}"));
        let rows = table
            .lines()
            .skip_while(|line| !line.starts_with("Number"))
            .skip(1);
        rows.map(|row| row.split_whitespace().map(String::from).collect())
            .collect()
    }

    pub fn partitions(&self, disk: &str) -> Vec<(String, Range<u64>)> {
        let sector = |text: &String| text.parse::<u64>().unwrap() * 512;
        self.partition_lines(disk)
            .iter()
            .map(|row| (row[6..].join(" "), sector(&row[1])..sector(&row[2]) + 512))
            .collect()
    }

    pub fn partition(&self, disk: &str, label: &str) -> Loop<'_> {
        let (_, range) = self
            .partitions(disk)
            .into_iter()
            .find(|(name, _)| name == label)
            .unwrap_or_else(|| panic!("no {label}"));
        self.attach(&format!(
            "--offset {} --sizelimit {} {disk}",
            range.start,
            range.end - range.start
        ))
    }

    /// Runs a script inside a partition's filesystem.
    #[track_caller]
    pub fn inside(&self, disk: &str, label: &str, script: &str) -> String {
        let device = self.partition(disk, label);
        self.sh(&format!(
            "mkdir -p mnt; unshare -m bash -ec 'mount -o ro {} mnt; cd mnt; eval \"$0\"' '{script}'",
            device.path
        ))
    }

    pub fn bytes(&self, disk: &str, range: Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(self.path(disk))
            .unwrap()
            .read_exact_at(&mut bytes, range.start)
            .unwrap();
        bytes
    }

    /// The disk has image.bin's table, boot code and partitions, but for the contents of `customised`.
    #[track_caller]
    pub fn assert_installed(&self, disk: &str, customised: &[&str]) {
        let verdict = self.sh(&format!("sgdisk -v {disk} 2>&1"));
        assert!(
            verdict.contains("No problems found")
                && !verdict.contains("Warning")
                && !verdict.contains("Caution"),
            "{verdict}"
        );
        for (what, range) in [
            ("boot code", 0..446),
            ("disk GUID", 568..584),
            ("entries", 1024..1024 + 9 * 128),
        ] {
            assert!(
                self.bytes(disk, range.clone()) == self.bytes("image.bin", range),
                "{what}"
            );
        }
        let mut partitions = self.partitions(disk);
        partitions.retain(|(label, _)| !label.starts_with("data-"));
        assert_eq!(partitions, self.partitions("image.bin"));
        for (label, range) in partitions
            .into_iter()
            .filter(|(label, _)| !customised.contains(&label.as_str()))
        {
            for start in range.clone().step_by(16 << 20) {
                let part = start..range.end.min(start + (16 << 20));
                assert!(
                    self.bytes(disk, part.clone()) == self.bytes("image.bin", part),
                    "{label} differs"
                );
            }
        }
    }

    #[track_caller]
    pub fn assert_installed_with_config(&self, disk: &str) {
        self.assert_installed(disk, &["OEM"]);
        assert_eq!(
            self.inside(disk, "OEM", "stat -c %a:%u config.ign; cat config.ign"),
            format!("600:0\n{}", super::CONFIG.trim())
        );
    }

    pub fn has_no_table(&self, disk: &str) -> bool {
        self.bytes(disk, 0..1024) == [0; 1024] && self.partition_lines(disk).is_empty()
    }
}

impl Loop<'_> {
    /// Runs a command with the device as its last argument.
    #[track_caller]
    pub fn sh(&self, command: &str) -> String {
        self.sandbox.sh(&format!("{command} {}", self.path))
    }

    /// The kernel's count of writes, discards and the sectors in them.
    pub fn writes(&self) -> Vec<String> {
        let stat = std::fs::read_to_string(format!("/sys/block/{}/stat", &self.path[5..])).unwrap();
        let fields: Vec<_> = stat.split_whitespace().collect();
        [6, 11, 13].map(|index| fields[index].to_owned()).into()
    }
}

impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.sandbox
            .run(&format!("umount -A {0} || true; losetup -d {0}", self.path));
    }
}
