fn main() -> std::process::ExitCode {
    prologd::spare::main()
}
