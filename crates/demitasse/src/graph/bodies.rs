//! Moving nodes into graphs of their own: the bodies that a file has, and the part of a graph that can be
//! planned only once a run has computed its sizes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Graph, Node, Sizes, Terminal, Value};
use crate::error::Result;
use crate::ops::control::Control;
use crate::ops::shape::ReshapeBy;
use crate::ops::{Kind, List, Role};

/// A body that is still in line.
#[derive(Default)]
struct Scope {
    inputs: Vec<Value>,
    nodes: Vec<Node>,
    results: Vec<Value>,
}

impl Graph {
    /// Gives each node the bodies that an importer wrote in line. A branch that a constant chooses stays.
    pub(super) fn nest(&mut self) -> Result<()> {
        const OPENED: &str = "an importer opens each body that it closes";
        if !self.nodes.iter().any(|node| matches!(node.op.kind(), Kind::Control(_))) {
            return Ok(());
        }
        let mut scopes = vec![Scope::default()];
        self.count_readers();
        for mut node in self.take_nodes() {
            let (own_inputs, count) = match node.op.kind() {
                Kind::Control(Control::Enter) => {
                    scopes.push(Scope { inputs: node.outputs[1..].into(), ..Scope::default() });
                    continue;
                }
                Kind::Control(Control::If) => (1, 2),
                Kind::Control(Control::Loop(op)) => (2 + op.carried, 1),
                _ => {
                    scopes.last_mut().expect(OPENED).nodes.push(node);
                    continue;
                }
            };
            let mut bodies = scopes.split_off(scopes.len() - count);
            let (ends, outer) = (&node.inputs[own_inputs..], scopes.last_mut().expect(OPENED));
            for (body, ends) in bodies.iter_mut().zip(ends.chunks(ends.len() / count)) {
                body.results = ends[1..].into();
            }
            node.inputs.truncate(own_inputs);
            match (node.op.kind(), self.constant(node.inputs[0])) {
                (Kind::Control(Control::If), Some(condition)) => {
                    let holds = Control::is_true(condition.view());
                    let holds = holds.map_err(|error| error.within(&node.origin))?;
                    outer.nodes.extend(inlined(&node, bodies.swap_remove(usize::from(!holds))));
                }
                (Kind::Control(Control::If), None) => {
                    bodies.iter_mut().for_each(|branch| self.sink(&outer.nodes, branch));
                    outer.nodes.push(self.with_bodies(node, bodies));
                }
                _ => outer.nodes.push(self.with_bodies(node, bodies)),
            }
        }
        scopes.swap_remove(0).nodes.into_iter().for_each(|node| self.push(node));
        self.prune();
        Ok(())
    }

    /// Copies into a branch the last `outer` nodes that only it reads, so that the other does not wait for
    /// them. A quantizer, for one, rounds each input of a merged decoder before the branches part.
    fn sink(&self, outer: &[Node], branch: &mut Scope) {
        let mut reads = HashMap::<Value, usize>::new();
        let own = branch.nodes.iter().flat_map(|node| &node.inputs).chain(&branch.results);
        own.for_each(|&value| *reads.entry(value).or_default() += 1);
        let mut sunk = Vec::new();
        for node in outer.iter().rev().take_while(|node| node.bodies.is_none()) {
            let counts =
                || node.outputs.iter().map(|value| (reads.get(value).copied().unwrap_or(0), value));
            if counts().all(|(count, value)| count == self.facts[value.0].readers)
                && counts().any(|(count, _)| count > 0)
                && !matches!(node.op.role(), Role::Stateful(_))
            {
                node.inputs.iter().for_each(|&value| *reads.entry(value).or_default() += 1);
                sunk.push(node.clone());
            }
        }
        branch.nodes.splice(..0, sunk.into_iter().rev());
    }

    /// This graph, with one last node for all those whose inputs have no type in `sizes`. `None` unless
    /// the passes would gain much from their types.
    pub(crate) fn staged(&self, sizes: &Sizes) -> Option<Self> {
        let is_untyped =
            |value: &Value| sizes.types[value.0].is_none() && self.type_of(*value).is_none();
        let waits = |node: &Node| node.inputs.iter().any(is_untyped);
        let gains = |node: &&Node| {
            let kind = node.op.kind();
            matches!(kind, Kind::Layer(_) | Kind::Conv(_) | Kind::MatMul | Kind::SumSlices { .. })
        };
        let first = self.nodes.iter().filter(gains).find(|node| waits(node))?;
        // What follows from shapes is computed again, so that the later plan knows it too.
        let (mut read, mut rest) = (HashSet::new(), Scope::default());
        for node in self.nodes.iter().rev() {
            let is_known = |value: &Value| read.contains(value) && sizes.values[value.0].is_some();
            if waits(node) || (node.bodies.is_none() && node.outputs.iter().any(is_known)) {
                read.extend(node.inputs.iter().copied());
                rest.nodes.push(node.clone());
            }
        }
        rest.nodes.reverse();
        let mut seen = HashSet::new();
        let outputs = self.outputs.iter().map(|output| output.value);
        rest.results = outputs
            .filter(|&value| self.producer(value).is_some_and(waits) && seen.insert(value))
            .collect();
        let last = Node {
            origin: Arc::clone(&first.origin),
            op: Arc::new(Control::Rest),
            inputs: List::new(),
            outputs: List::from_slice(&rest.results),
            bodies: None,
        };
        let mut head = self.clone();
        head.take_nodes().into_iter().filter(|node| !waits(node)).for_each(|node| head.push(node));
        head.push(self.with_bodies(last, vec![rest]));
        head.memory = self.memory;
        head.prune();
        head.renumber();
        Some(head)
    }

    /// The node with these bodies, and with the outer values that they read as its last inputs.
    fn with_bodies(&self, mut node: Node, bodies: Vec<Scope>) -> Node {
        let (mut captured, mut seen) = (Vec::new(), HashSet::new());
        for Scope { inputs, nodes, results } in &bodies {
            let computed = nodes.iter().flat_map(|node| &node.outputs);
            let own: HashSet<&Value> = inputs.iter().chain(computed).collect();
            let read = nodes.iter().flat_map(|node| &node.inputs).chain(results);
            captured.extend(read.copied().filter(|value| {
                !own.contains(value) && self.constant(*value).is_none() && seen.insert(*value)
            }));
        }
        node.inputs.extend_from_slice(&captured);
        node.bodies = Some(bodies.into_iter().map(|body| self.extract(body, &captured)).collect());
        node
    }

    /// A body as a graph. It shares this one's constants and its account of memory.
    fn extract(&self, body: Scope, captured: &[Value]) -> Self {
        let mut part = Self { plans_in_stages: self.plans_in_stages, ..Self::default() };
        let mut numbers = HashMap::new();
        let mut number = |part: &mut Self, value: Value| {
            *numbers.entry(value).or_insert_with(|| {
                let own = part.add_value();
                part.facts[own.0].constant = self.constant(value).cloned();
                part.facts[own.0].known_type = self.type_of(value).cloned();
                own
            })
        };
        let declared: HashMap<Value, &Terminal> =
            self.inputs.iter().map(|input| (input.value, input)).collect();
        for &outer in body.inputs.iter().chain(captured) {
            let value = number(&mut part, outer);
            // What the file says of an input's sizes tells a template which of them are open.
            let untyped = Terminal::untyped("", value);
            part.inputs.push(
                declared.get(&outer).map_or(untyped, |&input| Terminal { value, ..input.clone() }),
            );
            part.whole_inputs
                .extend(self.whole_inputs.get(&outer).map(|grid| (value, grid.clone())));
        }
        for mut node in body.nodes {
            for value in node.inputs.iter_mut().chain(&mut node.outputs) {
                *value = number(&mut part, *value);
            }
            part.push(node);
        }
        for result in body.results {
            let value = number(&mut part, result);
            part.outputs.push(Terminal::untyped("", value));
        }
        Self { memory: self.memory, ..part }
    }
}

/// The nodes of a branch, and then those that pass its results on as the outputs of `owner`.
fn inlined(owner: &Node, branch: Scope) -> impl Iterator<Item = Node> {
    let results = branch.results.into_iter().zip(&owner.outputs).map(|(result, &output)| Node {
        origin: Arc::clone(&owner.origin),
        op: Arc::new(ReshapeBy::check(|_| Ok(()))),
        inputs: List::from_slice(&[result]),
        outputs: List::from_slice(&[output]),
        bodies: None,
    });
    branch.nodes.into_iter().chain(results)
}
