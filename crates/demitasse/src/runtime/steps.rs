//! Listing and timing the steps of a plan, with those of its bodies.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::Step;
use super::plan::Plan;
use crate::context::Context;
use crate::graph::{Graph, Node};
use crate::ops::Kind;
use crate::ops::control::Control;

/// Appends the steps of `plan`. A node's bodies follow it, and a branch that is sure to run replaces it.
pub(super) fn list(cx: Context, plan: &Plan, steps: &mut Vec<Step>) {
    let graph = &plan.graph;
    for node in graph.nodes() {
        let (Kind::Control(op), Some(bodies)) = (node.op.kind(), &node.bodies) else {
            steps.push(Step::new(graph, node));
            continue;
        };
        let (counters, skipped, chosen) = match op {
            Control::If => {
                let holds =
                    graph.constant(node.inputs[0]).map(|known| Control::is_true(known.view()));
                (Vec::new(), 1, holds.and_then(Result::ok).map(|holds| usize::from(!holds)))
            }
            Control::Loop(op) => (op.counter_types().into(), 2, None),
            Control::Enter | Control::Rest => (Vec::new(), 0, Some(0)),
        };
        steps.extend(chosen.is_none().then(|| Step::new(graph, node)));
        let given = node.inputs[skipped..].iter().map(|&input| graph.type_of(input).cloned());
        let types: Option<Vec<_>> = counters.into_iter().map(Some).chain(given).collect();
        for index in chosen.map_or(0..bodies.len(), |chosen| chosen..chosen + 1) {
            // A branch need not suit the inputs for which the other is taken.
            let planner = &plan.planners.of(bodies)[index];
            match types.as_ref().and_then(|types| planner.plan(cx, types).ok()) {
                Some(plan) => list(cx, &plan, steps),
                None => list_unplanned(&bodies[index], steps),
            }
        }
    }
}

fn list_unplanned(graph: &Graph, steps: &mut Vec<Step>) {
    for node in graph.nodes() {
        steps.push(Step::new(graph, node));
        node.bodies
            .iter()
            .flat_map(|bodies| &**bodies)
            .for_each(|body| list_unplanned(body, steps));
    }
}

/// The steps of a run, in the order in which they first end. A loop's have the time of all its turns.
pub(super) struct Profile {
    pub steps: Vec<Step>,
    /// Where a step is in that list, by the address of its origin and its place in its plan.
    places: HashMap<(usize, usize), usize>,
    start: Instant,
}

impl Profile {
    pub(super) fn start() -> Self {
        Self { steps: Vec::new(), places: HashMap::new(), start: Instant::now() }
    }

    /// Notes that the step at `index` of `plan` has just ended.
    pub(super) fn note(&mut self, plan: &Plan, index: usize) {
        let (time, node): (_, &Node) = (self.start.elapsed(), &plan.graph.nodes()[index]);
        if !matches!(node.op.kind(), Kind::Control(Control::Rest)) {
            let key = (Arc::as_ptr(&node.origin).addr(), index);
            let place = *self.places.entry(key).or_insert_with(|| {
                self.steps.push(Step::new(&plan.graph, node));
                self.steps.len() - 1
            });
            *self.steps[place].time.get_or_insert_default() += time;
        }
        self.start = Instant::now();
    }
}
