//! Gives both programs the text that `--version` prints: the release and the commit.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-changed=packaging/build.rs");
    // Git appends to the reflog at every commit and checkout, so watching it keeps the commit
    // current.
    let reflog = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    if let Some(reflog) = reflog.filter(|path| std::path::Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={reflog}");
    }
    let commit = git(&["rev-parse", "--short=7", "HEAD"]);
    println!(
        "cargo::rustc-env=GLOWPLUG_VERSION={} ({})",
        env!("CARGO_PKG_VERSION"),
        commit.as_deref().unwrap_or("unknown commit")
    );
}
