//! Handles the storage sections of configs: partitions, arrays, encrypted volumes, filesystems and
//! files.
//!
//! `StoragePlan::make` plans the snippets for every disk before any disk is written, and
//! `FirstBoot` predicts the effects of the installed system's config. Both list what they would
//! destroy, and neither decides whether that is allowed.

mod apply;
mod arrays;
mod contents;
mod desired;
mod files;
mod first_boot;
mod install_disk;
mod layers;
mod layout;
mod mkfs_features;
mod partitions;
mod plan;
mod programs;
pub mod section;
mod stack_names;

pub use files::check_files_persist;
pub use first_boot::FirstBoot;
pub use layers::{PlannedDisk, Reuse};
pub use layout::Layout;
pub use mkfs_features::Kernel;
pub use plan::{InstallBase, StoragePlan};
