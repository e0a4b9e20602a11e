//! Codebook operators.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::Operator;

/// `op` takes a codebook and tensors of codes, and has an output for each of those.
pub(super) fn decode(node: &mut Builder, op: impl Operator) -> Result<Value> {
    let (codes, outputs) = (node.input_count().saturating_sub(1), node.output_count());
    ensure!(
        outputs == codes,
        Value,
        "the number of outputs is {outputs}, but must be that of the tensors of codes, {codes}"
    );
    node.apply_several(op)
}
