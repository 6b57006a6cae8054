fn main() -> std::process::ExitCode {
    glowplug_cli::run(env!("GLOWPLUG_VERSION"))
}
