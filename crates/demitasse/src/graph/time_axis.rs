//! Whether an input's first axis counts the time steps of a recurrent layer.
//!
//! The axis is followed node by node, by doubling it and seeing which axes of the results grow. That
//! needs no rule for each operator. But a file may have the size built in, as in a reshape, and then
//! the trail is lost: from there on, any axis of size 1 may be the one.

use super::{Graph, Node, Origin, Sizes, Value};
use crate::ops::{Kind, List, Operand, Role};
use crate::tensor::TensorType;

/// The axes of a recurrent operator's first input.
const SEQUENCES: usize = 0;
const STEPS: usize = 1;

/// Where the followed axis may be, in a value that depends on the input.
#[derive(Clone, Default)]
struct Trail {
    axes: List<usize>,
    is_lost: bool,
    /// Whether other rows have been joined to it, as the past is to a stream. Then it is no batch.
    is_extended: bool,
}

impl Graph {
    pub(crate) fn is_recurrent(&self) -> bool {
        let steps = |node: &Node| matches!(node.op.kind(), Kind::Recurrent(_));
        self.nodes().iter().any(|node| steps(node) || has_recurrent_body(node))
    }

    /// A recurrent node whose steps may run along the first axis of `input`, which has size 1.
    pub(crate) fn stepping_along(&self, input: Value, sizes: &Sizes) -> Option<&Origin> {
        let mut trails: Vec<Option<Trail>> = vec![None; self.value_count()];
        trails[input.0] = Some(Trail { axes: List::from_elem(0, 1), ..Trail::default() });
        for node in self.nodes() {
            let given: List<_> = node.inputs.iter().map(|input| trails[input.0].as_ref()).collect();
            if matches!(node.op.role(), Role::Measure) || given.iter().all(Option::is_none) {
                continue;
            }
            let found = match (node.op.kind(), given[0]) {
                (Kind::Recurrent(_), Some(trail)) => {
                    let is_unknown = sizes.types[node.inputs[0].0].is_none();
                    if trail.axes.contains(&STEPS) || trail.is_extended || is_unknown {
                        return Some(&node.origin);
                    }
                    let axes = List::from_elem(SEQUENCES, 1);
                    vec![Trail { axes, ..*trail }; node.outputs.len()]
                }
                // The trail is not followed into a body.
                _ if has_recurrent_body(node) => return Some(&node.origin),
                _ => self.follow(node, &given, sizes),
            };
            drop(given);
            for (output, mut trail) in node.outputs.iter().zip(found) {
                if let Some(known) = sizes.types[output.0].as_ref().filter(|_| trail.is_lost) {
                    trail.axes.extend((0..known.shape.len()).filter(|&at| known.shape[at] == 1));
                }
                trail.axes.sort_unstable();
                trail.axes.dedup();
                trails[output.0] = Some(trail);
            }
        }
        None
    }

    /// The trail in each output of `node`, from those in its inputs.
    fn follow(&self, node: &Node, given: &[Option<&Trail>], sizes: &Sizes) -> Vec<Trail> {
        let results: Option<List<_>> =
            node.outputs.iter().map(|output| sizes.types[output.0].as_ref()).collect();
        let is_extended = given.iter().flatten().any(|trail| trail.is_extended);
        let start =
            |is_lost| vec![Trail { axes: List::new(), is_lost, is_extended }; node.outputs.len()];
        let Some((operands, results)) = sizes.operands(self, node).zip(results) else {
            return start(true);
        };
        // Where a batch of 1 is built in, a reshape's -1 is no sign of where the batch goes.
        let is_lost = matches!(node.op.kind(), Kind::Reshape(_))
            || given.iter().flatten().any(|trail| trail.is_lost);
        let is_reshape = matches!(node.op.role(), Role::Reshape);
        let mut found = start(is_lost);
        // A reshape reads only the shapes of its later inputs.
        let given = given.iter().take(if is_reshape { 1 } else { given.len() }).enumerate();
        for (input, trail) in given.filter_map(|(input, &trail)| Some((input, trail?))) {
            for &axis in &trail.axes {
                let grown = infer_doubled(node, &operands, input, axis);
                for (index, (trail, result)) in found.iter_mut().zip(&results).enumerate() {
                    let shape = &result.shape;
                    let grown = grown.as_ref().map(|grown| &grown[index].shape);
                    let mut axes: List<usize> = match grown {
                        Some(grown) if grown.len() == shape.len() => {
                            (0..shape.len()).filter(|&at| grown[at] != shape[at]).collect()
                        }
                        _ => List::new(),
                    };
                    trail.is_extended |= !is_lost
                        && matches!(node.op.kind(), Kind::Concat { .. } | Kind::Pad(_))
                        && shape.get(axis) > operands[input].shape.get(axis);
                    // A reshape that has a 1 in front has not merged the batch into a later axis.
                    if is_reshape && shape.first() == Some(&1) {
                        axes.retain(|at| shape[*at] == 1 || shape[..] == *operands[input].shape);
                    }
                    if axes.is_empty() {
                        trail.is_lost = true;
                        let stays = shape.get(axis) == Some(&operands[input].shape[axis]);
                        axes.extend((stays && !is_reshape).then_some(axis));
                    }
                    trail.axes.extend(axes);
                }
            }
        }
        found
    }
}

fn has_recurrent_body(node: &Node) -> bool {
    node.bodies.as_ref().is_some_and(|bodies| bodies.iter().any(Graph::is_recurrent))
}

/// The types of the node's results if one axis of one input is twice as long, and the node allows it.
fn infer_doubled(
    node: &Node,
    operands: &[Operand],
    input: usize,
    axis: usize,
) -> Option<List<TensorType>> {
    let mut doubled = operands[input].with_shape(operands[input].shape);
    doubled.shape[axis] = doubled.shape[axis].checked_mul(2)?;
    doubled.check().ok()?;
    let mut operands: List<Operand> = operands.iter().copied().collect();
    operands[input] = Operand::from(&doubled);
    node.infer(&operands).ok()
}
