//! The `custrata` command.

fn main() -> std::process::ExitCode {
    custrata_cli::run()
}
