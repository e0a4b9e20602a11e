//! Which inputs are cut into samples along with those whose batch size is fixed at 1.
//!
//! An input whose first axis is open may be a mask, with a row for each sample, or a gallery that
//! every sample sees whole. Its shape cannot tell which, so the file or the caller has to. Nor is
//! a first axis of size 1 always a batch: in a recurrent model it may be one step of time.

use super::batch::Batch;
use super::report::{Port, format_shape};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Origin, Pairing, Sizes, Terminal};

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

/// Cuts a batch that would run whole into samples, where its open first axes are known to count them.
/// Anywhere else it stays whole, which is never wrong.
pub(super) fn narrow<'a>(cx: Context, graph: &Graph, batch: Batch<'a>) -> Result<Batch<'a>> {
    let axes = batch_axes(&graph.inputs);
    let Some(cut) = batch.cut_along(&axes).filter(|_| batch.samples == 1) else { return Ok(batch) };
    let stepping = time_first(cx, graph, &cut, |index| cut.cuts(index))?;
    if stepping.iter().any(|(input, _)| input.pairing != Some(Pairing::PerSample)) {
        return Ok(batch);
    }
    check(cx, graph, &cut).map(|()| cut)
}

/// The inputs whose open first axis is called a batch, or is the only axis that could be one.
fn batch_axes(inputs: &[Terminal]) -> Vec<usize> {
    let name = |at: usize| inputs[at].size_names.first().and_then(Option::as_ref);
    let is_open =
        |input: &Terminal| input.has_open_first_axis() && input.pairing != Some(Pairing::Shared);
    let mut open = Vec::from_iter((0..inputs.len()).filter(|&at| is_open(&inputs[at])));
    let is_one_axis =
        open.windows(2).all(|two| name(two[0]).is_some() && name(two[0]) == name(two[1]));
    if !is_one_axis || inputs.iter().any(Terminal::has_batch_of_one) {
        open.retain(|&at| inputs[at].pairing.is_some());
    }
    // A recurrent layer's state has the batch on its second axis, which cannot be cut.
    let mut later = inputs.iter().flat_map(|input| input.size_names.iter().skip(1).flatten());
    if later.any(|later| open.iter().any(|&at| name(at) == Some(later))) {
        open.clear();
    }
    open
}

/// Whether samples like this one stay apart when they are joined along their first axes.
pub(super) fn can_join(cx: Context, graph: &Graph, sample: &Batch) -> Result<bool> {
    let has_one_row = |index: usize| sample.types[index].shape.first() == Some(&1);
    let stepping = time_first(cx, graph, sample, has_one_row)?;
    for (Terminal { name, pairing, .. }, node) in &stepping {
        ensure!(
            *pairing == Some(Pairing::PerSample),
            Value,
            "the rows of input {name:?} are taken for samples, but may be time steps of {node}; \
             export the model with its batch axis first, or if the rows are unrelated, {}",
            how_to_declare(name, "per-sample")
        );
    }
    Ok(stepping.is_empty())
}

/// Those of the `chosen` inputs whose first axis, of size 1, may be time, each with the node that steps.
fn time_first<'a>(
    cx: Context,
    graph: &'a Graph,
    batch: &Batch,
    chosen: impl Fn(usize) -> bool,
) -> Result<Vec<(&'a Terminal, &'a Origin)>> {
    if !graph.is_recurrent() {
        return Ok(Vec::new());
    }
    let sizes = Sizes::infer(cx, graph, &batch.types)?;
    let inputs = graph.inputs.iter().enumerate().filter(|&(index, _)| chosen(index));
    Ok(inputs
        .filter_map(|(_, input)| Some((input, graph.stepping_along(input.value, &sizes)?)))
        .collect())
}

fn refuse_time_steps(cx: Context, graph: &Graph, batch: &Batch) -> Result<()> {
    let is_in_doubt =
        |index| batch.cuts(index) && graph.inputs[index].pairing != Some(Pairing::PerSample);
    if let Some((input, node)) = time_first(cx, graph, batch, is_in_doubt)?.first() {
        let (name, rows) = (&input.name, batch.samples);
        bail!(
            Value,
            "input {name:?} has {rows} rows, which may be time steps of {node}, but each would \
             run on its own, without the state of the one before; give one step at a time, or \
             export the model for longer sequences, or if the rows are unrelated, {}",
            how_to_declare(name, "per-sample")
        );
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
    format!("declare {name:?} {role} (--{role}, or the option {option})")
}
