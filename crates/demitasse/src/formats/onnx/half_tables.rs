//! Float16 embedding tables, which are not widened as they are read, as other weights are.
//!
//! Such a table enters the graph as it is stored, behind a cast. A pass then moves that cast to the
//! rows that are looked up.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::proto::{GraphProto, NodeProto};
use super::small_floats;
use crate::error::Result;
use crate::graph::{Graph, Origin};
use crate::ops::elementwise::Cast;
use crate::tensor::DType;

/// The float16 initializers that only `Gather` reads, directly or through a `Cast`.
pub(super) fn find(proto: &GraphProto) -> BTreeSet<&str> {
    let is_half = |code: i32| {
        small_floats::format(code.into()).is_some_and(|format| format.dtype == Some(DType::F16))
    };
    let halves = proto.initializer.iter().filter(|it| is_half(it.data_type) && it.dims.len() >= 2);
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

/// Has the name of each of these constants stand for its values as float32.
pub(super) fn add_casts(graph: &mut Graph, names: &BTreeSet<&str>) -> Result<()> {
    for &name in names {
        let origin = Arc::new(Origin { name: name.to_owned(), operator: "Cast".into() });
        let widened = graph.add(&origin, Cast(DType::F32), &[graph.names[name]])?;
        graph.names.insert(name.to_owned(), widened);
    }
    Ok(())
}
