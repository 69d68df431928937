fn main() -> std::process::ExitCode {
    prologd::cli::main()
}
