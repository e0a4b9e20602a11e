//! What follows from the shapes of a graph's inputs alone.

use super::{Graph, Node, Value};
use crate::context::Context;
use crate::error::{Result, Signal};
use crate::ops::control::Control;
use crate::ops::{Kind, List, Operand, Role, evaluate_as};
use crate::tensor::{Tensor, TensorType, TensorView};

/// The most elements of a value that is computed from shapes. Larger ones wait for the run.
const MAX_LEN: usize = 64;

/// For each value of a graph that is not constant, its type, unless that depends on a run's values.
#[derive(Debug)]
pub(crate) struct Sizes {
    pub(super) types: Vec<Option<TensorType>>,
    /// The small values that follow from shapes, such as the arguments of reshapes.
    pub(super) values: Vec<Option<Tensor>>,
}

/// From the sizes of axes for some inputs to their sizes for others. It is sorted.
#[derive(Clone, Debug, Default)]
pub(super) struct SizeMap(Vec<[usize; 2]>);

impl SizeMap {
    /// Keeps 1, and the sizes of the graph's constants.
    pub(super) fn of_constants(graph: &Graph) -> Self {
        let constants = graph.facts.iter().filter_map(|facts| facts.constant.as_ref());
        let mut pairs: Vec<_> =
            constants.flat_map(Tensor::shape).chain([&1]).map(|&size| [size; 2]).collect();
        pairs.sort_unstable();
        pairs.dedup();
        Self(pairs)
    }

    pub(super) fn get(&self, size: usize) -> usize {
        self.find(size).map_or(size, |place| self.0[place][1])
    }

    /// The sizes that become others.
    pub(super) fn changed(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter(|[from, to]| from != to).map(|pair| pair[0])
    }

    fn find(&self, size: usize) -> Result<usize, usize> {
        self.0.binary_search_by_key(&size, |pair| pair[0])
    }

    /// Tells whether `from` becomes nothing else.
    fn insert(&mut self, from: usize, to: usize) -> bool {
        match self.find(from) {
            Ok(place) => self.0[place][1] == to,
            Err(place) => {
                self.0.insert(place, [from, to]);
                true
            }
        }
    }
}

impl Sizes {
    /// Checks every node of `graph` against inputs of these types.
    pub(crate) fn infer(cx: Context, graph: &Graph, inputs: &[TensorType]) -> Result<Self> {
        let count = graph.value_count();
        let mut sizes = Self { types: vec![None; count], values: vec![None; count] };
        for (input, given) in graph.inputs.iter().zip(inputs) {
            given.check().map_err(|error| error.within(format_args!("input {:?}", input.name)))?;
            sizes.types[input.value.0] = Some(given.clone());
        }
        sizes.follow(cx, graph)
    }

    /// The types of the results of an `If` whose condition is known, and any values that follow too.
    fn of_branch(cx: Context, node: &Node, operands: &[Operand]) -> Result<Self> {
        let mut results = Self { types: Vec::new(), values: Vec::new() };
        let (Kind::Control(Control::If), Some(bodies), Some(Ok(condition))) =
            (node.op.kind(), &node.bodies, operands.first().map(Operand::values))
        else {
            return Ok(results);
        };
        let body = &bodies[usize::from(!Control::is_true(condition)?)];
        let count = body.value_count();
        let mut sizes = Self { types: vec![None; count], values: vec![None; count] };
        for (input, given) in body.inputs.iter().zip(&operands[1..]) {
            sizes.types[input.value.0] = Some(given.with_shape(given.shape));
            let small = given.values().ok().filter(|known| known.len() <= MAX_LEN);
            sizes.values[input.value.0] = small.map(|known| known.to_tensor()).transpose()?;
        }
        let sizes = sizes.follow(cx, body)?;
        for value in body.outputs.iter().map(|output| output.value) {
            let small = body.constant(value).filter(|known| known.len() <= MAX_LEN);
            results.types.push(sizes.types[value.0].as_ref().or(body.type_of(value)).cloned());
            results.values.push(sizes.values[value.0].as_ref().or(small).cloned());
        }
        Ok(results)
    }

    /// Adds what follows from the inputs, node by node.
    fn follow(self, cx: Context, graph: &Graph) -> Result<Self> {
        let mut sizes = self;
        for node in graph.nodes() {
            let tensor = |input: &Value| graph.constant(*input).or(sizes.values[input.0].as_ref());
            let known = |input| tensor(input).map(Tensor::view);
            let typed = |input: &Value| sizes.types[input.0].as_ref().or(graph.type_of(*input));
            let Some(operands) = sizes.operands(graph, node) else { continue };
            if node.bodies.is_some() {
                let results = Self::of_branch(cx, node, &operands);
                let Self { types, values } = results.map_err(|error| error.within(&node.origin))?;
                drop(operands);
                for ((output, known), value) in node.outputs.iter().zip(types).zip(values) {
                    (sizes.types[output.0], sizes.values[output.0]) = (known, value);
                }
                continue;
            }
            let types = match node.infer(&operands) {
                Err(error) if error.is(Signal::NeedsValues) => continue,
                types => types?,
            };
            let is_small = |output: &TensorType| output.shape.iter().product::<usize>() <= MAX_LEN;
            let evaluate = |views: Option<List<TensorView>>| {
                views.map(|views| {
                    evaluate_as(cx.with_memory(graph.memory), &*node.op, &views, &types)
                })
            };
            let computed = match node.op.role() {
                Role::Measure => evaluate(
                    node.inputs.iter().map(|input| typed(input).map(TensorView::hollow)).collect(),
                ),
                Role::Stateful(_) => None,
                _ if !types.iter().all(is_small) => None,
                Role::Reshape => tensor(&node.inputs[0])
                    .map(|x| types.iter().map(|output| x.reshape(&output.shape)).collect()),
                _ => evaluate(node.inputs.iter().map(known).collect()),
            };
            let computed = computed.transpose().map_err(|error| error.within(&node.origin))?;
            drop(operands);
            for (output, tensor) in node.outputs.iter().zip(computed.into_iter().flatten()) {
                sizes.values[output.0] = Some(tensor);
            }
            for (output, known) in node.outputs.iter().zip(types) {
                sizes.types[output.0] = Some(known);
            }
        }
        Ok(sizes)
    }

    /// What is known of a node's inputs, unless the type of one depends on a run's values.
    pub(super) fn operands<'a>(
        &'a self,
        graph: &'a Graph,
        node: &Node,
    ) -> Option<List<Operand<'a>>> {
        let operand = |&input: &Value| match graph.constant(input).or(self.values[input.0].as_ref())
        {
            Some(known) => Some(Operand::from(known.view())),
            None => self.types[input.0].as_ref().or(graph.type_of(input)).map(Operand::from),
        };
        node.inputs.iter().map(operand).collect()
    }

    /// Extends `map` by what each size becomes in `other`, if axes that have one size here also have one
    /// there. So whatever a pass has concluded from equal sizes holds there too. No axis may become empty.
    pub(super) fn map_to(&self, other: &Self, mut map: SizeMap) -> Option<SizeMap> {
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
                if !map.insert(from, to) || (from == 0) != (to == 0) {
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
