//! Imports dynamic int8: an input is quantized by its own range, and multiplied in integers.

use super::builder::Builder;
use super::volume;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::elementwise::{Add, Cast, Mul};
use crate::ops::layers::{Conv, IntegerProduct};
use crate::ops::quantize::{DynamicRange, QuantizeLinear};
use crate::ops::shape::Transpose;
use crate::tensor::DType;

pub(super) struct Quantized {
    codes: Value,
    scale: Value,
    zero_point: Value,
}

pub(super) fn quantize(node: &mut Builder) -> Result<Value> {
    let Quantized { codes, scale, zero_point } = quantized(node)?;
    node.outputs(&[codes, scale, zero_point])
}

pub(super) fn matmul(node: &mut Builder) -> Result<Value> {
    let inputs = [node.input(0)?, node.input_or_absent(2), node.input(1)?, node.input_or_absent(3)];
    node.add(IntegerProduct(None), &inputs)
}

pub(super) fn conv(node: &mut Builder) -> Result<Value> {
    // The weights' own shape is what counts.
    node.ignore(&["kernel_shape"]);
    let conv = Conv { window: node.window()?, groups: node.size("group")?.unwrap_or(1) };
    let weights = node.add(Transpose::CHANNELS_LAST, &[node.input(1)?])?;
    node.with_channels_last(|node| {
        let [zero, weights_zero] = [2, 3].map(|index| node.input_or_absent(index));
        let product = |node: &mut Builder, conv, [x, weights]: [Value; 2]| {
            node.add(IntegerProduct(Some(conv)), &[x, zero, weights, weights_zero])
        };
        match volume::is_3d(node)? {
            true => volume::convolve(node, conv, [weights, zero], product),
            false => product(node, conv, [node.input(0)?, weights]),
        }
    })
}

/// ONNX Runtime's optimizer joins the quantizer, the product and what follows into this.
pub(super) fn quantize_and_matmul(node: &mut Builder) -> Result<Value> {
    let (input, weights) = (quantized(node)?, operand(node, 1, 2, 3)?);
    scaled_product(node, input, weights, 4)
}

/// The same without the quantizer, which several products share.
pub(super) fn matmul_to_float(node: &mut Builder) -> Result<Value> {
    let input = operand(node, 0, 2, 4)?;
    let weights = operand(node, 1, 3, 5)?;
    scaled_product(node, input, weights, 6)
}

/// The operand whose parts are the node's inputs at these positions.
pub(super) fn operand(
    node: &mut Builder,
    codes: usize,
    scale: usize,
    zero_point: usize,
) -> Result<Quantized> {
    let (codes, scale) = (node.input(codes)?, node.input(scale)?);
    Ok(Quantized { codes, scale, zero_point: node.input_or_absent(zero_point) })
}

/// The first input, quantized by its own range.
fn quantized(node: &mut Builder) -> Result<Quantized> {
    let x = node.input(0)?;
    let range = node.add_several(DynamicRange, &[x], 2)?;
    let (scale, zero_point) = (range[0], range[1]);
    Ok(Quantized { codes: node.add(QuantizeLinear, &[x, scale, zero_point])?, scale, zero_point })
}

/// Any bias is the input at `bias`.
pub(super) fn scaled_product(
    node: &mut Builder,
    input: Quantized,
    weights: Quantized,
    bias: usize,
) -> Result<Value> {
    let scale = node.add(Mul, &[input.scale, weights.scale])?;
    let operands = [input.codes, input.zero_point, weights.codes, weights.zero_point];
    let sums = node.add(IntegerProduct(None), &operands)?;
    let floats = node.add(Cast(DType::F32), &[sums])?;
    let result = node.add(Mul, &[floats, scale])?;
    node.optional_input(bias).map_or(Ok(result), |bias| node.add(Add, &[result, bias]))
}
