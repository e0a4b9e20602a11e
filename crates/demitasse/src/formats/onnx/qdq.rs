//! Imports ONNX's own quantizers, QuantizeLinear and DequantizeLinear.

use std::num::NonZeroUsize;

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::elementwise::Clip;
use crate::ops::quantize::{DequantizeLinear, QuantizeLinear, RepeatOverBlocks};
use crate::ops::shape::AlongAxis;
use crate::tensor::{DType, Tensor};

pub(super) fn quantize_linear(node: &mut Builder) -> Result<Value> {
    // This concerns only the 8-bit floats.
    node.ignore(&["saturate"]);
    require_float32(node, "precision")?;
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
    let operands = linear_operands(node, DType::I32)?;
    node.add(DequantizeLinear, &operands)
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
    ensure!(dtype == DType::F32, Unsupported, "attribute {name:?} is {dtype}, but must be float32");
    Ok(())
}
