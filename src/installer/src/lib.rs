//! Everything between power-on and the first boot of the installed system.
//!
//! A module uses only those after it in this list: `boot`, `media`, `install`, `os`, `storage`,
//! `net`, `image`, `disk`.
#![cfg_attr(fuzzing, no_main)]

pub mod boot;
pub mod disk;
#[cfg(any(test, fuzzing))]
mod fuzz;
pub mod image;
pub mod install;
pub mod media;
pub mod net;
pub mod os;
pub mod storage;
