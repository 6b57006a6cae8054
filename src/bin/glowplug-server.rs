fn main() -> std::process::ExitCode {
    glowplug_server_cli::run(env!("GLOWPLUG_VERSION"))
}
