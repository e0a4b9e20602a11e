//! `demitasse compress`.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use demitasse::{Assessment, CompressedLayer, Compressor, Options};

use crate::arguments::{Compress, InputFiles};
use crate::display::{Align, Progress, Table};
use crate::inputs::Runs;
use crate::remarks::Remarks;

pub(crate) fn compress(
    arguments: &Compress,
    max_memory: Option<usize>,
    remarks: &mut Remarks,
) -> Result<String> {
    let Compress {
        model: path,
        output,
        per_sample,
        shared,
        bits,
        activations,
        min_cosine,
        globbed,
        calibrate,
        normalization,
    } = arguments;
    let files = InputFiles {
        globbed: globbed.clone(),
        files: calibrate.clone(),
        normalization: normalization.clone(),
    };
    // Only calibration runs the model, and so needs all its operators to be supported.
    let samples = (!calibrate.is_empty())
        .then(|| read_samples(path, &files, max_memory, remarks))
        .transpose()?;
    let sources = samples.as_ref().map_or(&[][..], |samples| &samples.sources);
    let views =
        Vec::from_iter(samples.iter().flat_map(|samples| &samples.runs).map(|(file, inputs)| {
            (
                file,
                Vec::from_iter(inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.view()))),
            )
        }));
    let runs = Vec::from_iter(views.iter().map(|(file, inputs)| (file.as_str(), &inputs[..])));
    anyhow::ensure!(
        samples.is_some() || !files.normalizes(),
        "--mean and --std apply to the images of --calibrate, but none is given"
    );

    let progress = Progress::new()?;
    let report = |done, total| progress.report(done, total);
    let assessment = OnceLock::new();
    let keep = |made| _ = assessment.set(made);
    let compressor = Compressor::new().progress(&report).assess(&keep);
    let compressor = compressor.min_cosine(*min_cosine).sample_files(sources);
    let compressor = compressor.per_sample(per_sample).shared(shared);
    let compressor = activations.iter().copied().fold(compressor, Compressor::activations);
    let compressor = max_memory.into_iter().fold(compressor, Compressor::max_memory);
    let compressor = bits.iter().copied().fold(compressor, Compressor::bits);
    let compressor = if samples.is_some() { compressor.calibrate_runs(&runs) } else { compressor };
    let layers = compressor.compress(path, output)?;
    let assessment = assessment.into_inner().expect("the model was written");
    remarks.warnings.extend_from_slice(assessment.warnings());
    match assessment.data_files() {
        [] => {}
        files => remarks.notes.push(format!("the output holds data from {files:?}")),
    }
    if layers.is_empty() {
        remarks.notes.push(
            "the model has no float weights that can be compressed, so it is copied as it is"
                .into(),
        );
        return Ok(String::new());
    }

    Ok(format!("{}\n{}", table(&layers), summary(&layers, &assessment)))
}

/// The model says how to read them, and is freed before the compressor loads its own.
fn read_samples(
    model: &Path,
    files: &InputFiles,
    max_memory: Option<usize>,
    remarks: &mut Remarks,
) -> Result<Runs> {
    let model = max_memory.into_iter().fold(Options::new(), Options::max_memory).load(model)?;
    Runs::read(&model, files, remarks)
}

fn summary(layers: &[CompressedLayer], assessment: &Assessment) -> String {
    let ([before, after], remark) = (assessment.sizes(), assessment.remark());
    let change = match before as f64 / after as f64 {
        shrink @ 1.0.. => format!("{shrink:.2}x smaller"),
        shrink => format!("{:.2}x larger", shrink.recip()),
    };
    let mut lines = format!("file:    {} to {}, {change}\n", size(before), size(after));
    let total = |bytes: fn(&CompressedLayer) -> usize| size(layers.iter().map(bytes).sum());
    lines += &format!(
        "weights: {} to {}\n",
        total(CompressedLayer::original_bytes),
        total(CompressedLayer::bytes)
    );
    lines += &match assessment.cosine() {
        Some(cosine) => format!("outputs: cosine {cosine:.4} with the original's, {remark}\n"),
        None => format!("outputs: {remark}\n"),
    };
    if let Some([before, after]) = assessment.times() {
        let ratio = before.div_duration_f64(after);
        lines += &format!("time:    {before:.2?} to {after:.2?}, {ratio:.2}x as fast\n");
    }
    lines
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
