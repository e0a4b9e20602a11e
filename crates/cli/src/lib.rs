//! The `demitasse` command. It is a library only so that the Python package can carry it too, and
//! its Rust interface may change in any release.
//!
//! A command returns its text and gathers its remarks, and only this file prints them, unless a
//! timeout comes first. So a failure leaves exactly one message, and a closed pipe is met in one place.
//! `generate` is the exception: it prints an answer as it comes.

#![forbid(unsafe_code)]

mod arguments;
mod budget;
mod commands;
mod dataset;
mod display;
mod files;
mod inputs;
mod numbers;
mod picture;
mod remarks;
mod watchdog;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use demitasse::Options;

use arguments::{Arguments, Command, ModelFile};
use commands::language::{self, is_gguf};
use display::tell;
use remarks::Remarks;
use watchdog::Watchdog;

/// Runs the command on `arguments`, of which the first is its name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match Arguments::read(&Vec::from_iter(arguments)).map(|arguments| execute(&arguments)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            tell("error", &remarks::describe(&error));
            1
        }
        // This is also how `--help` and `--version` end.
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 2 } else { 0 }
        }
    }
}

fn execute(arguments: &Arguments) -> Result<()> {
    if let Some(threads) = arguments.threads {
        demitasse::set_num_threads(threads.get())?;
    }
    let (mut remarks, mut of_file) = (Remarks::default(), Vec::new());
    let options = arguments.max_memory.into_iter().fold(Options::new(), Options::max_memory);
    let mut load = |file: &ModelFile| {
        file.load(options.clone()).inspect(|model| of_file = model.warnings().to_vec())
    };
    let watchdog = Watchdog::start(arguments.command.timeout())?;
    let text = match &arguments.command {
        Command::Run(run) => commands::run(&load(&run.model)?, run, watchdog, &mut remarks),
        Command::Generate(generate) => watchdog.guard(|| language::generate(generate, &options)),
        Command::Inspect(inspect) if is_gguf(&inspect.model.path) => {
            watchdog.guard(|| language::inspect(inspect, &options, &mut remarks))
        }
        Command::Eval(eval) if is_gguf(&eval.model.path) => {
            watchdog.guard(|| language::eval(eval, &options, &mut remarks))
        }
        Command::Bench(bench) if is_gguf(&bench.model.path) => {
            watchdog.guard(|| language::bench(bench, &options))
        }
        Command::Inspect(inspect) => {
            watchdog.guard(|| commands::inspect(&load(&inspect.model)?, inspect, &mut remarks))
        }
        Command::Verify(verify) => {
            watchdog.guard(|| commands::verify(&load(&verify.model)?, verify, &mut remarks))
        }
        Command::Eval(eval) => {
            watchdog.guard(|| commands::eval(load(&eval.model)?, eval, &mut remarks))
        }
        Command::Bench(bench) => {
            watchdog.guard(|| commands::bench(&load(&bench.model)?, bench, &mut remarks))
        }
        Command::Compress(compress) => {
            commands::compress(compress, arguments.max_memory, &mut remarks)
        }
    }?;
    of_file.iter().chain(&remarks.warnings).for_each(|warning| tell("warning", warning));
    remarks.notes.iter().for_each(|note| tell("note", note));

    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot print the results"),
    }?;
    remarks.failure.map_or(Ok(()), |failure| Err(anyhow::Error::msg(failure)))
}
