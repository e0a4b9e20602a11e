//! The graph of a plan, for another number of samples.
//!
//! A value is either shared by the samples, or holds them one after another in memory, and so along its
//! first axis. A reshape keeps that order whatever sizes the file gave it. Every other operator has to
//! [say](crate::ops::Operator::sample_rule) that it keeps the samples apart.

use std::sync::Arc;

use super::{Graph, Node, Value};
use crate::ops::shape::{Gather, ReshapeTo, Transpose};
use crate::ops::{Kind, List, Operator, Role, SampleRule, resolve_axis};
use crate::tensor::{Shape, Tensor, TensorType};

struct Rebuild<'a> {
    source: &'a Graph,
    graph: Graph,
    /// How many samples each of those has.
    from: usize,
    to: usize,
    /// For each value of the source, whether it holds samples.
    has_samples: Vec<bool>,
}

impl Graph {
    /// This graph with `to` samples in place of `from`, in the inputs that are `cut` and in every output.
    /// `None` unless all of its types are known, and the samples are known to stay apart.
    pub(crate) fn with_samples(&self, cut: &[bool], from: usize, to: usize) -> Option<Self> {
        let (mut graph, has_samples) = (self.clone(), vec![false; self.value_count()]);
        let nodes = graph.take_nodes();
        let mut rebuild = Rebuild { source: self, graph, from, to, has_samples };
        for (input, _) in self.inputs.iter().zip(cut).filter(|(_, is_cut)| **is_cut) {
            rebuild.mark(input.value)?;
        }
        nodes.into_iter().try_for_each(|node| rebuild.add(node))?;
        let Rebuild { graph, has_samples, .. } = rebuild;
        self.outputs.iter().all(|output| has_samples[output.value.0]).then_some(graph)
    }

    /// Lets each layer take the kernel that suits its input's shape now, if there is memory for that.
    pub(crate) fn choose_kernels(&mut self) {
        for mut node in self.take_nodes() {
            let mut memory = self.memory;
            if let Kind::Layer(layer) = node.op.kind()
                && layer.takes_levels()
                && let Ok(packed) = layer.prepare(&mut memory, self.shape_of(node.inputs[0]))
            {
                (node.op, self.memory) = (Arc::new(packed), memory);
            }
            self.push(node);
        }
    }
}

impl Rebuild<'_> {
    /// The new type of a value that holds samples.
    fn resized(&self, value: Value) -> Option<TensorType> {
        let mut known =
            self.source.type_of(value).filter(|known| !known.shape.contains(&0))?.clone();
        let rows = known.shape.first_mut().filter(|rows| rows.is_multiple_of(self.from))?;
        *rows = (*rows / self.from).checked_mul(self.to)?;
        known.check().is_ok().then_some(known)
    }

    fn mark(&mut self, value: Value) -> Option<()> {
        self.has_samples[value.0] = true;
        self.graph.set_type(value, self.resized(value)?);
        Some(())
    }

    fn add(&mut self, mut node: Node) -> Option<()> {
        let source = self.source;
        if node.bodies.is_some() || matches!(node.op.role(), Role::Stateful(_)) {
            return None;
        }
        let given: List<bool> = node.inputs.iter().map(|input| self.has_samples[input.0]).collect();
        if !given.contains(&true) {
            // Each part of a batch would repeat the work that is now done once.
            let is_free = self.from == 1 || matches!(node.op.role(), Role::Reshape);
            return is_free.then(|| self.graph.push(node));
        }
        let output = source.shape_of(node.outputs[0])?;
        if let Some(moved) = self.on_later_axes(&node, &given) {
            node.inputs[0] = self.apply_to_each(&node, moved)?;
        } else if !matches!(node.op.role(), Role::Reshape) {
            let operands = source.operands(&node)?;
            let rule = node.op.sample_rule(&operands);
            for (at, operand) in operands.iter().enumerate() {
                let needs_samples = match &rule {
                    SampleRule::Unknown => return None,
                    SampleRule::First => at == 0,
                    SampleRule::All => true,
                    SampleRule::These(inputs) => inputs[at],
                    SampleRule::Broadcast => {
                        operand.rank() == output.len()
                            && operand.shape.first() == output.first()
                            && (given[at] || output.first() != Some(&1))
                    }
                };
                match (given[at], needs_samples) {
                    (true, false) => return None,
                    (false, true) => node.inputs[at] = self.repeated(node.inputs[at])?,
                    _ => {}
                }
            }
            return self.push(node);
        }
        node.op = Arc::new(ReshapeTo(self.resized(node.outputs[0])?.shape));
        node.inputs.truncate(1);
        self.push(node)
    }

    /// Appends a node, if it gives the types that its samples should have.
    fn push(&mut self, node: Node) -> Option<()> {
        let types = node.infer(&self.graph.operands(&node)?).ok()?;
        for (&output, known) in node.outputs.iter().zip(&types) {
            self.mark(output).filter(|()| self.graph.type_of(output) == Some(known))?;
        }
        self.graph.push(node);
        Some(())
    }

    /// For a node that moves or picks along the first axis of a single sample, an operator that does the
    /// same behind a new first axis.
    fn on_later_axes(&self, node: &Node, given: &[bool]) -> Option<Arc<dyn Operator>> {
        let rank = self.source.shape_of(node.inputs[0]).filter(|_| self.from == 1)?.len();
        match (node.op.kind(), given) {
            (Kind::Transpose(transpose), _) => {
                let axes = transpose.axes(rank).ok().filter(|axes| axes[0] != 0)?;
                let later = axes.iter().map(|axis| axis + 1);
                Some(Arc::new(Transpose::Axes([0].into_iter().chain(later).collect())))
            }
            (Kind::Gather { axis }, [true, false]) if resolve_axis(axis, rank).ok()? == 0 => {
                Some(Arc::new(Gather { axis: 1 }))
            }
            _ => None,
        }
    }

    /// Applies `op` to the node's inputs, of which the first gets a new first axis for the samples.
    fn apply_to_each(&mut self, node: &Node, op: Arc<dyn Operator>) -> Option<Value> {
        let (mut inputs, mut shape) = (node.inputs.clone(), Shape::from_slice(&[self.to]));
        shape.extend_from_slice(self.source.shape_of(inputs[0])?);
        inputs[0] = self.graph.add(&node.origin, ReshapeTo(shape), &inputs[..1]).ok()?;
        Some(self.graph.add_node(&node.origin, op, &inputs, 1).ok()?[0])
    }

    /// A constant that is the same for each of the source's samples, with a copy for each new one.
    fn repeated(&mut self, value: Value) -> Option<Value> {
        let (bytes, known) = (self.source.constant(value)?.as_bytes(), self.resized(value)?);
        let first = &bytes[..bytes.len() / self.from];
        if !bytes.chunks(first.len()).all(|other| other == first) {
            return None;
        }
        let mut copies =
            Tensor::zeros_within(&mut { self.graph.memory }, known.dtype, &known.shape).ok()?;
        copies
            .view_mut()
            .as_bytes_mut()
            .chunks_mut(first.len())
            .for_each(|copy| copy.copy_from_slice(first));
        Some(self.graph.add_constant(copies))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Origin, Terminal};
    use crate::limits::Memory;
    use crate::ops::normalize::Softmax;
    use crate::tensor::DType;

    /// The output's shape with `to` samples, of a reshape to `[6, 4]` and a softmax along `axis`.
    fn output_shape(axis: i64, from: usize, to: usize) -> Option<Vec<usize>> {
        let mut graph = Graph::new(Memory::UNLIMITED);
        let origin = Arc::new(Origin { name: String::new(), operator: String::new() });
        let x = graph.add_input("x");
        graph.set_type(x, TensorType::new(DType::F32, &[from, 24 / from]));
        let rows = graph.add(&origin, ReshapeTo([6, 4][..].into()), &[x]).unwrap();
        let softmax = Softmax { axis, spans_later_axes: false, gives_logarithm: false };
        let y = graph.add(&origin, softmax, &[rows]).unwrap();
        graph.outputs.push(Terminal::untyped("y", y));
        Some(graph.with_samples(&[true], from, to)?.shape_of(y)?.to_vec())
    }

    #[test]
    fn samples_must_have_rows_of_their_own() {
        assert_eq!(output_shape(1, 1, 5), Some(vec![30, 4]));
        assert_eq!(output_shape(1, 3, 2), Some(vec![4, 4]));
        assert_eq!(output_shape(1, 4, 2), None);
        assert_eq!(output_shape(0, 1, 5), None);
    }
}
