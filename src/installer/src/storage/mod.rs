//! The storage sections of configs: partitions, arrays, encrypted volumes, filesystems and files.
//!
//! `Plan::make` plans the snippets on every disk before any is written, and `FirstBoot` foresees
//! the installed system's config. Both list what they destroy; neither decides whether that is
//! allowed.

mod apply;
mod arrays;
mod contents;
mod features;
mod files;
mod first_boot;
mod install_disk;
mod layers;
mod layout;
mod partitions;
mod plan;
mod programs;
pub mod section;
mod stack_names;
mod wish;

pub use features::Kernel;
pub use files::check_files_last;
pub use first_boot::FirstBoot;
pub use layers::{PlannedDisk, Reuse};
pub use layout::Layout;
pub use plan::{Base, StoragePlan};
