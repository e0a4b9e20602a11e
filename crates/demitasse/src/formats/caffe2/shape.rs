//! Imports the operators that move elements without reading them.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::shape::{
    Concat, MeasureBy, OuterGather, Reshape, ReshapeBy, Split, Squeeze, Transpose, Unsqueeze,
    integers,
};
use crate::ops::{List, Operand, Operator, resolve_axis};
use crate::tensor::{DType, Shape, Tensor};

/// The second output is each input's size along the axis.
pub(super) fn concat(node: &mut Builder) -> Result<Value> {
    let (axis, mut parts) = (cut_axis(node)?, node.inputs()?);
    // The gradient of a split gets its attributes.
    node.ignore(&["split"]);
    if adds_axis(node)? {
        for part in &mut parts {
            *part = with_list(node, Unsqueeze, *part, &[axis])?;
        }
    }
    let joined = node.add(Concat { axis }, &parts)?;
    let sizes = MeasureBy::new(move |parts| {
        let sizes = parts.iter().map(|part| Ok(part.shape[resolve_axis(axis, part.rank())?]));
        size_list(&sizes.collect::<Result<List<usize>>>()?, DType::I32)
    });
    let sizes = node.add(sizes, &parts)?;
    node.outputs(&[joined, sizes])
}

pub(super) fn split(node: &mut Builder) -> Result<Value> {
    let (axis, parts, x) = (cut_axis(node)?, node.output_count(), node.input(0)?);
    let removes_axis = adds_axis(node)?;
    let stated = node.ints("split")?.filter(|sizes| !sizes.is_empty());
    let sizes = match (node.optional_input(1), stated) {
        (Some(_), Some(_)) => bail!(Value, "the sizes are both an input and an attribute"),
        (Some(sizes), None) if !removes_axis => sizes,
        (None, Some(sizes)) if !removes_axis => node.constant(Tensor::vector(sizes.to_vec())),
        _ => node.add(equal_sizes(axis, parts), &[x])?,
    };
    let mut outputs = node.add_several(Split { axis, parts }, &[x, sizes], parts)?;
    if removes_axis {
        for part in &mut outputs {
            *part = with_list(node, Squeeze, *part, &[axis])?;
        }
    }
    node.outputs(&outputs)
}

fn equal_sizes(axis: i64, parts: usize) -> MeasureBy {
    MeasureBy::new(move |x| {
        let size = x[0].shape[resolve_axis(axis, x[0].rank())?];
        ensure!(
            size.is_multiple_of(parts),
            Value,
            "axis {axis} has size {size}, which cannot be split into {parts} equal parts"
        );
        size_list(&vec![size / parts; parts], DType::I64)
    })
}

/// Caffe2 reads `add_axis` only beside `axis`.
fn adds_axis(node: &Builder) -> Result<bool> {
    Ok(node.flag("add_axis")?.unwrap_or(false) && node.int("axis")?.is_some())
}

/// The axis to join or cut along. By default it has the channels of a 2-D image.
fn cut_axis(node: &Builder) -> Result<i64> {
    match node.int("axis")? {
        Some(axis) => Ok(axis),
        None => Ok(if node.has_channels_last()? { 3 } else { 1 }),
    }
}

/// The second output is the old shape, in the type of the new one.
pub(super) fn reshape(node: &mut Builder) -> Result<Value> {
    let sizes = match (node.optional_input(1), node.ints("shape")?) {
        (Some(_), Some(_)) => bail!(Value, "the shape is both an input and an attribute"),
        (Some(sizes), None) => sizes,
        (None, Some(sizes)) => node.constant(Tensor::vector(sizes.to_vec())),
        (None, None) => bail!(Value, "attribute \"shape\" is missing"),
    };
    let inputs = [node.input(0)?, sizes];
    let reshaped = node.add(ReshapeBy::new(new_shape), &inputs)?;
    let old =
        node.add(MeasureBy::new(|inputs| size_list(inputs[0].shape, inputs[1].dtype)), &inputs)?;
    node.outputs(&[reshaped, old])
}

/// For an empty tensor, a size of 0 is not copied from the old shape, and -1 stands for 0.
fn new_shape(inputs: &[Operand]) -> Result<Shape> {
    if inputs[0].len() > 0 {
        return Ok(Reshape { zero_copies: true }.infer(inputs)?.swap_remove(0).shape);
    }
    let sizes = integers(inputs[1], "the shape")?;
    let mut has_open = false;
    let size = |&size: &i64| match size {
        -1 => (!std::mem::replace(&mut has_open, true)).then_some(0),
        _ => usize::try_from(size).ok(),
    };
    match sizes.iter().map(size).collect::<Option<Shape>>().filter(|shape| shape.contains(&0)) {
        Some(shape) => Ok(shape),
        None => bail!(Value, "shape {:?} cannot become {sizes:?}", inputs[0].shape),
    }
}

pub(super) fn flatten_to_vector(node: &mut Builder) -> Result<Value> {
    node.add(ReshapeBy::new(|x| Ok([x[0].len()][..].into())), &[node.input(0)?])
}

/// `Squeeze` or `Unsqueeze`, at the axes in `dims`, which may repeat.
pub(super) fn at_dims(node: &mut Builder, op: impl Operator) -> Result<Value> {
    let mut axes = node.ints("dims")?.unwrap_or_default().to_vec();
    ensure!(!axes.is_empty(), Value, "attribute \"dims\" is missing");
    axes.sort_unstable();
    axes.dedup();
    with_list(node, op, node.input(0)?, &axes)
}

pub(super) fn transpose(node: &mut Builder) -> Result<Value> {
    let axes = node.sizes("axes")?.filter(|axes| !axes.is_empty());
    node.apply(axes.map_or(Transpose::Reverse, Transpose::Axes))
}

pub(super) fn gather(node: &mut Builder) -> Result<Value> {
    let axis = node.int("axis")?.unwrap_or(0);
    let wraps = node.flag("wrap_indices")?.unwrap_or(true);
    node.apply(OuterGather { axis, matches_outer: matches_outer(node)?, wraps })
}

pub(super) fn batch_gather(node: &mut Builder) -> Result<Value> {
    node.apply(OuterGather { axis: 1, matches_outer: matches_outer(node)?, wraps: true })
}

fn matches_outer(node: &Builder) -> Result<bool> {
    Ok(node.flag("match_outer")?.unwrap_or(false))
}

/// Deals the channels of each group out in turn.
pub(super) fn channel_shuffle(node: &mut Builder) -> Result<Value> {
    // Older versions shared their attributes with convolutions.
    node.ignore_window();
    let groups = node.size("group")?.unwrap_or(1);
    let into_groups = ReshapeBy::new(move |x| match x[0].shape {
        [outer @ .., channels] if groups > 0 && channels.is_multiple_of(groups) => {
            Ok(outer.iter().copied().chain([groups, channels / groups]).collect())
        }
        _ => bail!(Value, "the channels cannot be split into {groups} equal groups"),
    });
    node.in_either_order(|node| {
        let x = node.input(0)?;
        let grouped = node.add(into_groups, &[x])?;
        let dealt = node.add(Transpose::Move { from: -1, to: -2 }, &[grouped])?;
        node.add(ReshapeBy::new(|inputs| Ok(inputs[1].shape.into())), &[dealt, x])
    })
}

fn with_list(node: &mut Builder, op: impl Operator, x: Value, list: &[i64]) -> Result<Value> {
    let list = node.constant(Tensor::vector(list.to_vec()));
    node.add(op, &[x, list])
}

/// A vector of int32 if that is `dtype`, and otherwise of int64.
fn size_list(sizes: &[usize], dtype: DType) -> Result<Tensor> {
    if dtype != DType::I32 {
        return Ok(Tensor::vector(sizes.iter().map(|&size| size as i64).collect()));
    }
    match sizes.iter().map(|&size| i32::try_from(size)).collect() {
        Ok(sizes) => Ok(Tensor::vector(sizes)),
        Err(_) => bail!(Value, "the sizes {sizes:?} do not fit in int32"),
    }
}
