//! The integer types with which FINN annotates float tensors.

use std::collections::HashMap;

use super::proto::{AnnotationEntry, TensorAnnotation};
use crate::graph::{Terminal, Value};
use crate::ops::levels::Grid;

/// The inputs that are annotated with a type of up to 8 bits, and the numbers of that type.
pub(super) fn whole_inputs(
    inputs: &[Terminal],
    annotations: &[TensorAnnotation],
) -> HashMap<Value, Grid> {
    let inputs: HashMap<&[u8], Value> =
        inputs.iter().map(|input| (input.name.as_bytes(), input.value)).collect();
    let whole = |annotation: &TensorAnnotation| {
        let entry = annotation
            .quant_parameter_tensor_names
            .iter()
            .find(|entry| entry.key == "finn_datatype")?;
        Some((*inputs.get(&annotation.tensor_name[..])?, grid(str::from_utf8(&entry.value).ok()?)?))
    };
    annotations.iter().filter_map(whole).collect()
}

fn grid(datatype: &str) -> Option<Grid> {
    let levels = |prefix| {
        Some(
            1 << datatype
                .strip_prefix(prefix)?
                .parse()
                .ok()
                .filter(|bits: &u32| (1..=8).contains(bits))?,
        )
    };
    let (levels, first, gap): (i32, _, _) = match datatype {
        "BINARY" => (2, 0, 1),
        "BIPOLAR" => (2, -1, 2),
        "TERNARY" => (3, -1, 1),
        _ => levels("UINT")
            .map(|levels| (levels, 0, 1))
            .or(levels("INT").map(|levels| (levels, -levels / 2, 1)))?,
    };
    Some(Grid { levels: levels as usize, first, gap, steps: vec![1.0] })
}

/// The key and the value in a model's metadata that let its layers round their inputs.
pub(super) const ACTIVATIONS: (&str, &str) = ("demitasse.activations", "8");

pub(super) fn allows_rounding(metadata: &[AnnotationEntry]) -> bool {
    metadata.iter().any(|entry| entry.key == ACTIVATIONS.0 && entry.value == ACTIVATIONS.1)
}
