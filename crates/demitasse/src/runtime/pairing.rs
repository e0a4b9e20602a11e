//! Which inputs are cut into samples along with those whose batch size is fixed at 1.
//!
//! An input whose first axis is open may be a mask, with a row for each sample, or a gallery that
//! every sample sees whole. Its shape cannot tell which, so the file or the caller has to.

use super::batch::Batch;
use super::report::format_shape;
use crate::error::{Result, bail, ensure};
use crate::graph::{Pairing, Terminal};
use crate::tensor::TensorView;

/// Records what the caller says of some inputs, which overrules the file.
pub(super) fn declare(inputs: &mut [Terminal], stated: &[(String, Pairing)]) -> Result<()> {
    for (name, pairing) in stated {
        let agrees = stated.iter().all(|other| other.0 != *name || other.1 == *pairing);
        ensure!(agrees, Value, "input {name:?} is both per-sample and shared, but must be one");
        let Some(input) = inputs.iter_mut().find(|input| input.name == *name) else {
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

/// A warning for each input that might be meant either way. Inputs that a run refuses get none.
pub(super) fn warnings(declared: &[Terminal], given: &[(&str, TensorView)]) -> Vec<String> {
    let is_unstated = |input: &&Terminal| input.pairing.is_none() && input.has_open_first_axis();
    let first_size = |input: &Terminal| {
        let (_, view) = given.iter().find(|given| given.0 == input.name)?;
        view.shape().first().copied()
    };
    let mut cut = declared.iter().filter(|input| input.has_batch_of_one());
    let Some((cut, samples)) =
        cut.find_map(|input| Some((&input.name, first_size(input).filter(|&size| size > 1)?)))
    else {
        return Vec::new();
    };
    let unclear = declared.iter().filter(is_unstated);
    let unclear = unclear.filter(|&input| first_size(input) == Some(samples));
    let warning = |Terminal { name, .. }: &Terminal| {
        format!(
            "input {cut:?} has {samples} samples, which run one by one, and each sees all \
             {samples} rows of input {name:?}; declare {name:?} per-sample to give each its own \
             row, or shared to keep this"
        )
    };
    let warnings: Vec<String> = unclear.map(warning).collect();
    if warnings.is_empty() || Batch::new(declared, given).is_ok() { warnings } else { Vec::new() }
}
