//! What `inspect` and `bench` both say about a step.

use demitasse::Step;
use serde_json::{Value, json};

/// A layer's widths in the field's notation, such as `W1A2`. A side in float is left out.
pub(super) fn widths(step: &Step) -> String {
    let sides = [('W', step.weight_bits()), ('A', step.activation_bits())];
    sides.iter().filter_map(|&(side, bits)| Some(format!("{side}{}", bits?))).collect()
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
