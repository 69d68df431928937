fn main() -> std::process::ExitCode {
    prologd::daemon::main()
}
