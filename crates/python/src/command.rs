//! The `demitasse` command, for the script that the wheel installs.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Run the command with these arguments, and return its exit status.
#[pyfunction(name = "_run_command")]
pub(crate) fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| demitasse_cli::main(std::iter::once("demitasse".into()).chain(arguments)))
}
