//! The signed release that tests/tools/make-release builds.

use std::path::PathBuf;

use super::Sandbox;

pub const IMAGE_NAME: &str = "flatcar_production_image.bin.bz2";

pub fn folder() -> PathBuf {
    std::env::var_os("GLOWPLUG_RELEASE")
        .expect("run the tests with tests/run, which builds a release")
        .into()
}

pub const COREOS_VERSION: &str = "44.20260707.3.1";

pub fn packed() -> Vec<u8> {
    std::fs::read(folder().join("assets/flatcar/current").join(IMAGE_NAME)).unwrap()
}

impl Sandbox {
    /// Adds signed stand-ins for Flatcar's PXE files to mirror/. As upstream, the kernel's signature has its twin's name.
    pub fn add_pxe_files(&self) {
        let gpg = super::gpg::Gpg::new(self);
        for name in ["pxe.vmlinuz", "pxe_image.cpio.gz"] {
            self.write(&format!("mirror/current/flatcar_production_{name}"), name);
            gpg.sign_as_release(&format!("mirror/current/flatcar_production_{name}"));
        }
        self.sh("mv mirror/current/flatcar_production_{pxe,image}.vmlinuz.sig");
    }

    /// Lays out a mirror/ of Fedora CoreOS, whose files `build` leads to, and a blank `disk`.
    /// `image.bin` is the image for 512-byte sectors.
    pub fn lay_out_coreos(&self) {
        let release =
            std::env::var("GLOWPLUG_COREOS_RELEASE").expect("run the tests with tests/run");
        self.write("config.ign", super::CONFIG);
        self.sh(&format!(
            "cp -a {release}/mirror .; ln -s {release}/{{key.asc,secret-key.gpg,metal4k.raw}} .; ln -s {release}/metal.raw image.bin
            ln -s mirror/prod/streams/stable/builds/{COREOS_VERSION}/x86_64 build; truncate -s 1G disk"
        ));
    }

    /// Lays out a mirror/ of the test's own, key.asc, the raw image.bin, and config.ign. `packed`
    /// and `packed.sig` are links to the mirror's files.
    pub fn lay_out_release(&self) {
        let release = folder();
        let release = release.display();
        self.write("config.ign", super::CONFIG);
        self.sh(&format!(
            "cp -a {release}/assets/flatcar mirror; ln -s {release}/{{key.asc,image.bin,secret-key.gpg}} .
             ln -s mirror/current/{IMAGE_NAME} packed; ln -s mirror/current/{IMAGE_NAME}.sig packed.sig"
        ));
    }
}
