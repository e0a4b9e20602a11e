//! Imports dynamic int8: an input is quantized by its own range, and multiplied in integers.

use super::builder::Builder;
use super::volume;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Cast, Mul};
use crate::ops::layers::{Conv, IntegerProduct};
use crate::ops::quantize::{DynamicRange, QuantizeLinear};
use crate::ops::shape::Transpose;
use crate::tensor::DType;

pub(super) fn quantize(node: &mut Builder) -> Result<Value> {
    let outputs = quantized(node)?;
    node.outputs(&outputs)
}

pub(super) fn matmul(node: &mut Builder) -> Result<Value> {
    let inputs = [node.input(0)?, node.input_or_absent(2), node.input(1)?, node.input_or_absent(3)];
    node.add(IntegerProduct(None), &inputs)
}

pub(super) fn conv(node: &mut Builder) -> Result<Value> {
    ensure!(!volume::is_3d(node)?, Unsupported, "the kernel is 3-D, but must be 1-D or 2-D");
    // The weights' own shape is what counts.
    node.ignore(&["kernel_shape"]);
    let conv = Conv { window: node.window()?, groups: node.size("group")?.unwrap_or(1) };
    let weights = node.add(Transpose::CHANNELS_LAST, &[node.input(1)?])?;
    node.with_channels_last(|node| {
        let inputs = [node.input(0)?, node.input_or_absent(2), weights, node.input_or_absent(3)];
        node.add(IntegerProduct(Some(conv)), &inputs)
    })
}

/// ONNX Runtime's optimizer joins the quantizer, the product and what follows into this.
pub(super) fn quantize_and_matmul(node: &mut Builder) -> Result<Value> {
    let (input, weights) =
        (quantized(node)?, [node.input(1)?, node.input(2)?, node.input_or_absent(3)]);
    scaled_product(node, input, weights, 4)
}

/// The same without the quantizer, which several products share.
pub(super) fn matmul_to_float(node: &mut Builder) -> Result<Value> {
    let input = [node.input(0)?, node.input(2)?, node.input_or_absent(4)];
    let weights = [node.input(1)?, node.input(3)?, node.input_or_absent(5)];
    scaled_product(node, input, weights, 6)
}

/// The first input's codes, scale and zero point.
fn quantized(node: &mut Builder) -> Result<[Value; 3]> {
    let x = node.input(0)?;
    let range = node.add_several(DynamicRange, &[x], 2)?;
    Ok([node.add(QuantizeLinear, &[x, range[0], range[1]])?, range[0], range[1]])
}

/// Each operand is its codes, scale and zero point. Any bias is the input at `bias`.
fn scaled_product(
    node: &mut Builder,
    input: [Value; 3],
    weights: [Value; 3],
    bias: usize,
) -> Result<Value> {
    let scale = node.add(Mul, &[input[1], weights[1]])?;
    let sums = node.add(IntegerProduct(None), &[input[0], input[2], weights[0], weights[2]])?;
    let floats = node.add(Cast(DType::F32), &[sums])?;
    let result = node.add(Mul, &[floats, scale])?;
    node.optional_input(bias).map_or(Ok(result), |bias| node.add(Add, &[result, bias]))
}
