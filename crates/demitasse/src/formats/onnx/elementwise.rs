//! Imports the pointwise operators that take more than a row of the table.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{
    Add, Cast, CastLike, Class, Clip, DivideBy, Elu, Gelu, GeluTanh, HardSigmoid, IsInf, LeakyRelu,
    Mod, PRelu, RoundTo, ShiftLeft, ShiftRight,
};
use crate::ops::shape::MeasureBy;
use crate::ops::{Kind, Operator};
use crate::tensor::{DType, Tensor, match_dtype};

pub(super) fn bit_shift(node: &mut Builder) -> Result<Value> {
    match node.required("direction", Builder::string)? {
        "LEFT" => node.apply(ShiftLeft),
        "RIGHT" => node.apply(ShiftRight),
        other => bail!(Value, "attribute \"direction\" is {other:?}, but must be LEFT or RIGHT"),
    }
}

pub(super) fn cast(node: &mut Builder) -> Result<Value> {
    let converted = convert(node, node.required("to", Builder::dtype)?)?;
    round_as_cast(node, converted)
}

pub(super) fn cast_like(node: &mut Builder) -> Result<Value> {
    let like = node.input(1)?;
    let converted = match node.graph.type_of(like) {
        Some(known) => convert(node, known.dtype)?,
        None => {
            // A scalar of that type broadcasts against any input, and is known before the run.
            let scalar = MeasureBy::new(|like| Tensor::zeros(like[0].dtype, &[]));
            let scalar = node.add(scalar, &[like])?;
            node.add(CastLike, &[node.input(0)?, scalar])?
        }
    };
    round_as_cast(node, converted)
}

/// The first input, as `dtype`. A cast that is sure to do nothing is left out, since it would hide
/// the codes of weights from their layer.
fn convert(node: &mut Builder, dtype: DType) -> Result<Value> {
    let x = node.input(0)?;
    let known = node.graph.type_of(x).map(|known| known.dtype);
    let known = known.or(is_dequantized(node, x).then_some(DType::F32));
    if known == Some(dtype) { Ok(x) } else { node.add(Cast(dtype), &[x]) }
}

/// Rounds the result of a cast, if it is one to a float of 16 or 8 bits.
fn round_as_cast(node: &mut Builder, converted: Value) -> Result<Value> {
    // This concerns only float8e8m0.
    node.ignore(&["round_mode"]);
    let saturates = node.flag("saturate")?.unwrap_or(true);
    let Some(format) = node.small_output() else { return Ok(converted) };
    if format.is_float8() {
        return node.add(RoundTo { format, saturates }, &[converted]);
    }
    let x = node.input(0)?;
    let is_bytes = node.graph.type_of(x).is_some_and(|known| known.dtype.size() == 1);
    // Before opset 19, a cast is how a file dequantizes to 16 bits. Rounding would take the values
    // off their grid, and the layer that reads them off the integer kernels.
    if is_bytes || node.small_input(0) == Some(format) || is_dequantized(node, x) {
        return Ok(converted);
    }
    node.add(RoundTo { format, saturates: false }, &[converted])
}

fn is_dequantized(node: &Builder, value: Value) -> bool {
    matches!(node.graph.source(value).0, Kind::DequantizeLinear)
}

/// A missing bound is the end of the input's type, so an infinity never passes it.
pub(super) fn clip(node: &mut Builder) -> Result<Value> {
    let x = node.input(0)?;
    let largest = node.small_input(0).map(|format| format.largest);
    let mut bound = |name, index, end: usize| match (node.float(name)?, node.optional_input(index))
    {
        (Some(attribute), _) => node.scalar_like(attribute, x),
        (None, Some(input)) => Ok(input),
        (None, None) => {
            let limit = MeasureBy::new(move |x| {
                let dtype = Class::Numbers.common_type(1, &[x[0].dtype])?;
                Ok(match (largest, dtype) {
                    (Some(largest), DType::F32) => Tensor::scalar([-largest, largest][end]),
                    _ => match_dtype!(dtype, T in numbers => Tensor::scalar([T::MIN, T::MAX][end])),
                })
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

pub(super) fn is_inf(node: &mut Builder) -> Result<Value> {
    node.apply(IsInf {
        negative: node.flag("detect_negative")?.unwrap_or(true),
        positive: node.flag("detect_positive")?.unwrap_or(true),
    })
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
