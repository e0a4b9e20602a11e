//! Which inputs are cut into samples along with those whose batch size is fixed at 1.
//!
//! An input whose first axis is open may be a mask, with a row for each sample, or a gallery that
//! every sample sees whole. Its shape cannot tell which, so the file or the caller has to. Nor is
//! a first axis of size 1 always a batch: in a recurrent model it may be one step of time.

use super::batch::Batch;
use super::report::{Port, format_shape};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Pairing, Sizes, Terminal};

/// Records what the caller says of some inputs, which overrules the file. The `optional` inputs are
/// constants in this graph, and may be named too.
pub(super) fn declare(
    inputs: &mut [Terminal],
    optional: &[Port],
    stated: &[(String, Pairing)],
) -> Result<()> {
    for (name, pairing) in stated {
        let agrees = stated.iter().all(|other| other.0 != *name || other.1 == *pairing);
        ensure!(agrees, Value, "input {name:?} is both per-sample and shared, but must be one");
        let Some(input) = inputs.iter_mut().find(|input| input.name == *name) else {
            if optional.iter().any(|port| port.name() == name) {
                continue;
            }
            let names = Vec::from_iter(inputs.iter().map(|input| &input.name));
            bail!(Value, "the model has no input {name:?}; its inputs are {names:?}");
        };
        if let Some(shape) = input.shape.as_ref().filter(|_| !input.has_open_first_axis()) {
            let is_per_sample = *pairing == Pairing::PerSample;
            let shape = format_shape(shape, &input.size_names);
            let role = if is_per_sample { "per-sample" } else { "shared" };
            ensure!(
                is_per_sample == input.has_batch_of_one(),
                Value,
                "input {name:?} has shape {shape}, but needs an open first axis to be {role}"
            );
        }
        input.pairing = Some(*pairing);
    }
    Ok(())
}

/// Refuses a batch that the caller may not mean as samples, or whose inputs might be meant either way.
pub(super) fn check(cx: Context, graph: &Graph, batch: &Batch) -> Result<()> {
    if batch.samples > 1 {
        refuse_time_steps(cx, graph, batch)?;
        refuse_undeclared(&graph.inputs, batch)?;
    }
    Ok(())
}

fn refuse_time_steps(cx: Context, graph: &Graph, batch: &Batch) -> Result<()> {
    if !graph.is_recurrent() {
        return Ok(());
    }
    let sizes = Sizes::infer(cx, graph, &batch.types)?;
    for (index, input) in graph.inputs.iter().enumerate() {
        if batch.cuts(index)
            && input.pairing != Some(Pairing::PerSample)
            && let Some(node) = graph.stepping_along(input.value, &sizes)
        {
            let (name, rows) = (&input.name, batch.samples);
            bail!(
                Value,
                "input {name:?} has {rows} rows, which may be time steps of {node}, but each would \
                 run on its own, without the state of the one before; give one step at a time, or \
                 export the model for longer sequences, or if the rows are unrelated, {}",
                how_to_declare(name, "per-sample")
            );
        }
    }
    Ok(())
}

fn refuse_undeclared(inputs: &[Terminal], batch: &Batch) -> Result<()> {
    let samples = batch.samples;
    for (input, given) in inputs.iter().zip(&batch.types) {
        let (None, true, Some(&rows)) =
            (input.pairing, input.has_open_first_axis(), given.shape.first())
        else {
            continue;
        };
        let name = &input.name;
        ensure!(
            rows != samples,
            Value,
            "the batch has {samples} samples, which run one by one, and input {name:?} has {rows} \
             rows; to give each sample its own row, {}, or to give each all of them, {}",
            how_to_declare(name, "per-sample"),
            how_to_declare(name, "shared")
        );
        // A size such as `batch*heads` has several rows for each sample.
        let size = input.size_names.first().and_then(Option::as_deref).unwrap_or_default();
        ensure!(
            !(size.to_ascii_lowercase().contains("batch") && rows > 0 && rows % samples == 0),
            Value,
            "the batch has {samples} samples, which run one by one, but the {rows} rows of input \
             {name:?} are called {size:?}; give one sample at a time, or to give each all the rows, {}",
            how_to_declare(name, "shared")
        );
    }
    Ok(())
}

fn how_to_declare(name: &str, role: &str) -> String {
    let option = role.replace('-', "_");
    format!("declare {name:?} {role} (--{role}, or the option {option} of a load)")
}
