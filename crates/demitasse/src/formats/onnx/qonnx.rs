//! Imports the quantizers of QONNX.

use super::builder::Builder;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Cast, Floor, Mul, Round};
use crate::ops::layers::{AveragePool, Window};
use crate::ops::quantize::{
    BipolarQuant, CodeRange, FloatQuant, MultiThreshold, Overflow, Quant, RoundUpToFloat32,
    Rounding, Trunc, TruncToScale, check_bits, is_wide,
};
use crate::ops::shape::Transpose;
use crate::ops::{Kind, List, evaluate_one};
use crate::tensor::{DType, Shape, Tensor};

/// The first is Quant's default.
pub(super) const ROUNDING_MODES: [(&str, Rounding); 11] = [
    ("ROUND", Rounding::HalfEven),
    ("HALF_EVEN", Rounding::HalfEven),
    ("HALF_UP", Rounding::HalfAwayFromZero),
    ("HALF_DOWN", Rounding::HalfTowardZero),
    ("CEIL", Rounding::Ceil),
    ("FLOOR", Rounding::Floor),
    ("UP", Rounding::AwayFromZero),
    ("DOWN", Rounding::TowardZero),
    ("ROUND_TO_ZERO", Rounding::TowardZero),
    ("DPU", Rounding::Dpu),
    // Brevitas draws random numbers only in training.
    ("STOCHASTIC_ROUND", Rounding::HalfEven),
];

pub(super) fn quant(node: &mut Builder) -> Result<Value> {
    let quant = Quant { range: code_range(node)?, rounding: rounding(node, Rounding::HalfEven)? };
    if bit_width(node, 3)? == Some(1.0) && quant.range.is_signed {
        warn_if_after_relu(node)?;
    }
    let operands = operands(node, &[0, 1, 2], &[3])?;
    node.add(quant, &operands)
}

pub(super) fn bipolar_quant(node: &mut Builder) -> Result<Value> {
    warn_if_after_relu(node)?;
    let operands = operands(node, &[0, 1], &[])?;
    node.add(BipolarQuant, &operands)
}

/// The number of inputs tells the two versions apart, since files may not import the domain.
pub(super) fn trunc(node: &mut Builder) -> Result<Value> {
    let rounding = rounding(node, Rounding::Floor)?;
    if node.input_count() < 6 {
        bit_width(node, 3)?;
        bit_width(node, 4)?;
        let operands = operands(node, &[0, 1, 2], &[3, 4])?;
        return node.add(Trunc { rounding }, &operands);
    }
    bit_width(node, 5)?;
    let operands = operands(node, &[0, 1, 2, 4], &[5])?;
    node.add(TruncToScale { range: code_range(node)?, rounding }, &operands)
}

pub(super) fn float_quant(node: &mut Builder) -> Result<Value> {
    // These describe the format to hardware compilers, and take no part in the arithmetic.
    node.ignore(&["has_subnormal", "signed"]);
    let overflow = match (node.flag("saturation")?, node.flag("has_inf")?, node.flag("has_nan")?) {
        (None | Some(true), _, _) => Overflow::Saturate,
        (_, Some(true), _) => Overflow::Infinity,
        (_, _, Some(true)) => Overflow::Nan,
        _ => bail!(Value, "saturation is 0, so has_inf or has_nan must be 1"),
    };
    let operands = operands(node, &[0, 1], &[2, 3, 4, 5])?;
    node.add(FloatQuant { rounding: rounding(node, Rounding::HalfEven)?, overflow }, &operands)
}

pub(super) fn multi_threshold(node: &mut Builder) -> Result<Value> {
    node.ignore(&["out_dtype"]);
    let count = MultiThreshold {
        out_scale: node.float("out_scale")?.unwrap_or(1.0),
        out_bias: node.float("out_bias")?.unwrap_or(0.0),
    };
    let (x, mut thresholds) = (float_input(node, 0)?, node.input(1)?);
    if node.graph.type_of(node.input(0)?).is_some_and(|known| is_wide(known.dtype)) {
        // The data has been rounded, and a value that was on a threshold must stay on it.
        thresholds = float_input(node, 1)?;
    } else if node.graph.type_of(thresholds).is_none_or(|known| known.dtype != DType::F32) {
        thresholds = node.add(RoundUpToFloat32, &[thresholds])?;
    }
    let table = node.graph.type_of(thresholds);
    let has_one_row = table.is_some_and(|table| table.shape.first() == Some(&1));
    let layout = node.string("data_layout")?.unwrap_or("");
    let axis = layout.find('C').unwrap_or(1) as i64;
    if has_one_row || (axis != 1 && layout.ends_with('C')) {
        return node.add(count, &[x, thresholds]);
    }
    let moving = |from, to| match layout {
        // By default, a tensor of rank 3 already has its channels last.
        "" => Transpose::MoveExceptAtRank { rank: 3, from, to },
        _ => Transpose::Move { from, to },
    };
    let x = node.add(moving(axis, -1), &[x])?;
    let y = node.add(count, &[x, thresholds])?;
    node.add(moving(-1, axis), &[y])
}

/// Sums each window of whole numbers, and drops low bits until any such sum fits in `obits`.
pub(super) fn quant_avg_pool(node: &mut Builder) -> Result<Value> {
    node.ignore(&["signed"]);
    let size = |name, most: usize| {
        let size = node.required(name, Builder::size)?;
        let rule = (1..=most).contains(&size);
        ensure!(rule, Value, "attribute {name:?} is {size}, but must be from 1 to {most}");
        Ok(size)
    };
    let (side, stride) = (size("kernel", 1 << 12)?, size("stride", 1 << 12)?);
    let (in_bits, out_bits) = (size("ibits", 32)?, size("obits", 32)?);
    let area = side * side;
    let largest_sum = ((1u64 << in_bits) - 1) * area as u64;
    let shift = (largest_sum.ilog2() + 1).saturating_sub(out_bits as u32);

    let pool = |node: &mut Builder| {
        let window = Window { strides: Shape::from_elem(stride, 2), ..Window::default() };
        let kernel = Shape::from_elem(side, 2);
        let mean = node.apply(AveragePool {
            kernel,
            window,
            counts_padding: false,
            counts_overhang: false,
        })?;
        let area = node.constant(Tensor::scalar(area as f32));
        let sum = node.add(Mul, &[mean, area])?;
        let whole = node.add(Round, &[sum])?;
        let shrink = node.constant(Tensor::scalar(((1u64 << shift) as f32).recip()));
        let shifted = node.add(Mul, &[whole, shrink])?;
        node.add(Floor, &[shifted])
    };
    let is_channels_first = node.choice("data_layout", &[("NCHW", true), ("NHWC", false)])?;
    if is_channels_first { node.with_channels_last(pool) } else { pool(node) }
}

pub(super) fn debug_marker(node: &mut Builder) -> Result<Value> {
    node.ignore(&["export_debug_name"]);
    node.input(0)
}

fn code_range(node: &Builder) -> Result<CodeRange> {
    Ok(CodeRange {
        is_signed: node.flag("signed")?.unwrap_or(true),
        is_narrow: node.flag("narrow")?.unwrap_or(false),
    })
}

fn rounding(node: &Builder, default: Rounding) -> Result<Rounding> {
    match node.string("rounding_mode")? {
        Some(_) => node.choice("rounding_mode", &ROUNDING_MODES),
        None => Ok(default),
    }
}

/// An input as float32. Some exporters store bit widths as integers.
pub(super) fn float_input(node: &mut Builder, index: usize) -> Result<Value> {
    let input = node.input(index)?;
    let is_float32 = node.graph.type_of(input).map(|known| known.dtype == DType::F32);
    // The data's type is often unknown here, and a needless cast of it would not fold away.
    if is_float32.unwrap_or(index == 0) { Ok(input) } else { node.add(Cast(DType::F32), &[input]) }
}

/// The inputs that a quantizer computes with, which keep a type that is wider than float32, and
/// then those that describe its format.
fn operands(node: &mut Builder, numbers: &[usize], format: &[usize]) -> Result<List<Value>> {
    let operand = |index: &usize| {
        let input = node.input(*index)?;
        let may_be_wide = node.graph.type_of(input).is_none_or(|known| is_wide(known.dtype));
        if may_be_wide && numbers.contains(index) { Ok(input) } else { float_input(node, *index) }
    };
    numbers.iter().chain(format).map(operand).collect()
}

/// The largest bit width in an input, if it is a constant. A senseless one is refused before any run.
pub(super) fn bit_width(node: &Builder, index: usize) -> Result<Option<f32>> {
    let Some(stored) = node.graph.constant(node.input(index)?) else {
        return Ok(None);
    };
    let bits = evaluate_one(
        Context::current()?.with_memory(node.graph.memory),
        &Cast(DType::F32),
        &[stored.view()],
    )?;
    check_bits("the bit width", bits.view())?;
    Ok(bits.as_slice()?.iter().copied().reduce(f32::max))
}

fn warn_if_after_relu(node: &mut Builder) -> Result<()> {
    if let (Kind::Relu, _) = node.graph.source(node.input(0)?) {
        node.graph.warnings.push(format!(
            "{} takes the sign of a Relu's output, which is never negative, so it gives the same \
             result for every input; Brevitas exports a 1-bit QuantReLU in this broken form",
            node.origin
        ));
    }
    Ok(())
}
