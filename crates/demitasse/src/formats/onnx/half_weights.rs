//! Weights of float16 and bfloat16, which are not widened as they are read.
//!
//! They enter the graph as they are stored, behind a cast. A layer or a lookup then takes them at 16 bits,
//! and for any other reader the cast is folded.

use std::collections::HashSet;
use std::sync::Arc;

use super::domain::Domain;
use super::narrow::Narrow;
use super::proto::{GraphProto, NodeProto, TensorProto};
use super::small_floats;
use crate::error::Result;
use crate::graph::{Graph, Origin};
use crate::ops::elementwise::Cast;
use crate::tensor::DType;

/// Whether a tensor enters the graph at 16 bits.
pub(super) fn stays_half(tensor: &TensorProto) -> bool {
    let format = small_floats::format(tensor.data_type.into());
    format.is_some_and(|format| format.dtype.is_some()) && tensor.dims.len() >= 2
}

/// Turns the `Constant` nodes that hold such weights, or integers of 4 or 2 bits, into initializers.
/// `opsets` has an entry for each node, and still does afterwards.
pub(super) fn hoist_constants(proto: &mut GraphProto, opsets: &mut Vec<i64>) {
    let inputs: HashSet<&String> = proto.input.iter().map(|input| &input.name).collect();
    let weights = |node: &NodeProto| {
        let ([], [name], [value]) = (&node.input[..], &node.output[..], &node.attribute[..]) else {
            return None;
        };
        let is_constant = Domain::new(&node.domain) == Some(Domain::Standard)
            && node.op_type == "Constant"
            && value.name == "value";
        // A clash with an input is an error in a node, but would be a default in an initializer.
        let tensor = value.t.as_deref().filter(|_| is_constant && !inputs.contains(name))?;
        let is_weights = stays_half(tensor) || Narrow::new(tensor.data_type.into()).is_some();
        is_weights.then(|| TensorProto { name: name.clone(), ..tensor.clone() })
    };
    for (node, opset) in std::mem::take(&mut proto.node).into_iter().zip(std::mem::take(opsets)) {
        if let Some(weights) = weights(&node) {
            proto.initializer.push(weights);
        } else {
            proto.node.push(node);
            opsets.push(opset);
        }
    }
}

/// Casts each such initializer to float32, and points its name at the result.
pub(super) fn add_casts(graph: &mut Graph, initializers: &[TensorProto]) -> Result<()> {
    for TensorProto { name, .. } in initializers.iter().filter(|tensor| stays_half(tensor)) {
        let origin = Arc::new(Origin { name: name.clone(), operator: "Cast".into() });
        let widened = graph.add(&origin, Cast(DType::F32), &[graph.names[name]])?;
        graph.names.insert(name.clone(), widened);
    }
    Ok(())
}
