//! Imports the pointwise operators that take more than a row of the table.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::Operator;
use crate::ops::elementwise::{
    Add, Cast, CastLike, Class, Clip, DivideBy, Elu, Gelu, GeluTanh, HardSigmoid, LeakyRelu, Mod,
    PRelu, ShiftLeft, ShiftRight,
};
use crate::ops::shape::MeasureBy;
use crate::tensor::{Tensor, match_dtype};

pub(super) fn bit_shift(node: &mut Builder) -> Result<Value> {
    match node.required("direction", Builder::string)? {
        "LEFT" => node.apply(ShiftLeft),
        "RIGHT" => node.apply(ShiftRight),
        other => bail!(Value, "attribute \"direction\" is {other:?}, but must be LEFT or RIGHT"),
    }
}

pub(super) fn cast(node: &mut Builder) -> Result<Value> {
    // These concern only the 8-bit floats.
    node.ignore(&["saturate", "round_mode"]);
    node.apply(Cast(node.required("to", Builder::dtype)?))
}

pub(super) fn cast_like(node: &mut Builder) -> Result<Value> {
    node.ignore(&["saturate", "round_mode"]);
    let (x, like) = (node.input(0)?, node.input(1)?);
    if let Some(known) = node.graph.type_of(like) {
        return node.add(Cast(known.dtype), &[x]);
    }
    // A scalar of that type broadcasts against any input, and is known before the run.
    let scalar = node.add(MeasureBy::new(|like| Tensor::zeros(like[0].dtype, &[])), &[like])?;
    node.add(CastLike, &[x, scalar])
}

/// A missing bound is the end of the input's type, so an infinity never passes it.
pub(super) fn clip(node: &mut Builder) -> Result<Value> {
    let x = node.input(0)?;
    let mut bound = |name, index, end: usize| match (node.float(name)?, node.optional_input(index))
    {
        (Some(attribute), _) => node.scalar_like(attribute, x),
        (None, Some(input)) => Ok(input),
        (None, None) => {
            let limit = MeasureBy::new(move |x| {
                let dtype = Class::Numbers.common_type(1, &[x[0].dtype])?;
                Ok(match_dtype!(dtype, T in numbers => Tensor::scalar([T::MIN, T::MAX][end])))
            });
            node.add(limit, &[x])
        }
    };
    let (min, max) = (bound("min", 1, 0)?, bound("max", 2, 1)?);
    node.add(Clip, &[x, min, max])
}

pub(super) fn elu(node: &mut Builder) -> Result<Value> {
    node.apply(Elu { alpha: node.float("alpha")?.unwrap_or(1.0) })
}

pub(super) fn gelu(node: &mut Builder) -> Result<Value> {
    let is_exact = node.choice("approximate", &[("none", true), ("tanh", false)])?;
    if is_exact { node.apply(Gelu) } else { node.apply(GeluTanh) }
}

pub(super) fn hard_sigmoid(node: &mut Builder) -> Result<Value> {
    let (alpha, beta) = (node.float("alpha")?.unwrap_or(0.2), node.float("beta")?.unwrap_or(0.5));
    node.apply(HardSigmoid { alpha, beta })
}

pub(super) fn leaky_relu(node: &mut Builder) -> Result<Value> {
    node.apply(LeakyRelu { alpha: node.float("alpha")?.unwrap_or(0.01) })
}

pub(super) fn mean(node: &mut Builder) -> Result<Value> {
    let sum = variadic(node, Add)?;
    node.add(DivideBy { divisor: node.input_count() as f32 }, &[sum])
}

pub(super) fn modulo(node: &mut Builder) -> Result<Value> {
    node.apply(Mod { truncates: node.flag("fmod")?.unwrap_or(false) })
}

pub(super) fn prelu(node: &mut Builder) -> Result<Value> {
    let slopes = node.graph.constant(node.input(1)?).and_then(|slopes| slopes.as_slice().ok());
    let never_falls = slopes.is_some_and(|slopes: &[f32]| slopes.iter().all(|&slope| slope >= 0.0));
    node.apply(PRelu { never_falls })
}

/// Combines any number of inputs, from the left, with an operator that takes two.
pub(super) fn variadic(node: &mut Builder, op: impl Operator + Copy) -> Result<Value> {
    let first = node.input(0)?;
    node.inputs()?[1..].iter().try_fold(first, |result, &next| node.add(op, &[result, next]))
}

/// The channel is `axis`.
pub(super) fn batch_normalization(node: &mut Builder, axis: i64) -> Result<Value> {
    let is_training = node.flag("training_mode")?.unwrap_or(false);
    ensure!(!is_training, Unsupported, "training mode is not supported");
    let is_by_channel = node.flag("spatial")?.unwrap_or(true);
    ensure!(is_by_channel, Unsupported, "attribute \"spatial\" is 0, but must be 1");
    node.ignore(&["momentum"]);
    node.batch_normalization(node.float("epsilon")?.unwrap_or(1e-5), axis)
}
