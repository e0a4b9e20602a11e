//! Writing the bodies of `If` and `Loop` in line, as [`Control`](crate::ops::control::Control) describes.
//!
//! Each name that a body defines is made unique, so the rest of the importer sees one flat graph. A body
//! starts with a node of its owner's type that has the attribute [`OPENS`].

use std::collections::{HashMap, HashSet};

use super::builder::origin;
use super::markers::{CONCATENATES, OPENS, SIGNATURE, has_bodies, opened};
use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use super::{order, sequences};
use crate::error::{Result, bail, ensure};

/// This is in every name that a body defines, and in none of the file's own, so no node can reach into a body.
pub(super) const MARK: &str = "<body ";

pub(super) fn flatten(graph: &mut GraphProto, functions: &mut [FunctionProto]) -> Result<()> {
    let all = || graph.node.iter().chain(functions.iter().flat_map(|function| &function.node));
    if !all().any(has_bodies) {
        return Ok(());
    }
    let mut pending = Vec::from_iter(all());
    let mut names =
        Vec::from_iter(functions.iter().flat_map(|own| own.input.iter().chain(&own.output)));
    while let Some(node) = pending.pop() {
        names.extend(node.input.iter().chain(&node.output).chain([&node.name]));
        for body in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
            names.extend(body.input.iter().chain(&body.output).map(|info| &info.name));
            pending.extend(&body.node);
        }
    }
    if let Some(name) = names.into_iter().find(|name| name.contains(MARK)) {
        bail!(
            Unsupported,
            "{name:?} is a name in a model with bodies, so it must not contain {MARK:?}"
        );
    }
    let mut flattener = Flattener { bodies: 0 };
    let outputs = Vec::from_iter(graph.output.iter().map(|output| output.name.clone()));
    let in_functions = functions.iter_mut().map(|function| (&mut function.node, &function.output));
    for (nodes, outputs) in in_functions.chain([(&mut graph.node, &outputs)]) {
        if nodes.iter().any(has_bodies) {
            *nodes = flattener.scope(std::mem::take(nodes), outputs)?;
        }
    }
    Ok(())
}

/// How many bodies end at a flat node.
fn closed(node: &NodeProto) -> usize {
    match &*node.op_type {
        _ if !has_bodies(node) || opened(node).is_some() => 0,
        "If" => 2,
        _ => 1,
    }
}

/// The names that are defined within bodies, among flat nodes. No run can fetch those.
pub(super) fn inner_names(nodes: &[NodeProto]) -> Vec<&String> {
    let (mut depth, mut names) = (0, Vec::new());
    for node in nodes {
        depth = depth + usize::from(opened(node).is_some()) - closed(node);
        names.extend(node.output.iter().filter(|_| depth > 0));
    }
    names
}

struct Flattener {
    /// How many bodies have been written in line.
    bodies: usize,
}

impl Flattener {
    /// The nodes of one graph in an order in which they can run, each after its own bodies.
    fn scope(&mut self, mut nodes: Vec<NodeProto>, outputs: &[String]) -> Result<Vec<NodeProto>> {
        let concatenated = sequences::to_scans(&mut nodes, outputs);
        let (mut groups, mut outlines) = (Vec::new(), Vec::new());
        for node in nodes {
            let place = origin(&node);
            let mut outline = NodeProto {
                name: place.name.clone(),
                op_type: node.op_type.clone(),
                output: node.output.clone(),
                ..NodeProto::default()
            };
            let group = if has_bodies(&node) {
                self.with_bodies(node, &concatenated)
            } else {
                Ok(vec![node])
            };
            let group = group.map_err(|error| error.within(place))?;
            let inner: HashSet<&String> =
                group.iter().rev().skip(1).flat_map(|node| &node.output).collect();
            let read = group.iter().flat_map(|node| &node.input);
            outline.input = read.filter(|name| !inner.contains(name)).cloned().collect();
            outlines.push(outline);
            groups.push(group);
        }
        let own: HashSet<&str> =
            outlines.iter().flat_map(|node| &node.output).map(|name| &**name).collect();
        let order = order::sort(&outlines, |name| !own.contains(name))?;
        Ok(order.into_iter().flat_map(|index| std::mem::take(&mut groups[index])).collect())
    }

    /// A node's bodies, and then the node.
    fn with_bodies(
        &mut self,
        mut node: NodeProto,
        sequences: &HashSet<String>,
    ) -> Result<Vec<NodeProto>> {
        let is_loop = node.op_type == "Loop";
        let names: &[&str] = if is_loop { &["body"] } else { &["then_branch", "else_branch"] };
        let mut attributes = std::mem::take(&mut node.attribute);
        if let Some(other) = attributes.iter().find(|given| !names.contains(&&*given.name)) {
            bail!(Unsupported, "attribute {:?} is not supported", other.name);
        }
        (node.name, node.overload) = (origin(&node).name, String::new());
        if is_loop {
            node.input.resize(node.input.len().max(2), String::new());
        }
        let (given, mut group) = (node.input.len(), Vec::new());
        ensure!(is_loop || given == 1, Value, "the number of inputs is {given}, but must be 1");
        for name in names {
            let attribute = attributes.iter_mut().find(|given| given.name == *name);
            let Some(mut body) = attribute.and_then(|attribute| attribute.g.take()) else {
                bail!(Value, "attribute {name:?} is missing, or is not a graph");
            };
            let mut nodes = constants(&mut body);
            let (inputs, results) = (body.input.len(), body.output.len());
            let (wanted, least) = if is_loop {
                (given, 1 + node.output.len().max(given - 2))
            } else {
                (0, node.output.len())
            };
            ensure!(inputs == wanted, Value, "{name} has {inputs} inputs, but must have {wanted}");
            ensure!(
                results == least || (is_loop && results > least),
                Value,
                "{name} has {results} outputs, but must have {least}"
            );
            nodes.append(&mut body.node);
            if is_loop {
                node.output.resize(results - 1, String::new());
                let ints = node.output[given - 2..]
                    .iter()
                    .map(|scan| sequences.contains(scan).into())
                    .collect();
                let (name, kind) = (CONCATENATES.into(), AttributeProto::INTS);
                node.attribute = vec![
                    graph_attribute(SIGNATURE, &body),
                    AttributeProto { name, kind, ints, ..AttributeProto::default() },
                ];
            }
            group.extend(self.body(&mut node, &body, nodes)?);
        }
        group.push(node);
        Ok(group)
    }

    /// The flat nodes of a body. Its marker and its results become inputs of its `owner`.
    fn body(
        &mut self,
        owner: &mut NodeProto,
        body: &GraphProto,
        nodes: Vec<NodeProto>,
    ) -> Result<Vec<NodeProto>> {
        let mut results = Vec::from_iter(body.output.iter().map(|output| output.name.clone()));
        let inputs = body.input.iter().map(|input| input.name.clone());
        let defined = nodes.iter().flat_map(|node| node.output.iter().cloned());
        self.bodies += 1;
        let marker = format!("{MARK}{}>", self.bodies);
        let renamed: HashMap<String, String> = (inputs.clone().chain(defined))
            .filter(|name| !name.is_empty())
            .map(|name| (name.clone(), format!("{name} {marker}")))
            .collect();
        let mut flat = vec![NodeProto {
            name: owner.name.clone(),
            op_type: owner.op_type.clone(),
            output: std::iter::once(marker.clone()).chain(inputs).collect(),
            attribute: vec![graph_attribute(OPENS, body)],
            ..NodeProto::default()
        }];
        flat.extend(self.scope(nodes, &results)?);
        for node in flat.iter_mut().filter(|node| node.name.is_empty()) {
            node.name = origin(node).name;
        }
        let names = flat.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        for name in names.chain(&mut results) {
            if let Some(new) = renamed.get(name) {
                name.clone_from(new);
            }
        }
        owner.input.push(marker);
        owner.input.append(&mut results);
        Ok(flat)
    }
}

/// Takes a body's initializers, as nodes. They are no inputs, even where an old file lists them so.
fn constants(body: &mut GraphProto) -> Vec<NodeProto> {
    let blank = AttributeProto::default;
    let dense = std::mem::take(&mut body.initializer).into_iter().map(|tensor| {
        let (name, kind) = ("value".into(), AttributeProto::TENSOR);
        (tensor.name.clone(), AttributeProto { name, kind, t: Some(Box::new(tensor)), ..blank() })
    });
    let sparse = std::mem::take(&mut body.sparse_initializer).into_iter().map(|tensor| {
        let (name, kind) = ("sparse_value".into(), AttributeProto::SPARSE_TENSOR);
        (
            tensor.values.name.clone(),
            AttributeProto { name, kind, sparse_tensor: Some(Box::new(tensor)), ..blank() },
        )
    });
    let nodes = Vec::from_iter(dense.chain(sparse).map(|(name, value)| NodeProto {
        op_type: "Constant".into(),
        output: vec![name],
        attribute: vec![value],
        ..NodeProto::default()
    }));
    let names: HashSet<&String> = nodes.iter().flat_map(|node| &node.output).collect();
    body.input.retain(|input| !names.contains(&input.name));
    nodes
}

fn graph_attribute(name: &str, graph: &GraphProto) -> AttributeProto {
    let (name, g) = (name.into(), Some(Box::new(graph.clone())));
    AttributeProto { name, kind: AttributeProto::GRAPH, g, ..AttributeProto::default() }
}
