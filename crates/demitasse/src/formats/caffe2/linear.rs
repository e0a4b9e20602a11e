//! Convolutions and matrix products. A bias becomes a node of its own, which the passes fold back
//! in with whatever else follows the layer.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Relu};
use crate::ops::layers::{Conv, MatMul, OverlapAdd, Window};
use crate::ops::lowbit::QConvOperator;
use crate::ops::shape::{Flatten, ReshapeBy, ShapeOf, Transpose};
use crate::ops::{List, exactly, resolve_axis};
use crate::tensor::Shape;

pub(super) fn conv(node: &mut Builder) -> Result<Value> {
    let weights = filters(node)?;
    let conv = Conv { window: node.window()?, groups: node.size("group")?.unwrap_or(1) };
    let weights = with_stated_kernel(node, weights, conv.window.clone())?;
    let has_relu = has_fused_relu(node, &conv.window)?;
    node.in_either_order(|node| {
        let x = node.cropped_image(&conv.window, Some(weights))?;
        let sums = node.add(conv, &[x, weights])?;
        let y = node
            .optional_input(2)
            .map_or(Ok(sums), |bias| add_bias(node, sums, bias, weights, first_size))?;
        if has_relu { node.add(Relu, &[y]) } else { Ok(y) }
    })
}

/// The weights are `[channels, filters / group, kernel..]`, or in NHWC have the filters last.
pub(super) fn conv_transpose(node: &mut Builder) -> Result<Value> {
    let groups = node.size("group")?.unwrap_or(1);
    let (window, output_padding) = node.transposed_window()?;
    let overlap_add = OverlapAdd { window, groups, output_padding, output_sizes: Shape::new() };
    let weights = filters(node)?;
    let weights = with_stated_kernel(node, weights, overlap_add.window.clone())?;
    let weights = node.add(Transpose::CHANNELS_FIRST, &[weights])?;
    let by_tap = node.filter_for_each_tap(weights, groups, false)?;
    let kernel = node.add(ShapeOf { start: 2, ..ShapeOf::WHOLE }, &[weights])?;
    node.in_either_order(|node| {
        let pointwise = Conv { window: Window::default(), groups };
        let patches = node.add(pointwise, &[node.input(0)?, by_tap])?;
        let sums = node.add(overlap_add, &[patches, kernel])?;
        let count = move |weights: &[usize]| {
            weights.get(1).map_or(0, |filters| filters.saturating_mul(groups))
        };
        node.optional_input(2).map_or(Ok(sums), |bias| add_bias(node, sums, bias, weights, count))
    })
}

/// Checks `weights`, which have their channels last, against the kernel that the node states.
fn with_stated_kernel(node: &mut Builder, weights: Value, window: Window) -> Result<Value> {
    let stated = node.kernel()?;
    let has_stated_kernel = ReshapeBy::check(move |weights| {
        let [_, kernel @ .., _] = weights[0].shape else { return Ok(()) };
        let agrees = stated.is_empty() || kernel == window.fit(&stated, weights[0].shape, 1);
        ensure!(agrees, Value, "the kernel is {stated:?}, but that of the weights is {kernel:?}");
        Ok(())
    });
    node.add(has_stated_kernel, &[weights])
}

/// Only the NNPACK engine reads `activation`, and it leaves some convolutions to the default one.
fn has_fused_relu(node: &mut Builder, window: &Window) -> Result<bool> {
    let activation = node.string("activation")?.unwrap_or("identity");
    let (kernel, pads) = (node.kernel()?, window.padding.stated());
    let is_nnpack = node.engines().any(|engine| engine == b"NNPACK")
        && node.kind() == "Conv"
        && !node.has_channels_last()?
        && pads.iter().zip(kernel.iter().cycle()).all(|(pad, kernel)| pad < kernel);
    match activation {
        "identity" => {}
        "Relu" if is_nnpack => return Ok(true),
        _ if is_nnpack => {
            bail!(Unsupported, "activation is {activation:?}, but must be identity or Relu")
        }
        _ => node.warn(&format!(
            "has the activation {activation:?}, which is ignored, as in Caffe2: it applies only to \
             a Conv with engine NNPACK, order NCHW and pads that are smaller than the kernel"
        )),
    }
    Ok(false)
}

pub(super) fn qconv(node: &mut Builder) -> Result<Value> {
    // The weights' shape is what counts.
    node.ignore_window();
    let weights = filters(node)?;
    let window = node.window_without_legacy_padding()?;
    let op = QConvOperator::new(Conv { window, groups: node.size("group")?.unwrap_or(1) });
    node.in_either_order(|node| {
        let inputs = [node.input(0)?, weights].into_iter().chain(node.optional_input(2));
        node.add(op, &inputs.collect::<List<Value>>())
    })
}

/// A convolution's weights, with their channels last.
fn filters(node: &mut Builder) -> Result<Value> {
    let is_global = node.flag("global_pooling")?.unwrap_or(false);
    ensure!(!is_global, Unsupported, "global_pooling is set, but must be 0 for a convolution");
    // Only the gradient needs to be told.
    node.ignore(&["no_bias"]);
    let weights = node.input(1)?;
    if node.has_channels_last()? {
        Ok(weights)
    } else {
        node.add(Transpose::CHANNELS_LAST, &[weights])
    }
}

fn first_size(shape: &[usize]) -> usize {
    shape.first().copied().unwrap_or(1)
}

/// `sums` has the filters along its last axis, and `count` finds their number from the weights' shape.
fn add_bias(
    node: &mut Builder,
    sums: Value,
    bias: Value,
    weights: Value,
    count: impl Fn(&[usize]) -> usize + Send + Sync + 'static,
) -> Result<Value> {
    let as_vector = ReshapeBy::new(move |inputs| {
        let [bias, weights] = exactly(inputs)?;
        let filters = count(weights.shape);
        ensure!(
            bias.len() == filters,
            Value,
            "the bias has shape {:?}, but there are {filters} filters",
            bias.shape
        );
        Ok(Shape::from_elem(filters, 1))
    });
    let bias = node.add(as_vector, &[bias, weights])?;
    node.add(Add, &[sums, bias])
}

pub(super) fn fully_connected(node: &mut Builder) -> Result<Value> {
    let axis = node.int("axis")?.unwrap_or(1);
    let join_later_axes = ReshapeBy::new(move |x| {
        let (outer, inner) = x[0].shape.split_at(resolve_axis(axis, x[0].rank())?);
        Ok(outer.iter().copied().chain([inner.iter().product()]).collect())
    });
    let x = node.add(join_later_axes, &[node.input(0)?])?;
    let weights =
        node.add(Flatten { axis: node.int("axis_w")?.unwrap_or(1) }, &[node.input(1)?])?;
    let columns = node.add(Transpose::Reverse, &[weights])?;
    let sums = node.add(MatMul, &[x, columns])?;
    add_bias(node, sums, node.input(2)?, weights, first_size)
}

pub(super) fn matmul(node: &mut Builder) -> Result<Value> {
    let mut matrix = |index, axis, flag| {
        let matrix =
            node.add(Flatten { axis: node.int(axis)?.unwrap_or(1) }, &[node.input(index)?])?;
        transposed_if(node, flag, matrix)
    };
    let operands = [matrix(0, "axis_a", "trans_a")?, matrix(1, "axis_b", "trans_b")?];
    let product = node.add(MatMul, &operands)?;
    // A gradient also gets the operand that it belongs to, and takes its shape.
    let Some(like) = node.optional_input(2) else { return Ok(product) };
    let reshape = ReshapeBy::new(|inputs| {
        let [product, like] = exactly(inputs)?;
        ensure!(
            product.len() == like.len(),
            Value,
            "input 2 has shape {:?}, but must have as many elements as the product, {:?}",
            like.shape,
            product.shape
        );
        Ok(like.shape.into())
    });
    node.add(reshape, &[product, like])
}

pub(super) fn batch_matmul(node: &mut Builder) -> Result<Value> {
    let a = transposed_if(node, "trans_a", node.input(0)?)?;
    let b = transposed_if(node, "trans_b", node.input(1)?)?;
    let product = node.add(MatMul, &[a, b])?;
    let broadcasts = node.flag("broadcast")?.unwrap_or(false);
    let finish = ReshapeBy::new(move |inputs| {
        let [product, a, b] = exactly(inputs)?;
        if let ([a @ .., _, _], [b @ .., _, _]) = (a.shape, b.shape) {
            let without_leading_ones = |axes: &[usize]| {
                Shape::from_iter(axes.iter().copied().skip_while(|&size| size == 1))
            };
            ensure!(
                broadcasts || without_leading_ones(a) == without_leading_ones(b),
                Value,
                "the batch axes are {a:?} and {b:?}, but must be equal unless broadcast is 1"
            );
        }
        // The product of two vectors has an axis.
        Ok(if product.rank() == 0 { &[1] } else { product.shape }.into())
    });
    node.add(finish, &[product, a, b])
}

fn transposed_if(node: &mut Builder, flag: &str, matrices: Value) -> Result<Value> {
    match node.flag(flag)? {
        Some(true) => {
            node.add(Transpose::MoveExceptAtRank { rank: 1, from: -1, to: -2 }, &[matrices])
        }
        _ => Ok(matrices),
    }
}
