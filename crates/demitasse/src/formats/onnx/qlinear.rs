//! Imports the operators that take and give 8-bit codes, as ONNX Runtime's quantizer writes them.
//!
//! Each is its float twin between `DequantizeLinear` and `QuantizeLinear`, which the passes then run
//! on levels. A quantized operand is three inputs: its codes, its scale and its zero point.

use super::builder::{Build, Builder};
use super::{linear, reduce};
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::Operator;
use crate::ops::elementwise::{Add, Mul, Where};
use crate::ops::layers::MatMul;
use crate::ops::normalize::Softmax;
use crate::ops::quantize::{DequantizeLinear, QuantizeLinear};
use crate::ops::reduce::{GlobalPool, Reduction};
use crate::ops::shape::{AlongAxis, Concat, MeasureBy, ReshapeBy};
use crate::tensor::{Shape, Tensor};

pub(super) fn conv(node: &mut Builder) -> Result<Value> {
    let mut inputs = vec![dequantized(node, 0, None)?, dequantized(node, 3, Some(0))?];
    inputs.extend(bias(node, 8)?);
    let sums = node.with_inputs(&inputs, linear::conv)?;
    quantized(node, sums, 6, 0)
}

/// The left operand may have a scale for each row, and the right one for each column.
pub(super) fn matmul(node: &mut Builder) -> Result<Value> {
    let operands = [dequantized(node, 0, Some(-2))?, dequantized(node, 3, Some(-1))?];
    let product = node.add(MatMul, &operands)?;
    quantized(node, product, 6, 0)
}

/// The bias has the product's scale, `alpha` included. Without a scale for the result, that is floats.
pub(super) fn gemm(node: &mut Builder) -> Result<Value> {
    let columns = if node.int("transB")?.unwrap_or(0) == 0 { 1 } else { 0 };
    let (a, b) = (dequantized(node, 0, None)?, dequantized(node, 3, Some(columns))?);
    let (a, b) = (linear::matrix(node, a, "transA")?, linear::matrix(node, b, "transB")?);
    let mut sums = node.add(MatMul, &[a, b])?;
    if let Some(bias) = bias(node, 6)? {
        sums = node.add(Add, &[sums, bias])?;
    }
    let result = linear::scaled(node, sums, "alpha")?;
    if node.optional_input(7).is_none() { Ok(result) } else { quantized(node, result, 7, 0) }
}

pub(super) fn add(node: &mut Builder) -> Result<Value> {
    binary(node, Add)
}

pub(super) fn mul(node: &mut Builder) -> Result<Value> {
    binary(node, Mul)
}

/// An operator with one operand, which `build` imports in float.
pub(super) fn unary(node: &mut Builder, build: Build) -> Result<Value> {
    let x = dequantized(node, 0, None)?;
    let y = node.with_inputs(&[x], build)?;
    quantized(node, y, 3, 0)
}

pub(super) fn average_pool(node: &mut Builder) -> Result<Value> {
    in_either_layout(node, reduce::average_pool)
}

pub(super) fn global_average_pool(node: &mut Builder) -> Result<Value> {
    in_either_layout(node, |node| node.apply(GlobalPool(Reduction::Mean)))
}

/// The node says which opset's softmax it stands for.
pub(super) fn softmax(node: &mut Builder) -> Result<Value> {
    let spans_later_axes = node.required("opset", Builder::int)? < 13;
    let axis = node.int("axis")?.unwrap_or(if spans_later_axes { 1 } else { -1 });
    node.apply(Softmax { axis, spans_later_axes, gives_logarithm: false })
}

/// The result's scale and zero point come first.
pub(super) fn concat(node: &mut Builder) -> Result<Value> {
    let count = node.input_count();
    ensure!(
        count > 2 && count % 3 == 2,
        Value,
        "the number of inputs is {count}, but must be 2, and 3 for each part"
    );
    let parts = (2..count)
        .step_by(3)
        .map(|first| dequantized(node, first, None))
        .collect::<Result<Vec<_>>>()?;
    let joined = node.add(Concat { axis: node.required("axis", Builder::int)? }, &parts)?;
    quantized(node, joined, 0, 2)
}

pub(super) fn choose(node: &mut Builder) -> Result<Value> {
    let operands = [node.input(0)?, dequantized(node, 1, None)?, dequantized(node, 4, None)?];
    let chosen = node.add(Where, &operands)?;
    quantized(node, chosen, 7, 1)
}

fn binary(node: &mut Builder, op: impl Operator) -> Result<Value> {
    let operands = [dequantized(node, 0, None)?, dequantized(node, 3, None)?];
    let result = node.add(op, &operands)?;
    quantized(node, result, 6, 0)
}

/// Imports an operator whose `build` takes and gives images with their channels last.
fn in_either_layout(node: &mut Builder, build: Build) -> Result<Value> {
    if node.flag("channels_last")?.unwrap_or(false) {
        build(node)
    } else {
        node.with_channels_last(build)
    }
}

/// The floats of the operand that starts at input `first`. Its scale may vary along `axis`.
fn dequantized(node: &mut Builder, first: usize, axis: Option<i64>) -> Result<Value> {
    let codes = node.input(first)?;
    let [scale, zero_point] = parameters(node, first + 1, codes, axis)?;
    node.add(DequantizeLinear, &[codes, scale, zero_point])
}

/// Quantizes by the scale at input `first`. Without a zero point, the type is that of input `like`.
fn quantized(node: &mut Builder, floats: Value, first: usize, like: usize) -> Result<Value> {
    let [scale, zero_point] = parameters(node, first, node.input(like)?, None)?;
    node.add(QuantizeLinear, &[floats, scale, zero_point])
}

/// The scale at input `first` and the zero point after it, in shapes that broadcast against `codes`.
fn parameters(
    node: &mut Builder,
    first: usize,
    codes: Value,
    axis: Option<i64>,
) -> Result<[Value; 2]> {
    let scale = node.input(first)?;
    let zero_point = match node.optional_input(first + 1) {
        Some(zero_point) => zero_point,
        None => node.add(MeasureBy::new(|codes| Tensor::zeros(codes[0].dtype, &[])), &[codes])?,
    };
    let mut lined_up = |parameter| match axis {
        Some(axis)
            if node
                .graph
                .type_of(parameter)
                .is_none_or(|known| known.shape.iter().product::<usize>() != 1) =>
        {
            node.add(along(axis), &[parameter, codes])
        }
        _ => node.add(as_scalar(), &[parameter]),
    };
    Ok([lined_up(scale)?, lined_up(zero_point)?])
}

/// Lines a vector up with an axis, as [`AlongAxis`] does, and leaves a parameter of more axes as it is.
fn along(axis: i64) -> ReshapeBy {
    ReshapeBy::new(move |inputs| match inputs[0].rank() {
        ..=1 => Ok(AlongAxis { axis }.infer(inputs)?.swap_remove(0).shape),
        _ => Ok(inputs[0].shape.into()),
    })
}

fn as_scalar() -> ReshapeBy {
    ReshapeBy::new(|inputs| {
        let shape = inputs[0].shape;
        ensure!(
            inputs[0].len() == 1,
            Value,
            "a scale or a zero point has shape {shape:?}, but must have one value"
        );
        Ok(Shape::new())
    })
}

/// The int32 bias at input `index`, whose scale is the product of both operands'.
fn bias(node: &mut Builder, index: usize) -> Result<Option<Value>> {
    let Some(codes) = node.optional_input(index) else { return Ok(None) };
    let scale = node.add(Mul, &[node.input(1)?, node.input(4)?])?;
    let zero = node.constant(Tensor::scalar(0i32));
    node.add(DequantizeLinear, &[codes, scale, zero]).map(Some)
}
