//! Imports ONNX Runtime's other fused operators, as the operators that they join.

use super::builder::Builder;
use super::linear::scaled;
use crate::error::{Result, bail};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Cast, Comparison, Swish};
use crate::ops::layers::{Conv, MatMul, Window};
use crate::ops::normalize::LayerNorm;
use crate::ops::quantize::DequantizeLinear;
use crate::ops::reduce::{Reduce, Reduction};
use crate::ops::shape::{
    AlongAxis, Concat, Expand, Gather, MeasureBy, Range, ReshapeBy, ShapeOf, Slice, Transpose,
};
use crate::tensor::{DType, Shape, Tensor};

pub(super) fn matmul(node: &mut Builder) -> Result<Value> {
    let mut operands = [node.input(0)?, node.input(1)?];
    for (operand, [batch, matrix]) in
        operands.iter_mut().zip([["transBatchA", "transA"], ["transBatchB", "transB"]])
    {
        if node.flag(batch)? == Some(true) {
            *operand = node.add(Transpose::Move { from: 0, to: -2 }, &[*operand])?;
        }
        if node.flag(matrix)? == Some(true) {
            *operand =
                node.add(Transpose::MoveExceptAtRank { rank: 1, from: -1, to: -2 }, &[*operand])?;
        }
    }
    let product = node.add(MatMul, &operands)?;
    scaled(node, product, "alpha")
}

pub(super) fn embed_layer_normalization(node: &mut Builder) -> Result<Value> {
    // It only says whether the second output is wanted.
    node.ignore(&["mask_index_type"]);
    embed(node, node.optional_input(8))
}

/// Its three tables, its scale and its bias are bytes.
pub(super) fn quantized_embed_layer_normalization(node: &mut Builder) -> Result<Value> {
    for index in 2..7 {
        let [codes, scale, zero_point] = [0, 6, 11].map(|later| node.input(index + later));
        if let Ok(codes) = codes {
            let floats = node.add(DequantizeLinear, &[codes, scale?, zero_point?])?;
            node.replace_input(index, floats);
        }
    }
    embed(node, None)
}

/// The norm of the sum of each token's rows, then each sequence's length, and that sum.
fn embed(node: &mut Builder, positions: Option<Value>) -> Result<Value> {
    let ids = node.input(0)?;
    let size = |axis: usize| {
        MeasureBy::new(move |ids| {
            Ok(Tensor::vector(vec![ids[0].dims::<2>("input_ids")?[axis] as i64]))
        })
    };
    let (batch, tokens) = (node.add(size(0), &[ids])?, node.add(size(1), &[ids])?);
    let [zero, one] = [0i64, 1].map(|number| node.constant(Tensor::scalar(number)));
    let positions = positions.map_or_else(|| node.add(Range, &[zero, tokens, one]), Ok)?;
    let mut lookups = vec![[node.input(3)?, positions]];
    if node.optional_input(1).or(node.optional_input(4)).is_some() {
        lookups.push([node.input(4)?, node.input(1)?]);
    }
    let mut sum = node.add(Gather { axis: 0 }, &[node.input(2)?, ids])?;
    for lookup in lookups {
        let rows = node.add(Gather { axis: 0 }, &lookup)?;
        sum = node.add(Add, &[sum, rows])?;
    }
    let norm = LayerNorm { axis: -1, epsilon: node.float("epsilon")?.unwrap_or(1e-12) };
    let result = node.add_several(norm, &[sum, node.input(5)?, node.input(6)?], 3)?[0];
    let lengths = match node.optional_input(7) {
        Some(mask) => {
            let (flag, axes) =
                (node.constant(Tensor::scalar(1i32)), node.constant(Tensor::vector(vec![1i64])));
            let is_token = node.add(Comparison::Equal, &[mask, flag])?;
            let counted = node.add(Cast(DType::I32), &[is_token])?;
            let total =
                Reduce { reduction: Reduction::Sum, keeps_axes: false, defaults_to_all: false };
            node.add(total, &[counted, axes])?
        }
        None => {
            let none = node.constant(Tensor::scalar(0i32));
            node.add(Expand, &[none, batch])?
        }
    };
    node.outputs(&[result, lengths, sum])
}

/// A depthwise convolution of the state and the input after it. The new state is the end of those.
pub(super) fn causal_conv(node: &mut Builder) -> Result<Value> {
    let defaults = [
        ("ndim", 1),
        ("state_window", 0),
        ("state_length", 0),
        ("state_update_capacity", 0),
        ("state_channels_last", -1),
        ("input_channel_offset", 0),
        ("input_channels", 0),
    ];
    defaults.into_iter().try_for_each(|(name, default)| node.require_default(name, default))?;
    let activates =
        node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let (dilation, is_channels_last) =
        (node.size("dilation")?.unwrap_or(1), node.flag("channels_last")? == Some(true));
    let moved = |node: &mut Builder, x, transpose| {
        if is_channels_last { Ok(x) } else { node.add(transpose, &[x]) }
    };
    let weights = node.input(1)?;
    let declared = || {
        *node.graph.inputs.iter().find(|input| input.value == weights)?.shape.as_ref()?.first()?
    };
    let known = node.graph.type_of(weights).and_then(|known| known.shape.first().copied());
    let Some(groups) = known.or_else(declared) else {
        bail!(Unsupported, "the number of channels must be fixed by the shape of the weights");
    };
    let x = moved(node, node.input(0)?, Transpose::CHANNELS_LAST)?;
    let state_shape = MeasureBy::new(move |inputs| {
        let ([batch, _, channels], [_, _, taps]) =
            (inputs[0].dims("the input")?, inputs[1].dims("the tensor of weights")?);
        let sizes = [batch, taps.saturating_sub(1).saturating_mul(dilation), channels];
        Ok(Tensor::vector(sizes.map(|size| size.try_into().unwrap_or(i64::MAX)).into()))
    });
    let state_shape = node.add(state_shape, &[x, weights])?;
    let state = match node.optional_input(3) {
        Some(state) => {
            let state = moved(node, state, Transpose::CHANNELS_LAST)?;
            let fits = ReshapeBy::check(|inputs| {
                let shape: Shape =
                    inputs[1].values()?.values::<i64>().iter().map(|&size| size as usize).collect();
                inputs[0].require("the state, with its channels last,", DType::F32, &shape)
            });
            node.add(fits, &[state, state_shape])?
        }
        None => {
            let zero = node.constant(Tensor::scalar(0f32));
            node.add(Expand, &[zero, state_shape])?
        }
    };
    let whole = node.add(Concat { axis: 1 }, &[state, x])?;
    let window = Window { dilations: Shape::from_elem(dilation, 1), ..Window::default() };
    let filters = node.add(Transpose::CHANNELS_LAST, &[weights])?;
    let mut result = node.add(Conv { window, groups }, &[whole, filters])?;
    if let Some(bias) = node.optional_input(2) {
        let bias = node.add(AlongAxis { axis: -1 }, &[bias, result])?;
        result = node.add(Add, &[result, bias])?;
    }
    if activates {
        result = node.add(Swish, &[result])?;
    }
    let start = node.add(ShapeOf { start: 1, end: 2 }, &[x])?;
    let [end, axes, steps] =
        [i64::MAX, 1, 1].map(|number| node.constant(Tensor::vector(vec![number])));
    let state = node.add(Slice, &[whole, start, end, axes, steps])?;
    let outputs = [
        moved(node, result, Transpose::CHANNELS_FIRST)?,
        moved(node, state, Transpose::CHANNELS_FIRST)?,
    ];
    node.outputs(&outputs)
}
