//! Imports the rarer activations, some of them as products of simpler functions.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{
    Celu, Elu, Mul, Scale, Shrink, Sigmoid, Softplus, Swish, Tanh, ThresholdedRelu,
};

pub(super) fn celu(node: &mut Builder) -> Result<Value> {
    let alpha = node.float("alpha")?.unwrap_or(1.0);
    ensure!(alpha != 0.0, Value, "attribute \"alpha\" is 0, but the input is divided by it");
    node.apply(Celu { alpha })
}

pub(super) fn mish(node: &mut Builder) -> Result<Value> {
    let softplus = node.apply(Softplus)?;
    let gate = node.add(Tanh, &[softplus])?;
    node.add(Mul, &[node.input(0)?, gate])
}

pub(super) fn selu(node: &mut Builder) -> Result<Value> {
    let elu = node.apply(Elu { alpha: node.float("alpha")?.unwrap_or(1.673_263_2) })?;
    node.add(Scale { factor: node.float("gamma")?.unwrap_or(1.050_701) }, &[elu])
}

pub(super) fn shrink(node: &mut Builder) -> Result<Value> {
    node.apply(Shrink {
        threshold: node.float("lambd")?.unwrap_or(0.5),
        bias: node.float("bias")?.unwrap_or(0.0),
    })
}

pub(super) fn swish(node: &mut Builder) -> Result<Value> {
    let Some(factor) = node.float("alpha")?.filter(|&alpha| alpha != 1.0) else {
        return node.apply(Swish);
    };
    let scaled = node.apply(Scale { factor })?;
    let gate = node.add(Sigmoid, &[scaled])?;
    node.add(Mul, &[node.input(0)?, gate])
}

pub(super) fn thresholded_relu(node: &mut Builder) -> Result<Value> {
    node.apply(ThresholdedRelu { alpha: node.float("alpha")?.unwrap_or(1.0) })
}
