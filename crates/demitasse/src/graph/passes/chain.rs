//! Joins pointwise nodes into one step, so that the values between them never leave the cache.
//!
//! A node joins a group if all its readers are in that group and it has the group's shape. So a
//! group has one result, which is that of its last node, and nothing is computed twice.

use std::collections::HashMap;
use std::sync::Arc;

use super::have_one_shape;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::elementwise::Fused;
use crate::ops::{List, Role};

/// The most nodes in a group. More would gain little, and their operands would crowd the cache.
const MAX_NODES: usize = 16;

pub(super) fn chain(_: Context, graph: &mut Graph) -> Result<()> {
    let groups = find_groups(graph);
    // A group's result is fused under its own name, so the other groups' inputs stay valid.
    for node in graph.take_nodes() {
        match node.outputs.first().and_then(|result| groups.get(result)) {
            Some(members) if members.len() > 1 => graph.push(join(graph, members)),
            _ => graph.push(node),
        }
    }
    Ok(())
}

/// The nodes of each group from the last to the first, by the group's result.
fn find_groups(graph: &Graph) -> HashMap<Value, Vec<Node>> {
    let mut groups: HashMap<Value, Vec<Node>> = HashMap::new();
    // For each value that is read, the group that all its readers are in, if there is one.
    let mut read_by: HashMap<Value, Option<Value>> =
        graph.outputs.iter().map(|output| (output.value, None)).collect();
    for node in graph.nodes().iter().rev() {
        let group = can_fuse(graph, node).then(|| {
            let own = node.outputs[0];
            let has_place = |result: &Value| {
                have_one_shape(graph, own, *result) && groups[result].len() < MAX_NODES
            };
            let result = read_by.get(&own).copied().flatten().filter(has_place).unwrap_or(own);
            groups.entry(result).or_default().push(node.clone());
            result
        });
        for &input in &node.inputs {
            let readers = read_by.entry(input).or_insert(group);
            *readers = readers.filter(|_| *readers == group);
        }
    }
    groups
}

fn can_fuse(graph: &Graph, node: &Node) -> bool {
    let Role::Pointwise(function) = node.op.role() else { return false };
    graph.type_of(node.outputs[0]).is_some_and(|result| !function.is_partial(result.dtype))
}

/// One node that does the work of `members`, which are listed from the last to the first.
fn join(graph: &Graph, members: &[Node]) -> Node {
    let results: Vec<Value> = members.iter().rev().map(|node| node.outputs[0]).collect();
    let mut inputs = List::new();
    for input in members.iter().rev().flat_map(|node| &node.inputs) {
        if !results.contains(input) && !inputs.contains(input) {
            inputs.push(*input);
        }
    }
    let number = |value: &Value| inputs.iter().chain(&results).position(|known| known == value);
    let operations = members.iter().rev().map(|node| {
        let dtype = graph.type_of(node.outputs[0]).expect("only typed nodes are fused").dtype;
        (Arc::clone(&node.op), node.inputs.iter().filter_map(number).collect(), dtype)
    });
    Node { op: Arc::new(Fused::new(inputs.len(), operations)), inputs, ..members[0].clone() }
}
