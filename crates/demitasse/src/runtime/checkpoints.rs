//! The values at which an optimized model is compared with plain float execution.

use std::collections::{HashMap, HashSet};

use crate::graph::{Graph, Node, Value};
use crate::ops::{Kind, Role};

/// The computed values that layers read, the quantized ones in which a rounding tie would otherwise
/// go unseen, and the outputs, with their names. Fetching these leaves every layer fused with what
/// follows it, up to the first quantizer.
pub(super) fn checkpoints(graph: &Graph) -> Vec<(String, Value)> {
    let mut names: HashMap<Value, &String> = HashMap::new();
    for (name, &value) in &graph.names {
        names.entry(value).and_modify(|known| *known = name.min(known)).or_insert(name);
    }
    // Importers transpose an operator's input and output, and an optimized model never gathers windows.
    let is_glue = |node: &&Node| match node.op.kind() {
        Kind::Im2Col(_) => true,
        Kind::Transpose(_) => !names.contains_key(&node.outputs[0]),
        _ => false,
    };
    let before_glue = |mut value| {
        while let Some(step) = graph.producer(value).filter(is_glue) {
            value = step.inputs[0];
        }
        value
    };
    let is_quantized = |node: &Node| match node.op.kind() {
        Kind::Transpose(_) => {
            is_quantizer(graph.source(node.inputs[0]).0) && !names.contains_key(&node.inputs[0])
        }
        // A cast of a quantizer's integers is how some files dequantize them.
        Kind::Cast => matches!(graph.source(node.inputs[0]).0, Kind::QuantizeLinear),
        kind => is_quantizer(kind),
    };

    let (blurred, mut after_a_layer) = (blurred(graph), HashSet::<Value>::new());
    let mut seen: HashSet<Value> = graph.outputs.iter().map(|output| output.value).collect();
    let mut found = Vec::new();
    for node in graph.nodes() {
        let follows_a_layer = node.inputs.iter().any(|input| after_a_layer.contains(input));
        if follows_a_layer || is_layer(node) {
            after_a_layer.extend(&node.outputs);
        }
        let value = if is_layer(node) {
            before_glue(node.inputs[0])
        } else if follows_a_layer && is_quantized(node) && blurred.contains(&node.outputs[0]) {
            node.outputs[0]
        } else {
            continue;
        };
        let is_new = graph.producer(value).is_some() && seen.insert(value);
        found.extend(names.get(&value).filter(|_| is_new).map(|&name| (name.clone(), value)));
    }
    found.extend(graph.outputs.iter().map(|output| (output.name.clone(), output.value)));
    found
}

/// The values in which a move of one level need not be one of one level by the next layer or output.
fn blurred(graph: &Graph) -> HashSet<Value> {
    let mut blurred = HashSet::new();
    for node in graph.nodes().iter().rev().filter(|node| !is_layer(node)) {
        if !keeps_levels(graph, node) || node.outputs.iter().any(|output| blurred.contains(output))
        {
            blurred.extend(&node.inputs);
        }
    }
    blurred
}

/// Whether a node only moves elements, or scales or shifts them all alike.
fn keeps_levels(graph: &Graph, node: &Node) -> bool {
    let is_scalar =
        |&input: &Value| graph.constant(input).is_some_and(|constant| constant.len() == 1);
    match node.op.kind() {
        Kind::Im2Col(_) => true,
        Kind::Add | Kind::Sub | Kind::Mul => node.inputs.iter().any(is_scalar),
        Kind::Div => is_scalar(&node.inputs[1]),
        _ => matches!(node.op.role(), Role::Select | Role::Reshape | Role::Measure),
    }
}

fn is_layer(node: &Node) -> bool {
    matches!(node.op.kind(), Kind::Conv(_) | Kind::MatMul | Kind::Linear(_) | Kind::Layer(_))
}

fn is_quantizer(kind: Kind) -> bool {
    matches!(kind, Kind::Rounding | Kind::MultiThreshold | Kind::DequantizeLinear)
}
