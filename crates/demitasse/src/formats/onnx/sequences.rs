//! The one use of a sequence that is read: a loop appends to an empty one, which is then concatenated.
//!
//! That is a scan output by another name. PyTorch's default exporter writes `nn.EmbeddingBag` so.

use std::collections::{HashMap, HashSet};

use super::opsets::is_operator;
use super::proto::{GraphProto, NodeProto, ValueInfoProto};

/// Turns each such sequence among a graph's nodes into a scan. Gives the names of those whose parts are
/// joined along their first axis.
pub(super) fn to_scans(nodes: &mut Vec<NodeProto>, outputs: &[String]) -> HashSet<String> {
    let of_type =
        |operator| nodes.iter().enumerate().filter(move |(_, node)| is_operator(node, operator));
    let empty: HashSet<String> =
        of_type("SequenceEmpty").flat_map(|(_, node)| node.output.clone()).collect();
    let mut concatenated = HashSet::new();
    if empty.is_empty() {
        return concatenated;
    }
    let joins: HashMap<String, usize> = of_type("ConcatFromSequence")
        .filter(|(_, node)| node.input.len() == 1 && int(node, "axis") == Some(0))
        .map(|(at, node)| (node.input[0].clone(), at))
        .collect();
    let (loops, reads) =
        (Vec::from_iter(of_type("Loop").map(|(at, _)| at)), count_reads(nodes, outputs));
    for at in loops {
        let node = &mut nodes[at];
        let is_collected = |(input, output): (&String, &String)| {
            empty.contains(input) && joins.contains_key(output) && reads[output] == 1
        };
        let Some(carried) = node.input.iter().skip(2).zip(&node.output).position(is_collected)
        else {
            continue;
        };
        let Some(body) = node.attribute.first_mut().and_then(|body| body.g.as_deref_mut()) else {
            continue;
        };
        let results = body.output.len();
        if results <= node.output.len() || scan_in_body(body, carried).is_none() {
            continue;
        }
        node.input.remove(2 + carried);
        node.output.resize(results - 1, String::new());
        let name = node.output.remove(carried);
        node.output.push(name.clone());
        let join = &mut nodes[joins[&name]];
        concatenated.extend((int(join, "new_axis") != Some(1)).then_some(name));
        (join.op_type, join.attribute) = ("Identity".into(), Vec::new());
    }
    let reads = count_reads(nodes, outputs);
    let is_read = |node: &NodeProto| node.output.iter().any(|name| reads.contains_key(name));
    nodes.retain(|node| !is_operator(node, "SequenceEmpty") || is_read(node));
    concatenated
}

/// If the body only appends to a carried value, makes what it appends the last output instead.
fn scan_in_body(body: &mut GraphProto, carried: usize) -> Option<()> {
    let (before, after) = (&body.input.get(2 + carried)?.name, &body.output.get(1 + carried)?.name);
    let appends = |node: &NodeProto| {
        is_operator(node, "SequenceInsert")
            && matches!((&node.input[..], &node.output[..]), ([old, _], [new]) if (old, new) == (before, after))
    };
    let outputs = Vec::from_iter(body.output.iter().map(|output| output.name.clone()));
    let (at, reads) = (body.node.iter().position(appends)?, count_reads(&body.node, &outputs));
    (reads[before] == 1 && reads[after] == 1).then(|| {
        let name = body.node.remove(at).input.remove(1);
        body.input.remove(2 + carried);
        body.output.remove(1 + carried);
        body.output.push(ValueInfoProto { name, declared: None });
    })
}

/// How often each name is read, in nested graphs too.
fn count_reads(nodes: &[NodeProto], outputs: &[String]) -> HashMap<String, usize> {
    let (mut names, mut pending) = (Vec::from_iter(outputs), Vec::from_iter(nodes));
    while let Some(node) = pending.pop() {
        names.extend(&node.input);
        for body in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
            names.extend(body.output.iter().map(|output| &output.name));
            pending.extend(&body.node);
        }
    }
    let mut reads = HashMap::new();
    names.into_iter().for_each(|name| *reads.entry(name.clone()).or_default() += 1);
    reads
}

fn int(node: &NodeProto, name: &str) -> Option<i64> {
    node.attribute.iter().find(|attribute| attribute.name == name).map(|attribute| attribute.i)
}
