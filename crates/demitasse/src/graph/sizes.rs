//! What follows from the shapes of a graph's inputs alone.

use std::collections::HashMap;

use super::{Graph, Value};
use crate::context::Context;
use crate::error::{Result, Signal};
use crate::ops::{List, Operand, Role, evaluate_as};
use crate::tensor::{Tensor, TensorType, TensorView};

/// The most elements of a value that is computed from shapes. Larger ones wait for the run.
const MAX_LEN: usize = 64;

/// For each value of a graph that is not constant, its type, unless that depends on a run's values.
#[derive(Debug)]
pub(crate) struct Sizes {
    pub(super) types: Vec<Option<TensorType>>,
    /// The small values that follow from shapes, such as the arguments of reshapes.
    pub(super) values: HashMap<Value, Tensor>,
}

/// From the sizes of axes for some inputs to their sizes for others.
pub(super) type SizeMap = HashMap<usize, usize>;

impl Sizes {
    /// Checks every node of `graph` against inputs of these types.
    pub(crate) fn infer(cx: Context, graph: &Graph, inputs: &[TensorType]) -> Result<Self> {
        let mut sizes = Self { types: vec![None; graph.value_count()], values: HashMap::new() };
        for (input, given) in graph.inputs.iter().zip(inputs) {
            given.check().map_err(|error| error.within(format_args!("input {:?}", input.name)))?;
            sizes.types[input.value.0] = Some(given.clone());
        }
        for node in graph.nodes() {
            let known = |&input: &Value| {
                graph.constant(input).or(sizes.values.get(&input)).map(Tensor::view)
            };
            let typed = |input: &Value| sizes.types[input.0].as_ref().or(graph.type_of(*input));
            let operand =
                |input| known(input).map(Operand::from).or(typed(input).map(Operand::from));
            let Some(operands) = node.inputs.iter().map(operand).collect::<Option<List<_>>>()
            else {
                continue;
            };
            let types = match node.infer(&operands) {
                Err(error) if error.is(Signal::NeedsValues) => continue,
                types => types?,
            };
            let views: Option<List<TensorView>> = match node.op.role() {
                Role::Measure => {
                    node.inputs.iter().map(|input| typed(input).map(TensorView::hollow)).collect()
                }
                _ if types
                    .iter()
                    .any(|output| output.shape.iter().product::<usize>() > MAX_LEN) =>
                {
                    None
                }
                _ => node.inputs.iter().map(known).collect(),
            };
            let computed = views
                .map(|views| evaluate_as(cx.with_memory(graph.memory), &*node.op, &views, &types));
            let computed = computed.transpose().map_err(|error| error.within(&node.origin))?;
            drop(operands);
            sizes.values.extend(node.outputs.iter().copied().zip(computed.into_iter().flatten()));
            node.outputs
                .iter()
                .zip(types)
                .for_each(|(output, known)| sizes.types[output.0] = Some(known));
        }
        Ok(sizes)
    }

    /// What each size becomes in `other`, if axes that have one size here also have one there, and a
    /// size of 1 or of a constant of `graph` stays as it is. So whatever a pass has concluded from
    /// equal sizes holds there too. No axis may become empty.
    pub(super) fn map_to(&self, other: &Self, graph: &Graph) -> Option<SizeMap> {
        let constants = graph.facts.iter().filter_map(|facts| facts.constant.as_ref());
        let mut map: SizeMap =
            constants.flat_map(Tensor::shape).chain([&1]).map(|&size| (size, size)).collect();
        for pair in self.types.iter().zip(&other.types) {
            let (own, other) = match pair {
                (None, None) => continue,
                (Some(own), Some(other))
                    if own.dtype == other.dtype && own.shape.len() == other.shape.len() =>
                {
                    (own, other)
                }
                _ => return None,
            };
            for (&from, &to) in own.shape.iter().zip(&other.shape) {
                if *map.entry(from).or_insert(to) != to || (from == 0) != (to == 0) {
                    return None;
                }
            }
        }
        Some(map)
    }

    pub(super) fn has_size(&self, size: usize) -> bool {
        self.types.iter().flatten().any(|known| known.shape.contains(&size))
    }
}
