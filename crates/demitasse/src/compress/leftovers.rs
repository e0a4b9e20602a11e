//! Telling the user what was not compressed, and what is lost.

use std::collections::HashSet;

use super::weight_tensor::WeightTensor;
use crate::error::abridged;
use crate::formats::rewrite::Document;

/// The longest list of names in a warning.
const MAX_LIST_BYTES: usize = 512;
/// A tensor is large if it has this many bytes, and a hundredth of the original's.
const LARGE_BYTES: usize = 16_000;

/// Takes the `tensors` as they are stored, and the inputs that folding has removed.
pub(super) fn warnings(
    document: &Document,
    tensors: &[WeightTensor],
    removed_inputs: &[String],
    has_bits: bool,
) -> Vec<String> {
    let (mut warnings, list) =
        (Vec::new(), |names: &[&str]| abridged(format!("{names:?}"), MAX_LIST_BYTES));
    let in_functions = document.weights_in_functions();
    if !in_functions.is_empty() {
        let names = list(&in_functions);
        warnings.push(format!("the weights {names} are not compressed, because they are constants inside functions: inline the functions first"));
    }
    if let locations @ [_, ..] = &Vec::from_iter(document.unused_locations())[..] {
        let locations = list(locations);
        warnings.push(format!("the nodes and tensors that no output depends on are left out, since some name the files {locations}"));
    }
    let coded =
        tensors.iter().filter(|tensor| tensor.coded.is_some()).flat_map(WeightTensor::names);
    let replaceable = coded
        .filter(|name| document.is_replaceable(name))
        .chain(removed_inputs.iter().map(String::as_str));
    if let names @ [_, ..] = &Vec::from_iter(replaceable)[..] {
        let names = list(names);
        warnings.push(format!(
            "the weights {names} were inputs too, but are now codes, which a run cannot replace"
        ));
    }

    let large = LARGE_BYTES.max(document.original_len() / 100);
    let known: HashSet<&str> =
        tensors.iter().flat_map(WeightTensor::names).chain(in_functions).collect();
    let mut left = document.other_floats(&known, large);
    for tensor in
        tensors.iter().filter(|tensor| tensor.coded.is_none() && tensor.original_bytes() >= large)
    {
        let reason = match (tensor.weight.is_direct(), has_bits) {
            (false, _) => "its quantizer's results could not be reproduced from codes",
            (true, false) => "it cannot be packed without loss, and no number of bits is given",
            (true, true) => "its codes would be no smaller",
        };
        left.push((tensor.weight.name.clone(), tensor.original_bytes(), reason.into()));
    }
    let warning = |(name, bytes, reason)| {
        format!("tensor {name:?} is left at {bytes} bytes, because {reason}")
    };
    warnings.extend(left.into_iter().map(warning));
    warnings
}
