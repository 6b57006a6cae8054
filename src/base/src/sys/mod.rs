//! System calls and kernel interfaces, as safe functions. Each file is an entry point.
//! Nothing here decides what may be written or trusted. Apart from the decoder's kernels, all
//! `unsafe` is here.
#![allow(unsafe_code)]

pub mod allocator;
pub mod architecture;
pub mod block;
pub mod cmdline;
pub mod efivars;
pub mod files;
pub mod host;
pub mod lease;
pub mod loopdev;
pub mod memory;
pub mod missing;
pub mod mount;
pub mod netlink;
pub mod packet;
pub mod process;
pub mod rtc;
pub mod terminal;
pub mod threads;
pub mod wait;
