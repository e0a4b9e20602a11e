//! Takes the value of a straight-through estimator, without the terms that only carry its gradient.
//!
//! Training code writes a sign as `sign(x) - soft(x) + soft(x)`, in some order and for some `soft`, and
//! an exporter keeps it so. The rule here is that of algebra: a sum that depends on one value is opened
//! up, and equal terms cancel. If one term is left, and that is a step function, it stands for the sum.
//! In float the two differ by the rounding of what has cancelled.

use std::collections::{HashMap, HashSet};

use super::{have_one_shape, uncast};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::{Kind, List, Role};
use crate::tensor::DType;

/// The most sums that are opened up, in the search from one.
const MAX_SUMS: usize = 16;

/// Constants of up to so many bytes are compared by their contents.
const SMALL_BYTES: usize = 64;

pub(super) fn straight_through(_: Context, graph: &mut Graph) -> Result<()> {
    let mut visited = Visited::default();
    graph.rewrite(|graph, node| {
        let (Role::Pointwise(_), &[result]) = (node.op.role(), &node.outputs[..]) else {
            return Ok(None);
        };
        visited.note(graph, node);
        let is_candidate = graph.has_dtype(result, DType::F32)
            && visited.roots.contains_key(&result)
            && !visited.steps.contains(&result);
        let step = is_candidate.then(|| visited.last_term(graph, node)).flatten();
        Ok(step.filter(|&step| have_one_shape(graph, step, result)))
    })
}

/// What is known of the pointwise nodes so far.
#[derive(Default)]
struct Visited {
    /// The first value that was computed in each way: by an operator with its settings, from some inputs.
    firsts: HashMap<(String, List<Value>), Value>,
    /// For a value, the first that is sure to equal it. An exporter may write `soft(x)` out twice.
    twins: HashMap<Value, Value>,
    /// The place of each result in the order of the nodes.
    places: HashMap<Value, usize>,
    /// For a function of one value and constants, that value.
    roots: HashMap<Value, Value>,
    /// The results of step functions.
    steps: HashSet<Value>,
}

impl Visited {
    fn note(&mut self, graph: &Graph, node: &Node) {
        let result = node.outputs[0];
        for &input in &node.inputs {
            if let Some(constant) =
                graph.constant(input).filter(|own| own.as_bytes().len() <= SMALL_BYTES)
            {
                let contents =
                    format!("{:?}", (constant.dtype(), constant.shape(), constant.as_bytes()));
                self.twins
                    .insert(input, *self.firsts.entry((contents, List::new())).or_insert(input));
            }
        }
        let way =
            (format!("{:?}", node.op), node.inputs.iter().map(|&input| self.twin(input)).collect());
        self.twins.insert(result, *self.firsts.entry(way).or_insert(result));
        self.places.insert(result, self.places.len());

        let variables = || node.inputs.iter().filter(|&&input| graph.constant(input).is_none());
        let mut roots = variables().map(|input| *self.roots.get(input).unwrap_or(input));
        if let Some(root) = roots.next().filter(|&first| roots.all(|root| root == first)) {
            self.roots.insert(result, root);
        }
        let rounds =
            matches!(node.op.kind(), Kind::Rounding | Kind::Compare(_) | Kind::QuantizeLinear);
        if rounds || variables().all(|input| self.steps.contains(input)) {
            self.steps.insert(result);
        }
    }

    fn twin(&self, value: Value) -> Value {
        *self.twins.get(&value).unwrap_or(&value)
    }

    /// The step function that is left of a `sum` once its other terms have cancelled.
    fn last_term<'a>(&self, graph: &'a Graph, mut sum: &'a Node) -> Option<Value> {
        // Each term, and how many times it is added.
        let (mut terms, mut count) = (Vec::<(Value, i32)>::new(), 1);
        for _ in 0..MAX_SUMS {
            for (&input, &sign) in sum.inputs.iter().zip(signs(sum)?) {
                let input = uncast(graph, input).unwrap_or(input);
                match terms.iter_mut().find(|(term, _)| self.twin(*term) == self.twin(input)) {
                    Some((_, own)) => *own += sign * count,
                    None => terms.push((input, sign * count)),
                }
            }
            terms.retain(|&(_, count)| count != 0);
            if let [(term, 1)] = terms[..]
                && self.steps.contains(&term)
            {
                return Some(term);
            }
            // The latest is opened first, so that no term is opened before its opposite has come up.
            let opens = |&at: &usize| {
                !self.steps.contains(&terms[at].0)
                    && graph.producer(terms[at].0).and_then(signs).is_some()
            };
            let latest =
                (0..terms.len()).filter(opens).max_by_key(|&at| self.places.get(&terms[at].0))?;
            let (term, own) = terms.swap_remove(latest);
            (sum, count) = (graph.producer(term)?, own);
        }
        None
    }
}

/// The sign of each input, if a node adds them up.
fn signs(node: &Node) -> Option<&'static [i32]> {
    match node.op.kind() {
        Kind::Add => Some(&[1, 1]),
        Kind::Sub => Some(&[1, -1]),
        Kind::Neg => Some(&[-1]),
        _ => None,
    }
}
