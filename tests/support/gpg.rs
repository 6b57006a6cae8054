//! Real GnuPG, to make keys and signatures with.

use super::Sandbox;

pub struct Gpg<'a>(&'a Sandbox);

impl<'a> Gpg<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        Self(sandbox)
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        self.0.sh(&format!(
            "gpg --batch --yes --quiet --pinentry-mode loopback --passphrase '' {arguments}"
        ))
    }

    /// As if it were the first of January in `year`.
    #[track_caller]
    pub fn run_in(&self, year: u32, arguments: &str) -> String {
        self.run(&format!(
            "--faked-system-time '{year}0101T000000!' {arguments}"
        ))
    }

    /// Makes NAME's key in 2020, with a signing subkey that lasts for `lifetime`, and exports it to
    /// NAME.asc. Returns the two fingerprints.
    pub fn new_key(&self, name: &str, lifetime: &str) -> (String, String) {
        let fingerprint = |line: usize| {
            self.run(&format!(
                "--with-colons -k ={name} | grep ^fpr | cut -d: -f10 | sed -n {line}p"
            ))
        };
        self.run_in(
            2020,
            &format!("--quick-generate-key {name} ed25519 cert never"),
        );
        self.run_in(
            2020,
            &format!("--quick-add-key {} rsa2048 sign {lifetime}", fingerprint(1)),
        );
        self.export(name);
        (fingerprint(1), fingerprint(2))
    }

    pub fn export(&self, name: &str) {
        self.run(&format!("--armor --export ={name} > {name}.asc"));
    }

    /// Signs with the release's own key.
    pub fn sign_as_release(&self, file: &str) {
        self.run("--import secret-key.gpg");
        self.run(&format!(
            "-u release@example.com -o - --detach-sign {file} > {file}.sig"
        ));
    }
}

impl Drop for Gpg<'_> {
    fn drop(&mut self) {
        self.0.run("gpgconf --kill all");
    }
}
