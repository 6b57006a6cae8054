fn main() -> std::process::ExitCode {
    glowplug::run_server()
}
