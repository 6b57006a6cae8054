//! Butane's `boot_device` and `grub` shorthands, which configure how Fedora CoreOS boots.

use super::part::{Json, Part};
use super::section::{self, Section, sections};
use super::storage::{Cex, Tang};

sections! {
    struct BootDevice {
        layout_name: Option<String> = "layout",
        luks: BootLuks,
        mirror: Mirror,
    }

    struct BootLuks {
        tang: Vec<Tang>,
        tpm2: Option<bool>,
        threshold: Option<i64>,
        discard: Option<bool>,
        cex: Cex,
        device: String,
    }

    struct Mirror {
        devices: Vec<String>,
    }

    struct Grub {
        users: Vec<GrubUser>,
    }

    struct GrubUser {
        name: String,
        password_hash: String = "passwordHash",
    }
}
