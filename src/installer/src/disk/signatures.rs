//! The magic bytes and offsets of every format that blkid recognises.

#[derive(Clone, Copy)]
pub enum Position {
    Start(u64),
    /// An offset of `back` bytes before the end, after the end is rounded down to a multiple of
    /// `unit`.
    End {
        back: u64,
        unit: u64,
    },
}

use Position::{End, Start};

/// A format's name, the positions at which its magic bytes may appear, and the possible magic
/// bytes.
pub type Signature = (&'static str, &'static [Position], &'static [&'static [u8]]);

pub const MD_MAGIC: &[u8] = b"\xfc\x4e\x2b\xa9";
const ZFS_CONFIG: &[u8] = b"\0\0\0\x07version\0";
/// Newer Ceph releases keep copies of a disk's label at these offsets, and restore the main label
/// from them.
pub const CEPH_LABEL_COPIES: [u64; 4] = [1 << 30, 10 << 30, 100 << 30, 1000 << 30];
/// The swap signature is at the end of the first page, so there is one position for each page size.
const SWAP: &[Position] = &[
    Start(0xff6),
    Start(0x1ff6),
    Start(0x3ff6),
    Start(0x7ff6),
    Start(0xfff6),
];

const fn kib(count: u64) -> Position {
    Start(count << 10)
}

/// Returns the position of `byte` in the sector that starts `sectors` sectors before the end.
const fn last(sectors: u64, byte: u64) -> Position {
    End {
        back: sectors * 512 - byte,
        unit: 512,
    }
}

/// Returns the position of the config in one of the two ZFS labels at the end of a device.
const fn zfs_label(from_end: u64) -> Position {
    End {
        back: from_end * (256 << 10) - 16404,
        unit: 256 << 10,
    }
}

/// Container formats are listed before filesystems, because a mirror's member also shows the
/// filesystem inside it.
#[rustfmt::skip]
pub const COMMON: &[Signature] = &[
    ("md RAID", &[kib(0), kib(4), End { back: 8192, unit: 4096 }, End { back: 65536, unit: 65536 }], &[MD_MAGIC]),
    ("md RAID", &[End { back: 65536, unit: 65536 }], &[b"\xa9\x2b\x4e\xfc"]),
    ("firmware RAID", &[last(2, 0), End { back: 8192, unit: 4096 }], &[b"Intel Raid ISM Cfg Sig. ", b"NVIDIA  "]),
    ("firmware RAID", &[last(1, 0), last(257, 0)], &[b"\xde\x11\xde\x11", b"\x11\xde\x11\xde", b"$XIDE$", b"\x37\xfc\x4d\x1e"]),
    ("firmware RAID", &[last(11, 0), Start(4640)], &[b"\xf3\x16\x78\x5a", b"\xf0\x16\x78\x5a", b"\xfd\x16\x78\x5a"]),
    ("firmware RAID", &[last(16, 0), last(63, 0), last(255, 0), last(256, 0), last(399, 0), last(591, 0), last(675, 0),
        last(735, 0), last(911, 0), last(951, 0), last(974, 0), last(991, 0), last(3087, 0)], &[b"Promise Technology, Inc."]),
    ("LVM", &[Start(0), Start(512), Start(1024), Start(1536)], &[b"LABELONE"]),
    ("LUKS", &[kib(0)], &[b"LUKS\xba\xbe"]),
    ("Ceph", &[kib(0), Start(CEPH_LABEL_COPIES[0])], &[b"bluestore block device"]),
    ("ZFS", &[Start(16404), Start((256 << 10) + 16404), zfs_label(1), zfs_label(2)], &[ZFS_CONFIG]),
    ("ZFS", &[kib(128), kib(384)], &[b"\x0c\xb1\xba\0\0\0\0\0", b"\0\0\0\0\0\xba\xb1\x0c"]),
    ("bcache", &[Start(4120)], &[b"\xc6\x85\x73\xf6\x4e\x1a\x45\xca"]),
    ("bcachefs", &[Start(4120), Start((2 << 20) + 24)], &[b"\xc6\x85\x73\xf6\x66\xce\x90\xa9"]),
    ("DRBD", &[End { back: 4096 - 60, unit: 512 }], &[b"\x83\x74\x02\x6b", b"\x83\x74\x02\x6c", b"\x83\x74\x02\x6d"]),
    ("DRBD", &[kib(0)], &[b"$DRBDmgr=q", b"DRBDdlh*"]),
    ("device-mapper data", &[kib(0)], &[b"SnAp", b"verity\0\0", b"integrt\0", b"dmvdo001"]),
    ("Stratis", &[Start(516), Start(4612)], &[b"!Stra0tis"]),
    ("BitLocker", &[Start(3)], &[b"-FVE-FS-"]),
    ("VMFS", &[kib(1024), kib(2048)], &[b"\x0d\xd0\x01\xc0", b"\x5e\xf1\xab\x2f"]),
    ("GPT", &[Start(512), kib(4), last(1, 0), End { back: 4096, unit: 4096 }], &[b"EFI PART"]),
    ("ext4", &[Start(1080)], &[b"\x53\xef"]),
    ("xfs", &[kib(0)], &[b"XFSB"]),
    ("btrfs", &[Start(65600)], &[b"_BHRfS_M"]),
    ("f2fs", &[kib(1)], &[b"\x10\x20\xf5\xf2"]),
    ("swap", SWAP, &[b"SWAPSPACE2", b"SWAP-SPACE"]),
    ("a suspended system", SWAP, &[b"S1SUSPEND", b"S2SUSPEND", b"ULSUSPEND", b"LINHIB0001"]),
    ("squashfs", &[kib(0)], &[b"hsqs", b"sqsh"]),
    ("iso9660", &[Start(32769), Start(32777)], &[b"CD001", b"CDROM"]),
    ("udf", &[Start(32769)], &[b"BEA01", b"BOOT2", b"CDW02", b"NSR02", b"NSR03", b"TEA01"]),
    ("ntfs", &[Start(3)], &[b"NTFS    "]),
    ("exfat", &[Start(3)], &[b"EXFAT   "]),
    ("vfat", &[Start(54), Start(82)], &[b"FAT32   ", b"FAT1", b"FAT     ", b"MSDOS", b"MSWIN"]),
    ("MBR", &[Start(510)], &[b"\x55\xaa"]),
];

/// These signatures are only tried if nothing in `COMMON` matches. Some are so short that other
/// formats contain them by chance.
#[rustfmt::skip]
pub const RARE: &[Signature] = &[
    ("LUKS with a damaged header", &[kib(16), kib(32), kib(64), kib(128), kib(256), kib(512), kib(1024), kib(2048), kib(4096)], &[b"SKUL\xba\xbe"]),
    ("Ceph", &[Start(CEPH_LABEL_COPIES[1]), Start(CEPH_LABEL_COPIES[2])], &[b"bluestore block device"]),
    ("a suspended system", &[kib(0)], &[b"\xed\xc3\x02\xe9\x98\x56\xe5\x0c"]),
    ("an xfs log", &[kib(0)], &[b"\xfe\xed\xba\xbe"]),
    ("apfs", &[Start(32)], &[b"NXSB"]),
    ("befs", &[Start(32), Start(544)], &[b"BFS1", b"1SFB"]),
    ("bfs", &[kib(0)], &[b"\xce\xfa\xad\x1b"]),
    ("cramfs", &[kib(0), Start(512)], &[b"\x45\x3d\xcd\x28", b"\x28\xcd\x3d\x45"]),
    ("erofs", &[kib(1)], &[b"\xe2\xe1\xf5\xe0"]),
    ("exfs", &[kib(0)], &[b"EXFS"]),
    ("gfs2", &[kib(64)], &[b"\x01\x16\x19\x70"]),
    ("hpfs", &[kib(8)], &[b"\x49\xe8\x95\xf9"]),
    ("jfs", &[kib(32)], &[b"JFS1"]),
    ("mpool", &[kib(0)], &[b"mpoolDev"]),
    ("nss", &[kib(4)], &[b"SPB5"]),
    ("ocfs2", &[kib(1), kib(2), kib(4), kib(8)], &[b"OCFSV2", b"OracleCFS"]),
    ("Oracle ASM", &[Start(32)], &[b"ORCLDISK"]),
    ("ReFS", &[kib(0)], &[b"\0\0\0ReFS\0"]),
    ("reiserfs", &[Start(8212), Start(8244), kib(64), Start(65588)], &[b"ReIsEr"]),
    ("romfs", &[kib(0)], &[b"-rom1fs-"]),
    ("scoutfs", &[Start(65540)], &[b"\x8b\x42\x3c\x10"]),
    ("sysv", &[Start(1016), Start(10232), Start(16376), Start(19448)], &[b"\x20\x7e\x18\xfd", b"\xfd\x18\x7e\x20"]),
    ("ubifs", &[kib(0)], &[b"UBI#", b"\x31\x18\x10\x06"]),
    ("ufs", &[Start(1372), Start(9564), Start(66908), Start(263_516)], &[b"\x54\x19\x01\0", b"\0\x01\x19\x54",
        b"\x19\x01\x54\x19", b"\x19\x54\x01\x19", b"\x12\x56\x19\0", b"\0\x19\x56\x12", b"\x14\x50\x09\0", b"\0\x09\x50\x14",
        b"\x95\x21\x61\0", b"\0\x61\x21\x95", b"\x94\x19\x23\x05", b"\x05\x23\x19\x94"]),
    ("vxfs", &[kib(1), kib(8)], &[b"\xf5\xfc\x01\xa5", b"\xa5\x01\xfc\xf5"]),
    ("zonefs", &[kib(0)], &[b"SFOZ"]),
    ("a partition table", &[kib(0)], &[b"\x0b\xe5\xa9\x41", b"\xc9\xc2\xd4\xc1"]),
    ("a partition table", &[Start(64), Start(128), Start(512), Start(524)], &[b"\x57\x45\x56\x82", b"\xee\xde\x0d\x60"]),
    ("firmware RAID", &[last(1, 96)], &[b"\0\0\0\x2f"]),
    ("xenix", &[kib(2)], &[b"\x2b\x55\x44", b"\x44\x55\x2b"]),
    ("hfs", &[kib(1)], &[b"BD", b"H+", b"HX"]),
    ("minix", &[Start(1040)], &[b"\x7f\x13", b"\x8f\x13", b"\x13\x7f", b"\x13\x8f", b"\x68\x24", b"\x78\x24", b"\x24\x68", b"\x24\x78"]),
    ("minix", &[Start(1048)], &[b"ZM", b"MZ"]),
    ("nilfs2", &[Start(1030), last(8, 6)], &[b"44"]),
    ("LVM", &[kib(0)], &[b"HM\x01\0", b"HM\x02\0"]),
    ("FileVault", &[Start(88)], &[b"CS"]),
    ("firmware RAID", &[last(1, 0)], &[b"JM", b"\x55\xaa"]),
    ("a partition table", &[kib(0)], &[b"ER"]),
    ("a partition table", &[Start(508)], &[b"\xda\xbe"]),
];
