//! `demitasse run`.

use std::collections::HashSet;

use anyhow::{Context, Result};
use demitasse::{Model, Port, RunOptions};

use crate::arguments::Run;
use crate::budget::Budget;
use crate::display::{self, Progress};
use crate::inputs::Inputs;
use crate::picture;
use crate::remarks::Remarks;
use crate::watchdog::Watchdog;

pub(crate) fn run(
    model: &Model,
    arguments: &Run,
    watchdog: Watchdog,
    remarks: &mut Remarks,
) -> Result<String> {
    let fetches = !arguments.fetch.is_empty();
    let mut names: Vec<&str> = match fetches {
        true => arguments.fetch.iter().map(String::as_str).collect(),
        false => model.outputs().iter().map(Port::name).collect(),
    };
    let mut seen = HashSet::new();
    names.retain(|&name| seen.insert(name));
    let destination = arguments.output.as_ref().map(|file| file.check(&names)).transpose()?;
    let inputs = Inputs::read(model, &arguments.inputs, remarks)?;
    if let Some(destination) = destination {
        destination
            .protect("the model", arguments.model.files().chain(model.data_files()))?
            .protect("the inputs", &inputs.sources)?;
    }
    // An init net's blobs can be fetched without any input, so the model has the last word.
    let may_need_no_input = fetches && !model.optional_inputs().is_empty();
    if !(may_need_no_input && arguments.inputs.files.is_empty()) {
        inputs.require_all()?;
    }

    let mut outputs = {
        let progress = Progress::new()?;
        let report = |done, total| progress.report(done, total);
        let options = RunOptions::new().progress(&report);
        model.run_with(&inputs.views(), if fetches { options.fetch(&names) } else { options })?
    };
    drop(watchdog);
    // A graph may list an output twice, but an archive cannot.
    outputs.retain(|(name, _)| seen.remove(name.as_str()));
    // Many names may stand for one tensor, and each is written out.
    let bytes = outputs.iter().map(|(_, output)| output.as_bytes().len() as u64).sum();
    Budget::new(model.max_memory()).check(bytes, "writing the outputs")?;

    if arguments.output.as_ref().is_some_and(|file| file.is_picture()) {
        for (name, output) in &mut outputs {
            *output = picture::pixels(output, &arguments.inputs.normalization, &mut remarks.notes)
                .with_context(|| format!("output {name:?}"))?;
        }
    }
    let Some(file) = &arguments.output else {
        return Ok(display::results(&outputs, &inputs, !fetches));
    };
    let files = row_files(&inputs, arguments, Budget::new(model.max_memory()))?;
    file.write(&outputs, &files, &mut remarks.notes)?;
    Ok(if file.holds_names() || file.is_picture() { String::new() } else { display::lines(&files) })
}

/// The file of each row of the batch. Empty if there is one file, and no other can have been skipped.
fn row_files(inputs: &Inputs, arguments: &Run, budget: Budget) -> Result<Vec<String>> {
    if inputs.files.len() < 2 && !arguments.inputs.normalization.skip_unreadable {
        return Ok(Vec::new());
    }
    let bytes = inputs.files.iter().fold(0u64, |bytes, (file, rows)| {
        bytes.saturating_add(
            ((size_of::<String>() + file.len()) as u64).saturating_mul(*rows as u64),
        )
    });
    budget.check(bytes, "naming each row's file")?;
    Ok(inputs.row_files().collect())
}
