//! Imports constants, and the operators that move elements without reading them.

use super::builder::Builder;
use crate::error::{Result, bail};
use crate::graph::Value;
use crate::ops::List;
use crate::ops::shape::{Flatten, Reshape, Squeeze, Transpose, Unsqueeze};
use crate::tensor::Tensor;

pub(super) fn constant(node: &mut Builder) -> Result<Value> {
    let forms = [
        node.tensor("value")?,
        node.tensor("sparse_value")?,
        node.float("value_float")?.map(Tensor::scalar),
        node.floats("value_floats")?.map(|floats| Tensor::vector(floats.to_vec())),
        node.int("value_int")?.map(Tensor::scalar),
        node.ints("value_ints")?.map(|ints| Tensor::vector(ints.to_vec())),
    ];
    match Vec::from_iter(forms.into_iter().flatten()).as_slice() {
        [tensor] => Ok(node.constant(tensor.clone())),
        [] => bail!(Unsupported, "the node has no value of a numeric type"),
        values => bail!(Value, "the node has {} values, but must have one", values.len()),
    }
}

pub(super) fn reshape(node: &mut Builder) -> Result<Value> {
    node.apply(Reshape { zero_copies: !node.flag("allowzero")?.unwrap_or(false) })
}

pub(super) fn flatten(node: &mut Builder) -> Result<Value> {
    node.apply(Flatten { axis: node.int("axis")?.unwrap_or(1) })
}

pub(super) fn squeeze(node: &mut Builder) -> Result<Value> {
    let inputs = input_and_list(node, "axes")?;
    node.add(Squeeze, &inputs)
}

pub(super) fn unsqueeze(node: &mut Builder) -> Result<Value> {
    let inputs = input_and_list(node, "axes")?;
    node.add(Unsqueeze, &inputs)
}

pub(super) fn transpose(node: &mut Builder) -> Result<Value> {
    node.apply(node.sizes("perm")?.map_or(Transpose::Reverse, Transpose::Axes))
}

/// The first input, and then the list that is the second input or the attribute `name`, if any.
pub(super) fn input_and_list(node: &mut Builder, name: &str) -> Result<List<Value>> {
    Ok([node.input(0)?].into_iter().chain(node.ints_or_input(name, 1)?).collect())
}
