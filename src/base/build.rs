//! Records the build time. A machine whose clock shows an earlier time has a wrong clock.

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=SOURCE_DATE_EPOCH");
    let now = || {
        std::time::UNIX_EPOCH
            .elapsed()
            .map_or(0, |elapsed| elapsed.as_secs())
            .to_string()
    };
    println!(
        "cargo::rustc-env=GLOWPLUG_BUILD_TIME={}",
        std::env::var("SOURCE_DATE_EPOCH").unwrap_or_else(|_| now())
    );
}
