//! A graph that is optimized once, for inputs of many shapes.
//!
//! The passes need shapes, so they work on an example. In it, each open size is an odd number that
//! equals no other size by chance. The result then holds for any inputs whose sizes are equal wherever
//! the example's are, which [`Template::serves`] checks. Making it theirs takes only shape inference.

use std::sync::Arc;

use super::sizes::{SizeMap, Sizes};
use super::{Graph, Node, Terminal, Value, passes};
use crate::context::Context;
use crate::error::Result;
use crate::ops::shape::ReshapeTo;
use crate::ops::{Kind, Role};
use crate::tensor::{Tensor, TensorType};

/// What open sizes are changed to, or multiplied by. Any further open sizes are taken as fixed.
const PRIMES: [usize; 12] = [37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83];

/// For an axis that cannot be as long as those.
const SMALL_PRIMES: [usize; 3] = [13, 7, 5];

pub(crate) struct Template {
    graph: Graph,
    /// For each value of `graph`, the value of the source that it was, or a number beyond those.
    sources: Vec<Value>,
    example: Sizes,
    /// The values of the example that the passes took for constants.
    fixed_values: Vec<Value>,
    /// The sizes that no input changes.
    constant_sizes: SizeMap,
    is_optimized: bool,
}

impl Template {
    /// A template of `source` that serves the `given` sizes, which are those for `inputs`.
    pub(crate) fn new(
        cx: Context,
        source: &Graph,
        inputs: &[TensorType],
        given: &Sizes,
        optimize: bool,
    ) -> Result<Self> {
        let mut example = Sizes::infer(cx, source, &example_inputs(cx, source, inputs, given))?;
        let (mut graph, constant_sizes) = (source.clone(), SizeMap::of_constants(source));
        let map = example.map_to(given, constant_sizes.clone()).expect("the example was chosen so");
        graph.open_sizes = map.changed().collect();
        for (index, known) in example.types.iter().enumerate() {
            known.iter().for_each(|known| graph.set_type(Value(index), known.clone()));
        }
        let mut fixed_values = Vec::new();
        for node in graph.take_nodes() {
            // A value that grows with an open size may be too large to follow from other shapes.
            let pair = |output: &Value| {
                example.values[output.0].as_ref().zip(given.values[output.0].as_ref())
            };
            if !node
                .outputs
                .iter()
                .all(|output| pair(output).is_some_and(|(own, given)| own.shape() == given.shape()))
            {
                node.outputs.iter().for_each(|output| example.values[output.0] = None);
                graph.push(node);
                continue;
            }
            for (&output, (own, given)) in
                node.outputs.iter().zip(node.outputs.iter().filter_map(pair))
            {
                if are_equal(own, given) {
                    graph.set_constant(output, own.clone());
                    fixed_values.push(output);
                } else {
                    graph.facts[output.0].example = Some(own.clone());
                }
            }
        }
        for node in graph.take_nodes() {
            graph.push(with_fixed_shape(&graph, node, &SizeMap::default()));
        }
        passes::optimize(cx, &mut graph, optimize)?;
        let sources = graph.renumber();
        Ok(Self { graph, sources, example, fixed_values, constant_sizes, is_optimized: optimize })
    }

    /// Whether the template is right for these sizes of its source.
    pub(crate) fn serves(&self, sizes: &Sizes) -> bool {
        self.map_to(sizes).is_some()
    }

    /// The graph for sizes that the template serves, with its types known and its weights packed.
    pub(crate) fn instantiate(&self, cx: Context, sizes: &Sizes) -> Result<Graph> {
        let map = self.map_to(sizes).expect("the template serves these sizes");
        let mut graph = self.graph.clone();
        graph.open_sizes.clear();
        let nodes = graph.take_nodes();
        for (index, source) in self.sources.iter().enumerate() {
            let facts = &mut graph.facts[index];
            if facts.example.take().is_some() {
                graph.set_constant(
                    Value(index),
                    sizes.values[source.0].clone().expect("it is served"),
                );
            } else if facts.constant.is_none() {
                facts.known_type = sizes.types.get(source.0).cloned().flatten();
            }
        }
        for node in nodes {
            let mut node = with_fixed_shape(&self.graph, node, &map);
            graph.infer(&node)?;
            // Do not cache packed weights for the NaN fallback plan.
            if let (Kind::Layer(layer), true) = (node.op.kind(), self.is_optimized) {
                cx.check_stop()?;
                let mut memory = graph.memory;
                let packed = layer.prepare(&mut memory, graph.shape_of(node.inputs[0]));
                node.op = Arc::new(packed.map_err(|error| error.within(&node.origin))?);
                graph.memory = memory;
            }
            graph.push(node);
        }
        Ok(graph)
    }

    fn map_to(&self, sizes: &Sizes) -> Option<SizeMap> {
        let (own, other) = (&self.example.values, &sizes.values);
        let has_values = own.iter().zip(other).all(|(own, other)| own.is_none() || other.is_some());
        let is_kept = |value: &Value| {
            own[value.0].as_ref().zip(other[value.0].as_ref()).is_some_and(|(a, b)| are_equal(a, b))
        };
        let map = (has_values && self.fixed_values.iter().all(is_kept))
            .then(|| self.example.map_to(sizes, self.constant_sizes.clone()))?;
        map.filter(|map| map.changed().all(|size| !self.graph.is_fixed(size)))
    }
}

fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    a.shape() == b.shape() && a.as_bytes() == b.as_bytes()
}

/// Gives a reshape whose result is known in `graph` that shape, with its sizes changed by `map`.
fn with_fixed_shape(graph: &Graph, mut node: Node, map: &SizeMap) -> Node {
    if let Role::Reshape = node.op.role()
        && let Some(shape) = graph.shape_of(node.outputs[0])
    {
        node.op = Arc::new(ReshapeTo(shape.iter().map(|&size| map.get(size)).collect()));
        node.inputs.truncate(1);
    }
    node
}

/// `inputs`, with as many of their open sizes changed as the graph takes.
fn example_inputs(
    cx: Context,
    graph: &Graph,
    inputs: &[TensorType],
    given: &Sizes,
) -> Vec<TensorType> {
    let mut example = inputs.to_vec();
    let is_new = |prime: &usize| !given.has_size(*prime);
    let mut used = Vec::new();
    let is_general = |example: &[TensorType]| {
        Sizes::infer(cx, graph, example)
            .is_ok_and(|sizes| sizes.map_to(given, SizeMap::of_constants(graph)).is_some())
    };
    // Axes with different names are free to differ, unless the file has named them carelessly.
    for heeds_names in [true, false] {
        for axes in open_axes(&graph.inputs, inputs, heeds_names) {
            let size = inputs[axes[0].0].shape[axes[0].1];
            if axes.iter().any(|&(input, axis)| example[input].shape[axis] != size) {
                continue;
            }
            // A sequence may have a greatest length, and an image's side may have to stay divisible.
            let is_free = |prime: &usize| is_new(prime) && !used.contains(prime);
            let large = PRIMES.into_iter().filter(is_free).take(2);
            let large =
                large.flat_map(|prime| [(prime, prime), (prime, size.saturating_mul(prime))]);
            let small = SMALL_PRIMES.into_iter().filter(is_free).map(|prime| (prime, prime));
            let with_size = |(prime, size)| {
                let mut changed = example.clone();
                axes.iter().for_each(|&(input, axis)| changed[input].shape[axis] = size);
                is_general(&changed).then_some((prime, changed))
            };
            if let Some((prime, changed)) = large.chain(small).find_map(with_size) {
                example = changed;
                used.push(prime);
            }
        }
    }
    example
}

/// The first few groups of open axes, each as an input and an axis, that have one size and one name.
fn open_axes(
    declared: &[Terminal],
    inputs: &[TensorType],
    heeds_names: bool,
) -> Vec<Vec<(usize, usize)>> {
    let (mut keys, mut groups) = (Vec::new(), Vec::<Vec<_>>::new());
    for (input, (declared, given)) in declared.iter().zip(inputs).enumerate() {
        for (axis, &size) in given.shape.iter().enumerate() {
            let key = (
                size,
                declared.size_names.get(axis).and_then(Option::as_ref).filter(|_| heeds_names),
            );
            match keys.iter().position(|known| *known == key) {
                _ if declared
                    .shape
                    .as_ref()
                    .is_some_and(|shape| shape.get(axis) != Some(&None)) => {}
                Some(group) => groups[group].push((input, axis)),
                None if keys.len() < PRIMES.len() => {
                    keys.push(key);
                    groups.push(vec![(input, axis)]);
                }
                None => {}
            }
        }
    }
    groups
}
