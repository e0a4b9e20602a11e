//! Sharding by key, and pooled lookups.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::List;
use crate::ops::embedding::EmbeddingBag;
use crate::ops::partition::{GatherByKey, Partition, Route};

/// The number of shards is the number of outputs for each input.
pub(super) fn partition(node: &mut Builder, has_lengths: bool) -> Result<Value> {
    let op = Partition { has_lengths, pack: node.flag("pack_first_input")?.unwrap_or(false) };
    let keys = node.input(op.key_column())?;
    let (columns, outputs) = (node.input_count(), node.output_count());
    ensure!(
        outputs.is_multiple_of(columns),
        Value,
        "the number of outputs is {outputs}, but must be a multiple of that of the inputs, {columns}"
    );
    let inputs = routes_and_inputs(node, keys, outputs / columns)?;
    let parts = node.add_several(op, &inputs, outputs)?;
    node.outputs(&parts)
}

pub(super) fn gather_by_key(node: &mut Builder) -> Result<Value> {
    let keys = node.input(0)?;
    let inputs = routes_and_inputs(node, keys, node.input_count() - 1)?;
    node.add(GatherByKey, &inputs)
}

fn routes_and_inputs(node: &mut Builder, keys: Value, shards: usize) -> Result<List<Value>> {
    let mut values = node.add_several(Route { shards }, &[keys], 2)?;
    values.extend(node.inputs()?);
    Ok(values)
}

pub(super) fn pool(node: &mut Builder, mean: bool, bits: Option<u32>) -> Result<Value> {
    node.add(EmbeddingBag { mean, bits }, &[node.input(0)?, node.input(1)?, node.input(2)?])
}

/// The weights come second, before the keys and the lengths.
pub(super) fn weighted_sum(node: &mut Builder, bits: Option<u32>) -> Result<Value> {
    node.ignore(&["grad_on_weights"]);
    let inputs = [node.input(0)?, node.input(2)?, node.input(3)?, node.input(1)?];
    node.add(EmbeddingBag { mean: false, bits }, &inputs)
}
