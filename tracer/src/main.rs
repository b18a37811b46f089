fn main() -> std::process::ExitCode {
    dnsdrop::cli::main()
}
