//! Float16 embedding tables, which are not widened as they are read, as other weights are.
//!
//! Such a table enters the graph as it is stored, behind a cast. A pass then moves that cast to the
//! rows that are looked up.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::domain::Domain;
use super::proto::{GraphProto, NodeProto, TensorProto};
use super::small_floats;
use crate::error::Result;
use crate::graph::{Graph, Origin};
use crate::ops::elementwise::Cast;
use crate::tensor::DType;

fn is_half_matrix(tensor: &TensorProto) -> bool {
    let format = small_floats::format(tensor.data_type.into());
    format.is_some_and(|format| format.dtype == Some(DType::F16)) && tensor.dims.len() >= 2
}

/// Turns the `Constant` nodes that could hold a table into initializers, which [`find`] looks at.
/// `opsets` has an entry for each node, and still does afterwards.
pub(super) fn hoist_constants(proto: &mut GraphProto, opsets: &mut Vec<i64>) {
    let inputs: HashSet<&String> = proto.input.iter().map(|input| &input.name).collect();
    let table = |node: &NodeProto| {
        let ([], [name], [value]) = (&node.input[..], &node.output[..], &node.attribute[..]) else {
            return None;
        };
        let is_constant = Domain::new(&node.domain) == Some(Domain::Standard)
            && node.op_type == "Constant"
            && value.name == "value";
        // A clash with an input is an error in a node, but would be a default in an initializer.
        let tensor = value.t.as_deref().filter(|_| is_constant && !inputs.contains(name))?;
        is_half_matrix(tensor).then(|| TensorProto { name: name.clone(), ..tensor.clone() })
    };
    for (node, opset) in std::mem::take(&mut proto.node).into_iter().zip(std::mem::take(opsets)) {
        if let Some(table) = table(&node) {
            proto.initializer.push(table);
        } else {
            proto.node.push(node);
            opsets.push(opset);
        }
    }
}

/// The float16 initializers that only `Gather` reads, directly or through a `Cast`.
pub(super) fn find(proto: &GraphProto) -> BTreeSet<&str> {
    let halves = proto.initializer.iter().filter(|tensor| is_half_matrix(tensor));
    let mut names: BTreeSet<&str> = halves.map(|tensor| &*tensor.name).collect();
    if names.is_empty() {
        return names;
    }
    let mut readers = HashMap::<&str, Vec<(&NodeProto, usize)>>::new();
    for node in &proto.node {
        for (position, input) in node.input.iter().enumerate() {
            readers.entry(input).or_default().push((node, position));
        }
    }
    let is_lookup =
        |&(node, position): &(&NodeProto, usize)| node.op_type == "Gather" && position == 0;
    let cast_tables: HashSet<&str> = (readers.iter())
        .filter_map(|(&name, readers)| readers.iter().all(is_lookup).then_some(name))
        .collect();
    let is_cast_for_lookups = |node: &NodeProto| {
        node.op_type == "Cast" && node.output.iter().all(|name| cast_tables.contains(&**name))
    };
    names.retain(|name| {
        let serves_lookups =
            |reader: &(&NodeProto, usize)| is_lookup(reader) || is_cast_for_lookups(reader.0);
        readers.get(name).is_some_and(|readers| readers.iter().all(serves_lookups))
    });
    names
}

/// Casts each of these constants to float32, and points its name at the result.
pub(super) fn add_casts(graph: &mut Graph, names: &BTreeSet<&str>) -> Result<()> {
    for &name in names {
        let origin = Arc::new(Origin { name: name.to_owned(), operator: "Cast".into() });
        let widened = graph.add(&origin, Cast(DType::F32), &[graph.names[name]])?;
        graph.names.insert(name.to_owned(), widened);
    }
    Ok(())
}
