//! Safe wrappers for system calls and kernel interfaces. Each submodule is used directly. This
//! module does not decide what may be written or trusted. All `unsafe` code outside the decoders
//! crate is here.
#![allow(unsafe_code)]

pub mod allocator;
pub mod architecture;
pub mod block;
pub mod cmdline;
pub mod daemon;
pub mod efivars;
pub mod files;
pub mod host;
pub mod kexec;
pub mod lease;
pub mod loopdev;
pub mod memory;
pub mod missing_drivers;
pub mod mount;
pub mod netfilter;
pub mod netlink;
pub mod packet;
pub mod process;
pub mod rtc;
pub mod secure_erase;
pub mod terminal;
pub mod threads;
pub mod wait;
