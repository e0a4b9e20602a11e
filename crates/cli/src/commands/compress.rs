//! `demitasse compress`.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use demitasse::{Assessment, CompressedLayer, Compressor, Options, Tensor};

use crate::arguments::{Compress, InputFiles};
use crate::display::{Align, Progress, Table};
use crate::inputs::Inputs;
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
    let sources = samples.as_ref().map_or(&[][..], |samples| &samples.files);
    let samples = samples.as_ref().map(|samples| {
        Vec::from_iter(samples.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.view())))
    });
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
    let compressor = samples.as_deref().into_iter().fold(compressor, Compressor::calibrate);
    let layers = compressor.compress(path, output)?;
    let assessment = assessment.into_inner().expect("the model was written");
    remarks.warnings.extend_from_slice(assessment.warnings());
    match assessment.data_files() {
        [] => {}
        files => remarks.notes.push(format!("the output holds data from {files:?}")),
    }
    if layers.is_empty() {
        remarks.notes.push(
            "the model has no float32 weights that can be compressed, so it is copied as it is"
                .into(),
        );
        return Ok(String::new());
    }

    let before: usize = layers.iter().map(CompressedLayer::original_bytes).sum();
    let after: usize = layers.iter().map(CompressedLayer::bytes).sum();
    let shrink = before as f64 / after as f64;
    let (table, before, after) = (table(&layers), size(before), size(after));
    Ok(format!(
        "{table}\nweights: {before} to {after}, {shrink:.2}x smaller\n{}",
        summary(&assessment)
    ))
}

struct Samples {
    tensors: Vec<(String, Tensor)>,
    files: Vec<PathBuf>,
}

/// The model says how to read them, and is freed before the compressor loads its own.
fn read_samples(
    model: &Path,
    files: &InputFiles,
    max_memory: Option<usize>,
    remarks: &mut Remarks,
) -> Result<Samples> {
    let model = max_memory.into_iter().fold(Options::new(), Options::max_memory).load(model)?;
    let inputs = Inputs::read(&model, files, remarks)?;
    let tensors =
        inputs.views().into_iter().map(|(name, view)| Ok((name.into(), view.to_tensor()?)));
    Ok(Samples { tensors: tensors.collect::<Result<_>>()?, files: inputs.sources.clone() })
}

fn summary(assessment: &Assessment) -> String {
    let ([before, after], remark) = (assessment.sizes().map(size), assessment.remark());
    let mut lines = format!("file:    {before} to {after}\n");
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
