//! A graph made ready for one set of input types.

use std::collections::HashMap;
use std::sync::Arc;

use super::cache::Cache;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::{List, Role};
use crate::tensor::{Tensor, TensorType, reserve};

/// How many plans for parts of batches each plan keeps.
const CACHED_PARTS: usize = 32;

pub(super) struct Plan {
    pub graph: Graph,
    pub inputs: Vec<TensorType>,
    pub is_optimized: bool,
    /// For each node, the values that nothing reads after it.
    pub last_uses: Vec<Vec<Value>>,
    /// The least memory that a run's buffers take at once.
    pub peak_bytes: usize,
    /// The memory that the plan's own constants and packed weights take.
    pub own_bytes: usize,
    pub planners: Arc<Planners>,
    pub parts: Cache<PartPlan>,
}

/// A plan, derived for another number of samples in the inputs that are `cut`.
pub(super) struct PartPlan {
    pub samples: usize,
    pub cut: List<bool>,
    /// `None` if the samples are not known to stay apart.
    pub plan: Option<Box<Plan>>,
}

/// Makes and keeps the plans of a body.
pub(super) trait Planner: Send + Sync {
    fn plan(&self, cx: Context, inputs: &[TensorType]) -> Result<Arc<Plan>>;
}

/// The planners of a graph's nodes, by the address of the bodies, which every copy of a node shares.
#[derive(Default)]
pub(super) struct Planners(HashMap<usize, Vec<Box<dyn Planner>>>);

impl Planners {
    pub(super) fn new(graph: &Graph, make: impl Fn(&Node, &Graph) -> Box<dyn Planner>) -> Self {
        let of_node = |node: &Node| {
            let bodies = node.bodies.as_deref()?;
            Some((bodies.as_ptr().addr(), bodies.iter().map(|body| make(node, body)).collect()))
        };
        Self(graph.nodes().iter().filter_map(of_node).collect())
    }

    /// One for each of a node's bodies.
    pub(super) fn of(&self, bodies: &[Graph]) -> &[Box<dyn Planner>] {
        &self.0[&bodies.as_ptr().addr()]
    }
}

impl Plan {
    /// Takes a graph that has been made for `inputs`.
    pub(super) fn new(graph: Graph, inputs: &[TensorType], optimize: bool) -> Result<Self> {
        let mut is_read_later = vec![false; graph.value_count()];
        graph.outputs.iter().for_each(|output| is_read_later[output.value.index()] = true);
        let mut last_uses = vec![Vec::new(); graph.nodes().len()];
        for (node, last_uses) in graph.nodes().iter().zip(&mut last_uses).rev() {
            let touched = node.inputs.iter().chain(&node.outputs);
            last_uses.extend(
                touched.filter(|value| !std::mem::replace(&mut is_read_later[value.index()], true)),
            );
        }
        let peak_bytes = peak_bytes(&graph, &last_uses)?;
        Ok(Self {
            graph,
            inputs: inputs.to_vec(),
            is_optimized: optimize,
            last_uses,
            peak_bytes,
            own_bytes: 0,
            planners: Arc::default(),
            parts: Cache::new(CACHED_PARTS),
        })
    }

    /// Pairs the results of a run with their names.
    pub(super) fn name(&self, outputs: Vec<Tensor>) -> Vec<(String, Tensor)> {
        self.graph.outputs.iter().map(|output| output.name.clone()).zip(outputs).collect()
    }
}

/// Refuses a plan whose buffers cannot fit, before a run allocates the first of them. Only the run
/// can count a buffer whose shape depends on values, or a copy that it may be able to avoid.
fn peak_bytes(graph: &Graph, last_uses: &[Vec<Value>]) -> Result<usize> {
    let (mut memory, mut least_room) = (graph.memory, graph.memory.room());
    let mut held = vec![0; graph.value_count()];
    for (node, last_uses) in graph.nodes().iter().zip(last_uses) {
        if let Role::Reshape | Role::Update = node.op.role() {
            held.swap(node.inputs[0].index(), node.outputs[0].index());
        } else {
            for &output in &node.outputs {
                let Some(known) = graph.type_of(output) else { continue };
                held[output.index()] = reserve(&mut memory, known.dtype, &known.shape)
                    .map_err(|error| error.within(&node.origin))?;
            }
        }
        least_room = least_room.min(memory.room());
        last_uses.iter().for_each(|value| memory.give_back(held[value.index()]));
    }
    Ok(graph.memory.room() - least_room)
}
