//! Keeps the cast of a whole float16 table from being folded into float32.

use std::collections::{HashMap, HashSet};

use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::Kind;
use crate::tensor::{DType, Tensor};

/// The cast of a table, and the name by which it can still be fetched.
pub(super) struct NamedCast {
    name: String,
    cast: Node,
    table: Tensor,
}

/// Casts the rows that are looked up, if nothing else reads the cast table.
pub(super) fn gather_first(graph: &mut Graph) -> Result<Vec<NamedCast>> {
    let casts = casts_for_lookups(graph);
    if casts.is_empty() {
        return Ok(Vec::new());
    }
    graph.rewrite(|graph, node| {
        let Some((cast, _)) = node.inputs.first().and_then(|table| casts.get(table)) else {
            return Ok(None);
        };
        let rows = graph.repeat(node, &[cast.inputs[0], node.inputs[1]])?;
        Ok(Some(graph.repeat(cast, &rows)?[0]))
    })?;
    // Named values are kept for fetching, so folding would expand each whole table to float32. Their
    // names are set aside until that pass is over.
    let named =
        graph.names.extract_if(|_, value| casts.contains_key(value)).map(|(name, value)| {
            let (cast, table) = casts[&value].clone();
            NamedCast { name, cast, table }
        });
    let named = named.collect();
    graph.prune();
    Ok(named)
}

/// Lets the cast tables be fetched, once no pass would compute them for that.
pub(super) fn restore_names(graph: &mut Graph, casts: Vec<NamedCast>) -> Result<()> {
    for NamedCast { name, cast, table } in casts {
        let table = graph.add_constant(table);
        let value = graph.repeat(&cast, &[table])?[0];
        graph.names.insert(name, value);
    }
    Ok(())
}

/// By their outputs, the casts of float16 constants that only lookups read, with those constants.
fn casts_for_lookups(graph: &Graph) -> HashMap<Value, (Node, Tensor)> {
    let mut tables = HashSet::new();
    let mut others: HashSet<Value> = graph.outputs.iter().map(|output| output.value).collect();
    for node in graph.nodes() {
        let is_lookup =
            matches!(node.op.kind(), Kind::Gather { axis: 0 }) && node.inputs.len() == 2;
        let (table, rest) = node.inputs.split_at(is_lookup.into());
        tables.extend(table.iter().copied());
        others.extend(rest);
    }
    let cast = |&value: &Value| {
        let node = graph.producer(value).filter(|node| matches!(node.op.kind(), Kind::Cast))?;
        let table = graph.constant(*node.inputs.first()?)?;
        let widens = table.dtype() == DType::F16 && graph.has_dtype(value, DType::F32);
        widens.then(|| (value, (node.clone(), table.clone())))
    };
    tables.difference(&others).filter_map(cast).collect()
}
