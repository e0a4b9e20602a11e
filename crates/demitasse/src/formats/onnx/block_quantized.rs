//! Imports ONNX Runtime's operators whose weights are packed codes with a scale for each block.

use std::num::NonZeroUsize;

use super::block_formats::{BlockShape, BlockTable, Bnb4, NBits};
use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::Add;
use crate::ops::layers::{Linear, ROUNDING_SPAN};
use crate::ops::quant::Unpack;
use crate::ops::quantize::{DequantizeLinear, RepeatOverBlocks};
use crate::ops::resolve_axis;
use crate::ops::shape::{Gather, ReshapeBy};
use crate::tensor::{DType, Tensor};

/// The codebooks of bitsandbytes (Dettmers et al., 2023), by `quant_type`: 4-bit floats, and quantiles
/// of the normal distribution.
static CODEBOOKS: [[f32; 16]; 2] = [
    [
        0.0,
        1.0 / 192.0,
        2.0 / 3.0,
        1.0,
        1.0 / 3.0,
        0.5,
        1.0 / 6.0,
        0.25,
        -0.0,
        -1.0 / 192.0,
        -2.0 / 3.0,
        -1.0,
        -1.0 / 3.0,
        -0.5,
        -1.0 / 6.0,
        -0.25,
    ],
    [
        -1.0,
        -0.6961928,
        -0.52507305,
        -0.3949175,
        -0.28444138,
        -0.18477343,
        -0.091050036,
        0.0,
        0.0795803,
        0.1609302,
        0.2461123,
        0.33791524,
        0.44070983,
        0.562617,
        0.72295684,
        1.0,
    ],
];

pub(super) fn matmul_nbits(node: &mut Builder) -> Result<Value> {
    node.require_default("weight_prepacked", 0)?;
    let shape = matrix_shape(node, bits(node)?)?;
    let level = node.int("accuracy_level")?.unwrap_or(0);
    ensure!((0..=4).contains(&level), Value, "accuracy_level is {level}, but must be from 0 to 4");
    let tensors =
        [node.input(1)?, node.input(2)?, node.input_or_absent(3), node.input_or_absent(4)];
    let weights = node.add(Unpack(Box::new(NBits(shape))), &tensors)?;
    let sums = node
        .add(Linear { span: (level == 4).then_some(ROUNDING_SPAN) }, &[node.input(0)?, weights])?;
    let Some(bias) = node.optional_input(5) else { return Ok(sums) };
    let check = ReshapeBy::check(move |bias| {
        let (given, rows) = (bias[0].shape, shape.rows);
        ensure!(given == [rows], Value, "the bias has shape {given:?}, but must have [{rows}]");
        Ok(())
    });
    let bias = node.add(check, &[bias])?;
    node.add(Add, &[sums, bias])
}

pub(super) fn matmul_bnb4(node: &mut Builder) -> Result<Value> {
    node.ignore(&["training_mode"]);
    node.require_default("transB", 1)?;
    let kind = node.required("quant_type", Builder::size)?;
    let Some(codebook) = CODEBOOKS.get(kind) else {
        bail!(Value, "quant_type is {kind}, but must be 0 for FP4 or 1 for NF4");
    };
    let format = Bnb4(matrix_shape(node, 4)?, codebook);
    let weights = node.add(Unpack(Box::new(format)), &[node.input(1)?, node.input(2)?])?;
    node.add(Linear { span: None }, &[node.input(0)?, weights])
}

pub(super) fn gather_block_quantized(node: &mut Builder) -> Result<Value> {
    let (gather_axis, axis) =
        (node.int("gather_axis")?.unwrap_or(0), node.int("quantize_axis")?.unwrap_or(1));
    let (bits, block) = (bits(node)?, block_size(node.size("block_size")?.unwrap_or(128))?);
    let (codes, indices, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    if node.narrow.is_some() {
        let zero_points = node.optional_input(3);
        let mut repeated =
            |parameter| node.add(RepeatOverBlocks { axis, block }, &[parameter, codes]);
        let (scales, zero_points) = (repeated(scales)?, zero_points.map(repeated).transpose()?);
        let zero_points = zero_points.unwrap_or_else(|| node.constant(Tensor::scalar(0i32)));
        let table = node.add(DequantizeLinear, &[codes, scales, zero_points])?;
        return node.add(Gather { axis: gather_axis }, &[table, indices]);
    }
    let check = ReshapeBy::check(move |codes| {
        let rank = codes[0].rank();
        codes[0].require_dtype("a table that is not int4 or uint4", &[DType::U8])?;
        ensure!(
            resolve_axis(gather_axis, rank)? == 0 && resolve_axis(axis, rank)? == rank - 1,
            Value,
            "gather_axis is {gather_axis} and quantize_axis is {axis}, but for a table of bytes they must be the first and the last"
        );
        Ok(())
    });
    let tensors = [node.add(check, &[codes])?, scales, node.input_or_absent(3)];
    let table = node.add(Unpack(Box::new(BlockTable { bits, block: block.get() })), &tensors)?;
    node.add(Gather { axis: 0 }, &[table, indices])
}

fn matrix_shape(node: &Builder, bits: usize) -> Result<BlockShape> {
    let block = block_size(node.required("block_size", Builder::size)?)?.get();
    Ok(BlockShape {
        rows: node.required("N", Builder::size)?,
        columns: node.required("K", Builder::size)?,
        bits,
        block,
    })
}

fn bits(node: &Builder) -> Result<usize> {
    let bits = node.size("bits")?.unwrap_or(4);
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "bits is {bits}, but must be 2, 4 or 8");
    Ok(bits)
}

fn block_size(size: usize) -> Result<NonZeroUsize> {
    match NonZeroUsize::new(size) {
        Some(block) if size >= 16 && size.is_power_of_two() => Ok(block),
        _ => bail!(Value, "block_size is {size}, but must be a power of two from 16"),
    }
}
