//! `demitasse compress`.

use anyhow::Result;
use demitasse::{CompressedLayer, Compressor, Options};

use crate::arguments::{Compress, InputFiles};
use crate::display::{Align, Progress, Table};
use crate::inputs::Inputs;
use crate::remarks::Remarks;

pub(crate) fn compress(
    arguments: &Compress,
    max_memory: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<String> {
    let Compress { model: path, output, bits, globbed, calibrate, normalization } = arguments;
    let files = InputFiles {
        globbed: globbed.clone(),
        files: calibrate.clone(),
        normalization: normalization.clone(),
    };
    let options = max_memory.into_iter().fold(Options::new(), Options::max_memory);
    // Only calibration runs the model, and so needs all its operators to be supported.
    let model = (!calibrate.is_empty()).then(|| options.load(path)).transpose()?;
    let mut remarks = Remarks::default();
    let inputs =
        model.as_ref().map(|model| Inputs::read(model, &files, &mut remarks)).transpose()?;
    // The warnings are about runs, and calibration cuts every input into samples for itself.
    notes.append(&mut remarks.notes);
    let samples = inputs.as_ref().map(Inputs::views);
    anyhow::ensure!(
        samples.is_some() || !files.normalizes(),
        "--mean and --std apply to the images of --calibrate, but none is given"
    );

    let progress = Progress::new()?;
    let report = |done, total| progress.report(done, total);
    let compressor = Compressor::new().progress(&report);
    let compressor = max_memory.into_iter().fold(compressor, Compressor::max_memory);
    let compressor = bits.iter().copied().fold(compressor, Compressor::bits);
    let compressor = samples.as_deref().into_iter().fold(compressor, Compressor::calibrate);
    let layers = compressor.compress(path, output)?;
    if layers.is_empty() {
        notes.push("the model has no float32 weights, so it is copied as it is".into());
        return Ok(String::new());
    }

    let before: usize = layers.iter().map(CompressedLayer::original_bytes).sum();
    let after: usize = layers.iter().map(CompressedLayer::bytes).sum();
    let shrink = before as f64 / after as f64;
    let (table, before, after) = (table(&layers), size(before), size(after));
    Ok(format!("{table}\nweights: {before} to {after}, {shrink:.2}x smaller\n"))
}

fn table(layers: &[CompressedLayer]) -> Table<6> {
    let mut table = Table::new([
        ("weights", Align::Left),
        ("shape", Align::Left),
        ("bits", Align::Right),
        ("before", Align::Right),
        ("after", Align::Right),
        ("error", Align::Right),
    ]);
    for layer in layers {
        table.push([
            layer.name().into(),
            format!("{:?}", layer.shape()),
            layer.bits().to_string(),
            size(layer.original_bytes()),
            size(layer.bytes()),
            match layer.error() {
                0.0 => "none".into(),
                ..0.0001 => "<0.01%".into(),
                error => format!("{:.2}%", 100.0 * error),
            },
        ]);
    }
    table
}

fn size(bytes: usize) -> String {
    match bytes {
        ..1_000 => format!("{bytes} B"),
        1_000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        _ => format!("{:.2} MB", bytes as f64 / 1e6),
    }
}
