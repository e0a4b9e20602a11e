//! Imports the normalizations of groups of channels, as layer norms with a row for each group.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Mul};
use crate::ops::normalize::LayerNorm;
use crate::ops::shape::{AlongAxis, ReshapeBy};
use crate::tensor::DType;

pub(super) fn instance_normalization(node: &mut Builder) -> Result<Value> {
    let rows = normalized_rows(node, None)?;
    let y = in_shape_of_input(node, rows)?;
    scale_and_shift(node, y)
}

pub(super) fn group_normalization(node: &mut Builder) -> Result<Value> {
    let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
    ensure!(stash == DType::F32, Unsupported, "stash_type is {stash}, but must be float32");
    let groups = node.required("num_groups", Builder::size)?;
    let rows = normalized_rows(node, Some(groups))?;
    // The scale and the bias were for each group at first, and are now for each channel.
    if node.opset < 21 {
        let y = scale_and_shift(node, rows)?;
        in_shape_of_input(node, y)
    } else {
        let y = in_shape_of_input(node, rows)?;
        scale_and_shift(node, y)
    }
}

/// The input as `[batch, groups, rest]`, normalized. Without `groups`, each channel is one.
fn normalized_rows(node: &mut Builder, groups: Option<usize>) -> Result<Value> {
    let by_group = ReshapeBy::new(move |inputs| {
        let shape = inputs[0].shape;
        let &[batch, channels, ref spatial @ ..] = shape else {
            bail!(Value, "the input has shape {shape:?}, but needs a batch and channels");
        };
        let pixels: usize = spatial.iter().product();
        match groups {
            None => Ok([batch, channels, pixels][..].into()),
            Some(groups @ 1..) if channels.is_multiple_of(groups) => {
                Ok([batch, groups, channels / groups * pixels][..].into())
            }
            Some(groups) => {
                bail!(Value, "{channels} channels cannot be split into {groups} groups")
            }
        }
    });
    let rows = node.add(by_group, &[node.input(0)?])?;
    let epsilon = node.float("epsilon")?.unwrap_or(1e-5);
    Ok(node.add_several(LayerNorm { axis: -1, epsilon }, &[rows], 3)?[0])
}

fn in_shape_of_input(node: &mut Builder, rows: Value) -> Result<Value> {
    node.add(ReshapeBy::new(|inputs| Ok(inputs[1].shape.into())), &[rows, node.input(0)?])
}

/// Applies the node's scale and bias along axis 1.
fn scale_and_shift(node: &mut Builder, x: Value) -> Result<Value> {
    let scale = node.add(AlongAxis { axis: 1 }, &[node.input(1)?, x])?;
    let bias = node.add(AlongAxis { axis: 1 }, &[node.input(2)?, x])?;
    let scaled = node.add(Mul, &[x, scale])?;
    node.add(Add, &[scaled, bias])
}
