//! `demitasse eval`.

mod batch;
mod score;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use demitasse::{Model, Options};
use serde_json::{Value, json};

use self::batch::Batcher;
use self::score::Tally;
use crate::arguments::Eval;
use crate::dataset::{self, Reading};
use crate::display::Align::{Left, Right};
use crate::display::{self, Table};
use crate::remarks::{Remarks, note_once};

/// One model's result.
struct Measured {
    tally: Tally,
    reading: Reading,
}

pub(crate) fn eval(model: Model, arguments: &Eval, remarks: &mut Remarks) -> Result<String> {
    ensure!(arguments.context.is_none(), "--context is only for a GGUF language model");
    if let Some(name) = arguments.shared_input() {
        bail!("input {name:?} is declared shared, but eval cuts every input into samples");
    }
    // A bad second model should not come to light only after a long first pass.
    let load =
        |path| arguments.model.load_other(path, Options::new().max_memory(model.max_memory()));
    let other = arguments.against.as_deref().map(load).transpose()?;

    let mut results = vec![(arguments.model_path(), measure(model, arguments, remarks)?)];
    if let Some((other, path)) = other.zip(arguments.against.as_deref()) {
        remarks
            .warnings
            .extend(other.warnings().iter().map(|warning| format!("{path:?}: {warning}")));
        results.push((
            path,
            measure(other, arguments, remarks).with_context(|| format!("with {path:?}"))?,
        ));
    }
    Ok(if arguments.json { display::json(&to_json(&results)) } else { to_text(&results) })
}

fn measure(model: Model, arguments: &Eval, remarks: &mut Remarks) -> Result<Measured> {
    let mut batcher = Batcher::new(&model, arguments.fetch.as_deref())?;
    let reading = dataset::stream(
        &model,
        &arguments.inputs,
        arguments.labels.as_deref(),
        &mut batcher,
        remarks,
    )?;
    let tally = batcher.finish()?;
    ensure!(tally.samples > 0, "there are no samples");

    if tally.unordered > 0 {
        let count = tally.unordered;
        let warning = format!("{count} samples have a NaN among their scores, and count as wrong");
        note_once(&mut remarks.warnings, warning);
    }
    Ok(Measured { tally, reading })
}

fn to_json(results: &[(&Path, Measured)]) -> Value {
    let mut objects = results.iter().map(|(path, Measured { tally, reading })| {
        json!({
            "model": path.to_string_lossy(),
            "samples": tally.samples,
            "skipped": reading.skipped,
            "top1": tally.top1(),
            "top5": tally.top5(),
            "preprocessing": reading.preprocessing,
        })
    });
    let mut own = objects.next().unwrap_or_default();
    own["against"] = objects.next().unwrap_or_default();
    own
}

fn to_text(results: &[(&Path, Measured)]) -> String {
    let mut table =
        Table::new([("model", Left), ("samples", Right), ("top-1", Right), ("top-5", Right)]);
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let mut footnotes = Vec::new();
    for (path, Measured { tally, reading }) in results {
        if let Some(preprocessing) = &reading.preprocessing {
            note_once(&mut footnotes, format!("preprocessing: {preprocessing}"));
        }
        if let Some(numbering) = &tally.numbering {
            note_once(&mut footnotes, format!("classes: the folders, by {}", numbering.rule));
        }
        let top5 = tally.top5().map(percent).unwrap_or_default();
        table.push([
            path.display().to_string(),
            tally.samples.to_string(),
            percent(tally.top1()),
            top5,
        ]);
    }
    table.to_string() + &display::lines(&footnotes)
}
