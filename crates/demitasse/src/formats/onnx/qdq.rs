//! Imports ONNX's own quantizers, QuantizeLinear and DequantizeLinear.

use std::num::NonZeroUsize;

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Clip, Div, Mul, RoundTo, SmallFloat, Sub};
use crate::ops::quantize::{DequantizeLinear, QuantizeLinear, RepeatOverBlocks};
use crate::ops::shape::AlongAxis;
use crate::tensor::{DType, Tensor};

pub(super) fn quantize_linear(node: &mut Builder) -> Result<Value> {
    require_float32(node, "precision")?;
    let saturates = node.flag("saturate")?.unwrap_or(true);
    if let Some(format) = node.small_output().filter(|format| format.is_float8()) {
        return quantize_to_float8(node, RoundTo { format, saturates });
    }
    let declared = match node.narrow {
        Some(narrow) => node.int("output_dtype").map(|_| Some(narrow.dtype))?,
        None => optional_dtype(node, "output_dtype")?,
    };
    let given = node.optional_input(2).and_then(|zero_point| node.graph.type_of(zero_point));
    if let (Some(declared), Some(given)) = (declared, given.map(|given| given.dtype)) {
        ensure!(declared == given, Type, "the zero point is {given}, but must be {declared}");
    }
    let operands = linear_operands(node, declared.unwrap_or(DType::U8))?;
    let codes = node.add(QuantizeLinear, &operands)?;
    let Some(narrow) = node.narrow else { return Ok(codes) };
    let [least, greatest] = narrow.bounds().map(|bound| node.constant(bound));
    node.add(Clip, &[codes, least, greatest])
}

pub(super) fn dequantize_linear(node: &mut Builder) -> Result<Value> {
    require_float32(node, "output_dtype")?;
    if let Some(format) = node.small_input(0).filter(|format| format.is_float8()) {
        let [codes, scale, zero_point] = float8_operands(node, format)?;
        let centred = node.add(Sub, &[codes, zero_point])?;
        return node.add(Mul, &[centred, scale]);
    }
    let operands = linear_operands(node, DType::I32)?;
    node.add(DequantizeLinear, &operands)
}

fn quantize_to_float8(node: &mut Builder, round: RoundTo) -> Result<Value> {
    node.ignore(&["output_dtype"]);
    let [x, scale, zero_point] = float8_operands(node, round.format)?;
    let scaled = node.add(Div, &[x, scale])?;
    let shifted = node.add(Add, &[scaled, zero_point])?;
    node.add(round, &[shifted])
}

/// Codes of 8-bit floats, and their zero points, are held as the float32 numbers that they are.
fn float8_operands(node: &mut Builder, format: SmallFloat) -> Result<[Value; 3]> {
    let agrees = node.optional_input(2).is_none() || node.small_input(2) == Some(format);
    ensure!(agrees, Type, "the codes are {format}, so the zero point must be {format} too");
    linear_operands(node, DType::F32)
}

/// The input, the scale and the zero point, which is a zero of type `default` if it is left out.
fn linear_operands(node: &mut Builder, default: DType) -> Result<[Value; 3]> {
    let block = node.size("block_size")?.and_then(NonZeroUsize::new);
    let axis = node.int("axis")?.unwrap_or(1);
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let zero_point = node.input_or(2, Tensor::zeros(default, &[])?);
    let mut along_axis = |parameter| match (node.graph.type_of(parameter), block) {
        (Some(known), _) if known.shape.is_empty() => Ok(parameter),
        (_, Some(block)) => node.add(RepeatOverBlocks { axis, block }, &[parameter, x]),
        (_, None) => node.add(AlongAxis { axis }, &[parameter, x]),
    };
    Ok([x, along_axis(scale)?, along_axis(zero_point)?])
}

/// An attribute that names a type, or holds 0 for none.
fn optional_dtype(node: &Builder, name: &str) -> Result<Option<DType>> {
    if node.int(name)? == Some(0) { Ok(None) } else { node.dtype(name) }
}

fn require_float32(node: &Builder, name: &str) -> Result<()> {
    let dtype = optional_dtype(node, name)?.unwrap_or(DType::F32);
    ensure!(
        dtype == DType::F32,
        Unsupported,
        "attribute {name:?} is {dtype}, but must be a float of at most 32 bits"
    );
    Ok(())
}
