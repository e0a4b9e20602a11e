//! What `inspect` and `bench` both say about a step.

use demitasse::Step;
use serde_json::{Value, json};

/// A layer's widths in the field's notation, such as `W1A2`. A side in float is left out.
pub(super) fn widths(step: &Step) -> String {
    let sides = [('W', step.weight_bits()), ('A', step.activation_bits())];
    sides.iter().filter_map(|&(side, bits)| Some(format!("{side}{}", bits?))).collect()
}

/// The operator, less the end of a long list of fused ones.
pub(super) fn short_operator(step: &Step) -> String {
    const SHOWN: usize = 3;
    let parts = Vec::from_iter(step.operator().split('+'));
    match parts.len().saturating_sub(SHOWN) {
        0 | 1 => step.operator().into(),
        more => format!("{} +{more} more", parts[..SHOWN].join("+")),
    }
}

/// What `bench` sums the step's time under.
pub(super) fn kind(step: &Step) -> String {
    match (step.operator(), step.kernel()) {
        (operator, Some(kernel)) => format!("{operator}, {kernel}"),
        (operator, None) if operator.contains('+') => "fused pointwise".into(),
        (operator, None) => operator.into(),
    }
}

pub(super) fn to_json(step: &Step) -> Value {
    let output = step.output();
    json!({
        "name": step.name(),
        "operator": step.operator(),
        "dtype": output.map(|(dtype, _)| dtype.to_string()),
        "shape": output.map(|(_, shape)| shape),
        "weight_bits": step.weight_bits(),
        "activation_bits": step.activation_bits(),
        "kernel": step.kernel(),
        "microkernel": step.microkernel(),
        "note": step.note(),
    })
}
