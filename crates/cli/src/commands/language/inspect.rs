//! `demitasse inspect`, for a language model.

use anyhow::Result;
use demitasse::{Options, TensorGroup};
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};

use super::file::check_flags;
use crate::arguments::{Inspect, first_given};
use crate::display::Align::{Left, Right};
use crate::display::{self, Table};
use crate::remarks::Remarks;

pub(crate) fn inspect(
    arguments: &Inspect,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<String> {
    let Inspect { model, inputs, json } = arguments;
    check_flags(model, inputs, first_given([("--input", !inputs.files.is_empty())]))?;
    let model = options.load_language_model(&model.path)?;
    let tokenizer = model.tokenizer().map_err(|error| {
        remarks.warnings.push(format!("the model can give logits, but no text: {error}"));
    });
    let has_template = tokenizer.is_ok_and(|tokenizer| tokenizer.chat_template().is_some());
    let types = model.tensor_types();
    let weights: usize = types.iter().map(|group| group.weights).sum();
    let bytes: usize = types.iter().map(|group| group.bytes).sum();
    let (instruction_set, features) = (demitasse::instruction_set()?, demitasse::cpu_features()?);

    if *json {
        let group = |group: &TensorGroup| {
            let TensorGroup { name, tensors, weights, bytes, .. } = group;
            json!({ "type": name, "tensors": tensors, "weights": weights, "bytes": bytes })
        };
        return Ok(display::json(&json!({
            "name": model.name(),
            "architecture": model.architecture(),
            "layers": model.layers(),
            "width": model.width(),
            "vocabulary_size": model.vocabulary_size(),
            "context": model.trained_context(),
            "tokenizer": tokenizer.is_ok(),
            "chat_template": has_template,
            "weights": weights,
            "bytes": bytes,
            "types": types.iter().map(group).collect::<Value>(),
            "instruction_set": instruction_set,
            "cpu_features": features,
        })));
    }
    let count = |count: usize| HumanCount(count as u64).to_string();
    let bits = |bytes: usize, weights: usize| format!("{:.2}", 8.0 * bytes as f64 / weights as f64);
    let mut table = Table::new([
        ("type", Left),
        ("tensors", Right),
        ("weights", Right),
        ("size", Right),
        ("bits a weight", Right),
    ]);
    for &TensorGroup { name, tensors, weights, bytes, .. } in types {
        let size = HumanBytes(bytes as u64).to_string();
        table.push([name.into(), count(tensors), count(weights), size, bits(bytes, weights)]);
    }
    let shape = format!("{} layers of width {}", model.layers(), model.width());
    let size = format!("{} at {} bits each", HumanBytes(bytes as u64), bits(bytes, weights));
    let lines = [
        ("name", model.name().unwrap_or("none").into()),
        ("architecture", format!("{}, {shape}", model.architecture())),
        ("vocabulary", format!("{} tokens", count(model.vocabulary_size()))),
        ("context", format!("{} tokens", count(model.trained_context()))),
        ("chat template", if has_template { "yes" } else { "no" }.into()),
        ("weights", format!("{}, in {size}", count(weights))),
        ("cpu", format!("{instruction_set}: {}", features.join(" "))),
    ];
    let lines = lines.map(|(label, text)| display::labelled(&format!("{label:15}"), &text));
    Ok(format!("{}types\n{table}", lines.concat()))
}
