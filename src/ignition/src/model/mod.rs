//! The structs that represent a config, for every Ignition spec and for Butane. Start at `Config`.
//!
//! An absent field has its default value, as in Go. Each struct also records which keys the source
//! had, their order, and any unknown keys, so it can write back exactly what it read. Each field
//! has a typed key of the same name: `Disk::wipe_table` is the key of `disk.wipe_table`.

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
