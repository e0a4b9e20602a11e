//! Gives constant weights to the layers and lookups that read them, in the form that the file had.
//!
//! Codes that a file decodes with ordinary operators are taken first, since folding would turn them into
//! floats. Whatever else reads them gets those floats.

mod codes;
mod layers;
mod matrices;
mod planes;
mod recurrent;
mod strides;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use demitasse_kernels::Order;

use self::codes::{Views, weight_values, widens_codes};
use self::layers::{Packer, Stored};
use self::matrices::SharedMatrices;
use super::fold::fold_except;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::Kind;
use crate::ops::embedding::DecodeRows;
use crate::ops::layers::InputRounding;
use crate::ops::shape::Range;
use crate::tensor::Tensor;

/// A table that only lookups read, and the name by which it can still be fetched.
pub(super) struct NamedTable {
    name: String,
    origin: Arc<Origin>,
    lookup: DecodeRows,
}

/// Also folds the constants. Unless it `keeps_weights`, it frees each tensor that has been packed.
pub(super) fn pack(
    cx: Context,
    graph: &mut Graph,
    keeps_weights: bool,
    rounding: Option<&InputRounding>,
) -> Result<Vec<NamedTable>> {
    let mut packer = Packer {
        cx,
        span: rounding.map(|rounding| rounding.span),
        exact_nodes: rounding
            .iter()
            .flat_map(|rounding| &rounding.except)
            .map(String::as_str)
            .collect(),
        matrices: SharedMatrices::default(),
        layers: HashMap::new(),
    };
    share_transposes(graph)?;
    let tables = if keeps_weights { Vec::new() } else { take_codes(graph, &mut packer)? };
    fold_except(cx, graph, !keeps_weights, |_, _| false)?;
    graph.rewrite(|graph, node| {
        cx.check_stop()?;
        let layer = packer.of_constants(graph, node)?;
        if let Some(layer) = layer.filter(|_| !keeps_weights) {
            graph.release_inputs_except(node, layer);
        }
        Ok(layer)
    })?;
    let floats = |graph: &Graph, weights| graph.constant(weights).cloned().map(Stored::Floats);
    recurrent::pack(graph, &mut packer, !keeps_weights, floats)?;
    graph.rewrite(|graph, node| packed_lookup(graph, node, &mut packer.matrices))?;
    if !keeps_weights {
        // That drops each `Unpack`, which has no name.
        graph.prune();
        forget_unused(graph);
    }
    Ok(tables)
}

/// Lets tables be fetched, once no pass would decode them for that.
pub(super) fn restore_names(graph: &mut Graph, tables: Vec<NamedTable>) -> Result<()> {
    for NamedTable { name, origin, lookup } in tables {
        let bounds =
            [0, lookup.len() as i64, 1].map(|bound| graph.add_constant(Tensor::scalar(bound)));
        let rows = graph.add(&origin, Range, &bounds)?;
        let table = graph.add(&origin, lookup, &[rows])?;
        graph.names.insert(name, table);
    }
    Ok(())
}

/// Lets the nodes that transpose one constant in one way share the result. Importers add such a node for
/// each layer, which would hide that two layers have the same weights.
fn share_transposes(graph: &mut Graph) -> Result<()> {
    let mut known = HashMap::new();
    graph.rewrite(|graph, node| {
        let (Kind::Transpose(transpose), &[source]) = (node.op.kind(), &node.inputs[..]) else {
            return Ok(None);
        };
        let axes =
            graph.constant(source).and_then(|weights| transpose.axes(weights.shape().len()).ok());
        let first = axes.map(|axes| *known.entry((source, axes)).or_insert(node.outputs[0]));
        Ok(first.filter(|&first| first != node.outputs[0]))
    })
}

fn take_codes(graph: &mut Graph, packer: &mut Packer) -> Result<Vec<NamedTable>> {
    let weights = weight_values(graph);
    fold_except(packer.cx, graph, true, |graph, node| widens_codes(graph, node, &weights))?;
    let views = Views::follow(packer.cx, graph);
    graph.rewrite(|graph, node| {
        packer.cx.check_stop()?;
        packer.of_view(graph, node, &views)
    })?;
    recurrent::pack(graph, packer, false, |_, weights| {
        views.get(weights).cloned().map(Stored::Codes)
    })?;
    let mut lookups = HashMap::<Value, (Arc<Origin>, DecodeRows)>::new();
    graph.rewrite(|graph, node| {
        let (Kind::Gather { axis: 0 }, &[table, indices]) = (node.op.kind(), &node.inputs[..])
        else {
            return Ok(None);
        };
        if let Some(view) = views.get(table).filter(|_| graph.constant(indices).is_none())
            && !lookups.contains_key(&table)
            && let Some(&rows) = view.shape().first()
            && let Some(matrix) = view
                .to_matrix(graph.memory, rows, Order::Rows)
                .map_err(|error| error.within(&node.origin))?
        {
            let matrix = packer.matrices.for_table(&mut graph.memory, matrix);
            lookups.insert(
                table,
                (Arc::clone(&node.origin), DecodeRows::new(matrix, view.shape().into())),
            );
        }
        lookups
            .get(&table)
            .map(|(_, lookup)| graph.add(&node.origin, lookup.clone(), &[indices]))
            .transpose()
    })?;
    drop(views);

    // Named values are kept for fetching, so folding would expand each whole table to float32. Their
    // names are set aside until that pass is over.
    let (named, unused) = (std::mem::take(&mut graph.names), unused_constants(graph));
    let mut tables = Vec::new();
    for (name, value) in named {
        if !unused.contains(&value) {
            graph.names.insert(name, value);
        } else if let Some((origin, lookup)) = lookups.get(&value).cloned() {
            tables.push(NamedTable { name, origin, lookup });
        }
    }
    graph.prune();
    forget_unused(graph);
    graph.prune();
    Ok(tables)
}

/// The lookup that does a node's work, if its table is packed in constant tensors.
fn packed_lookup(
    graph: &mut Graph,
    node: &Node,
    matrices: &mut SharedMatrices,
) -> Result<Option<Value>> {
    let (Kind::Gather { axis: 0 }, &[table, indices]) = (node.op.kind(), &node.inputs[..]) else {
        return Ok(None);
    };
    let Some((shape, unpacked)) = matrices::unpack(graph, table, Order::Rows)? else {
        return Ok(None);
    };
    debug_assert!(unpacked.columns.is_none());
    let lookup = DecodeRows::new(matrices.for_table(&mut graph.memory, unpacked.matrix), shape);
    graph.add(&node.origin, lookup, &[indices]).map(Some)
}

/// The values that are still to be folded, and that nothing reads on the way to a run's values.
fn unused_constants(graph: &Graph) -> HashSet<Value> {
    let mut unused = HashSet::new();
    for node in graph.nodes() {
        if node
            .inputs
            .iter()
            .all(|&input| graph.constant(input).is_some() || unused.contains(&input))
        {
            unused.extend(node.outputs.iter().copied());
        }
    }
    graph.outputs.iter().for_each(|output| _ = unused.remove(&output.value));
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|output| !unused.contains(output)) {
            node.inputs.iter().for_each(|input| _ = unused.remove(input));
        }
    }
    unused
}

/// Latent weights are most of a file. Keeping them fetchable would keep them in memory.
fn forget_unused(graph: &mut Graph) {
    let in_nodes = graph.nodes.iter().flat_map(|node| node.inputs.iter().chain(&node.outputs));
    let terminals = graph.inputs.iter().chain(&graph.outputs).map(|terminal| &terminal.value);
    let in_use: HashSet<Value> = in_nodes.chain(terminals).copied().collect();
    graph.names.retain(|_, value| in_use.contains(value));
}
