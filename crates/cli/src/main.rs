//! The `demitasse` executable.

use std::process::ExitCode;

fn main() -> ExitCode {
    demitasse_cli::main(std::env::args_os()).into()
}
