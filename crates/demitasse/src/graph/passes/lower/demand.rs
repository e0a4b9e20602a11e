//! Which values would do good as levels.

use std::collections::HashMap;

use super::staircase::Staircase;
use crate::context::Context;
use crate::graph::{Graph, Node, Value};
use crate::ops::{Kind, Role};
use crate::tensor::DType;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Demand {
    /// No layer reads it, but its quantizer can fuse into the layer before it, or become a table.
    Welcome,
    /// A layer can use the levels, which is worth a step of its own.
    Needed,
}

#[derive(Default)]
pub(super) struct Demands {
    pub demands: HashMap<Value, Demand>,
    /// Those that end at the values in demand.
    pub staircases: HashMap<Value, Staircase>,
}

impl Demands {
    pub(super) fn find(cx: Context, graph: &mut Graph) -> Self {
        graph.count_readers();
        let mut found = Self::default();
        for node in graph.nodes().iter().rev() {
            match node.op.kind() {
                Kind::Layer(layer) if layer.wants_levels() => {
                    found.raise(&node.inputs, Demand::Needed)
                }
                Kind::DequantizeLinear => found.raise(&node.outputs, Demand::Welcome),
                _ => {}
            }
            for output in
                node.outputs.iter().filter(|&&output| !graph.has_dtype(output, DType::F32))
            {
                found.demands.remove(output);
            }
            let demands = node.outputs.iter().filter_map(|output| found.demands.get(output));
            let Some(&demand) = demands.max() else { continue };
            if let Some(staircase) = Staircase::ending_at(cx, graph, node.outputs[0]) {
                found.raise(&[staircase.source], Demand::Welcome);
                found.staircases.insert(node.outputs[0], staircase);
            } else if keeps_to_a_grid(node) {
                found.raise(&node.inputs, demand);
            }
        }
        found
    }

    fn raise(&mut self, values: &[Value], demand: Demand) {
        for &value in values {
            self.demands
                .entry(value)
                .and_modify(|known| *known = demand.max(*known))
                .or_insert(demand);
        }
    }
}

/// Whether few distinct values in the inputs mean few in the output.
fn keeps_to_a_grid(node: &Node) -> bool {
    matches!(node.op.role(), Role::Select | Role::Reshape | Role::Pointwise(_))
        || matches!(
            node.op.kind(),
            Kind::Concat { .. }
                | Kind::Pad(_)
                | Kind::Resize(_)
                | Kind::AveragePool(_)
                | Kind::GlobalPool(_)
                | Kind::Reduce(_)
        )
}
