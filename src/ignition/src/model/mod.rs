//! A config as structs, for every spec and for Butane. Start at `Config`.
//!
//! A field that is absent has its default, as in Go. Each struct also remembers which keys were
//! written, in what order, and those that it does not know, so it writes back what it read.
//! `Disk::wipe_table` is the key of the field `disk.wipe_table`.

mod boot;
mod config;
mod part;
mod section;
mod storage;

pub use boot::{BootDevice, BootLuks, Grub, GrubUser, Mirror};
pub use config::{
    Config, Dropin, Group, Ignition, KernelArguments, Passwd, Proxy, References, Security, Systemd,
    Tls, Unit, User,
};
pub use part::{Json, Part};
pub use section::{Key, Section};
pub use storage::{
    Clevis, CustomPin, Disk, Filesystem, Header, Luks, Node, Owner, Partition, Raid, Resource,
    Storage, Tang, Tree, Verification,
};
