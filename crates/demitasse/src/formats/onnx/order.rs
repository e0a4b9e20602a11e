//! Putting a graph's nodes in an order in which they can run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::builder::origin;
use super::proto::NodeProto;
use crate::error::{Result, bail, ensure};

/// The nodes' indices, each after those that it reads, and otherwise in the file's order. `is_given`
/// tells whether a name is that of an input or an initializer.
pub(super) fn sort(nodes: &[NodeProto], is_given: impl Fn(&str) -> bool) -> Result<Vec<usize>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            let is_new = !is_given(name) && producers.insert(name, index).is_none();
            ensure!(is_new, Format, "{}: the value {name:?} is defined twice", origin(node));
        }
    }

    let mut readers = vec![Vec::new(); nodes.len()];
    let mut awaited = vec![0usize; nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        for name in node.input.iter().filter(|name| !name.is_empty() && !is_given(name)) {
            let Some(&producer) = producers.get(name) else {
                bail!(Format, "{}: nothing defines its input {name:?}", origin(node));
            };
            readers[producer].push(index);
            awaited[index] += 1;
        }
    }

    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&index| awaited[index] == 0).map(Reverse).collect();
    let mut sorted = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        sorted.push(index);
        for &reader in &readers[index] {
            awaited[reader] -= 1;
            if awaited[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    match awaited.iter().position(|&count| count > 0) {
        Some(stuck) => bail!(Format, "{}: its inputs depend on a cycle", origin(&nodes[stuck])),
        None => Ok(sorted),
    }
}
