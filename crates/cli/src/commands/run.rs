//! `demitasse run`.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use demitasse::{Model, Port, RunOptions};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::arguments::Run;
use crate::display;
use crate::inputs::Inputs;

/// A run that is shorter than this shows no progress bar.
const PATIENCE: Duration = Duration::from_millis(300);

pub(crate) fn run(model: &Model, arguments: &Run, notes: &mut Vec<String>) -> Result<String> {
    let fetches = !arguments.fetch.is_empty();
    let mut names: Vec<&str> = match fetches {
        true => arguments.fetch.iter().map(String::as_str).collect(),
        false => model.outputs().iter().map(Port::name).collect(),
    };
    let mut seen = HashSet::new();
    names.retain(|&name| seen.insert(name));
    if let Some(file) = &arguments.output {
        file.check(&names)?;
    }
    let inputs = Inputs::read(model, &arguments.inputs, notes)?;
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
    // A graph may list an output twice, but an archive cannot.
    outputs.retain(|(name, _)| seen.remove(name.as_str()));

    match &arguments.output {
        Some(file) => file.write(&outputs, notes).map(|()| String::new()),
        None => Ok(display::results(&outputs, &inputs, !fetches)),
    }
}

/// A bar on standard error, if that is a terminal. It is erased when dropped.
struct Progress {
    bar: ProgressBar,
    /// Threads may report out of order.
    furthest: AtomicUsize,
}

impl Progress {
    fn new() -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, furthest: AtomicUsize::new(0) })
    }

    fn report(&self, done: usize, total: usize) -> ControlFlow<()> {
        if self.bar.elapsed() > PATIENCE && self.furthest.fetch_max(done, Ordering::Relaxed) < done
        {
            self.bar.update(|state| {
                state.set_len(total as u64);
                state.set_pos(done as u64);
            });
        }
        ControlFlow::Continue(())
    }
}
