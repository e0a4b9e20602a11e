//! Imports constants, and the operators that move elements without reading them.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::List;
use crate::ops::shape::{
    Concat, DepthToSpace, Expand, Flatten, Gather, MeasureBy, Pad, PadMode, PixelBlock, Range,
    Reshape, ShapeOf, Slice, SpaceToDepth, Split, Squeeze, Transpose, Triangle, Unsqueeze,
};
use crate::tensor::Tensor;

pub(super) fn constant(node: &mut Builder) -> Result<Value> {
    let forms = [
        node.tensor("value")?,
        node.tensor("sparse_value")?,
        node.float("value_float")?.map(Tensor::scalar),
        node.floats("value_floats")?.map(|floats| Tensor::vector(floats.to_vec())),
        node.int("value_int")?.map(Tensor::scalar),
        node.ints("value_ints")?.map(|ints| Tensor::vector(ints.to_vec())),
    ];
    let mut values = Vec::from_iter(forms.into_iter().flatten());
    match values.len() {
        1 => Ok(node.constant(values.remove(0))),
        0 => bail!(Unsupported, "the node has no value of a numeric type"),
        count => bail!(Value, "the node has {count} values, but must have one"),
    }
}

pub(super) fn range(node: &mut Builder) -> Result<Value> {
    // This concerns only the 16-bit floats.
    node.ignore(&["stash_type"]);
    node.apply(Range)
}

pub(super) fn reshape(node: &mut Builder) -> Result<Value> {
    node.apply(Reshape { zero_copies: !node.flag("allowzero")?.unwrap_or(false) })
}

pub(super) fn flatten(node: &mut Builder) -> Result<Value> {
    node.apply(Flatten { axis: node.int("axis")?.unwrap_or(1) })
}

pub(super) fn squeeze(node: &mut Builder) -> Result<Value> {
    let inputs = input_and_list(node, "axes")?;
    node.add(Squeeze, &inputs)
}

pub(super) fn unsqueeze(node: &mut Builder) -> Result<Value> {
    let inputs = input_and_list(node, "axes")?;
    node.add(Unsqueeze, &inputs)
}

pub(super) fn transpose(node: &mut Builder) -> Result<Value> {
    node.apply(node.sizes("perm")?.map_or(Transpose::Reverse, Transpose::Axes))
}

pub(super) fn constant_of_shape(node: &mut Builder) -> Result<Value> {
    let value = node.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    ensure!(value.len() == 1, Value, "the value is {value:?}, but must have one element");
    let value = node.constant(value.reshape(&[])?);
    node.add(Expand, &[value, node.input(0)?])
}

/// Outside training, a dropout keeps every element.
pub(super) fn dropout(node: &mut Builder) -> Result<Value> {
    node.ignore(&["ratio", "seed"]);
    let is_false = |flag| node.graph.constant(flag).is_some_and(|flag| flag.as_bytes() == [0]);
    ensure!(
        node.optional_input(2).is_none_or(is_false),
        Unsupported,
        "training_mode must be the constant false"
    );
    let x = node.input(0)?;
    if node.output_count() == 1 {
        return Ok(x);
    }
    let kept =
        node.constant(if node.opset < 10 { Tensor::scalar(1f32) } else { Tensor::scalar(true) });
    let shape = node.add(ShapeOf::WHOLE, &[x])?;
    let mask = node.add(Expand, &[kept, shape])?;
    node.outputs(&[x, mask])
}

pub(super) fn shape_of(node: &mut Builder) -> Result<Value> {
    let (start, end) = (node.int("start")?.unwrap_or(0), node.int("end")?.unwrap_or(i64::MAX));
    node.apply(ShapeOf { start, end })
}

pub(super) fn size(node: &mut Builder) -> Result<Value> {
    node.add(MeasureBy::new(|x| Ok(Tensor::scalar(x[0].len() as i64))), &[node.input(0)?])
}

pub(super) fn concat(node: &mut Builder) -> Result<Value> {
    node.apply(Concat { axis: node.required("axis", Builder::int)? })
}

pub(super) fn split(node: &mut Builder) -> Result<Value> {
    let (axis, parts) = (node.int("axis")?.unwrap_or(0), node.output_count());
    let declared = node.size("num_outputs")?.unwrap_or(parts);
    ensure!(
        declared == parts,
        Value,
        "num_outputs is {declared}, but the node has {parts} outputs"
    );
    ensure!(parts > 0, Value, "the node has no outputs");
    let inputs = input_and_list(node, "split")?;
    let outputs = node.add_several(Split { axis, parts }, &inputs, parts)?;
    node.outputs(&outputs)
}

pub(super) fn gather(node: &mut Builder) -> Result<Value> {
    node.apply(Gather { axis: node.int("axis")?.unwrap_or(0) })
}

pub(super) fn slice(node: &mut Builder) -> Result<Value> {
    let (starts, ends) = (required_list(node, "starts", 1)?, required_list(node, "ends", 2)?);
    let axes = node.ints_or_input("axes", 3)?.unwrap_or_else(|| node.absent());
    let steps = node.input_or_absent(4);
    node.add(Slice, &[node.input(0)?, starts, ends, axes, steps])
}

pub(super) fn pad(node: &mut Builder) -> Result<Value> {
    use PadMode::*;

    let modes = [("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)];
    let mode = node.choice("mode", &modes)?;
    let pads = required_list(node, "pads", 1)?;
    let attribute = node.float("value")?.filter(|value| value.to_bits() != 0);
    let given = match attribute {
        Some(value) => node.input_or(2, Tensor::scalar(value)),
        None => node.input_or_absent(2),
    };
    // The other modes move levels as well as floats, so they must not keep a typed constant.
    let constant = if mode == Constant { given } else { node.absent() };
    let axes = node.input_or_absent(3);
    node.add(Pad { mode }, &[node.input(0)?, pads, constant, axes])
}

pub(super) fn trilu(node: &mut Builder) -> Result<Value> {
    let k = node.input_or(1, Tensor::scalar(0i64));
    node.add(Triangle { is_upper: node.flag("upper")?.unwrap_or(true) }, &[node.input(0)?, k])
}

pub(super) fn depth_to_space(node: &mut Builder) -> Result<Value> {
    node.with_channels_last(|node| node.apply(DepthToSpace(blocks(node)?)))
}

pub(super) fn space_to_depth(node: &mut Builder) -> Result<Value> {
    node.with_channels_last(|node| node.apply(SpaceToDepth(blocks(node)?)))
}

fn blocks(node: &Builder) -> Result<PixelBlock> {
    Ok(PixelBlock {
        side: node.required("blocksize", Builder::size)?,
        channel_major: node.choice("mode", &[("DCR", false), ("CRD", true)])?,
    })
}

fn required_list(node: &mut Builder, name: &str, index: usize) -> Result<Value> {
    match node.ints_or_input(name, index)? {
        Some(list) => Ok(list),
        None => bail!(Value, "{name} is missing"),
    }
}

/// The first input, and then the list that is the second input or the attribute `name`, if any.
pub(super) fn input_and_list(node: &mut Builder, name: &str) -> Result<List<Value>> {
    Ok([node.input(0)?].into_iter().chain(node.ints_or_input(name, 1)?).collect())
}
