fn main() -> std::process::ExitCode {
    gpu_mode_daemon::main()
}
