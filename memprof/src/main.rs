fn main() -> std::process::ExitCode {
    memprof::cli::main()
}
