//! A graph whose constants are folded and packed, with its caches of templates and plans.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::cache::Cache;
use super::plan::{Plan, Planner, Planners};
use crate::context::Context;
use crate::error::{Result, Signal, bail};
use crate::graph::passes::{self, PassOptions};
use crate::graph::{Graph, Sizes, Template, Terminal};
use crate::ops::Kind;
use crate::ops::control::Control;
use crate::tensor::TensorType;

/// How many subgraphs, templates and plans are always kept.
const CACHED: usize = 16;

/// A server sees sentences of a hundred lengths, and a plan takes a tenth as long as a short one's run. So
/// more plans are kept, as long as their graphs have no more nodes than this in all: some megabytes.
const CACHED_NODES: usize = 1 << 16;

/// How many times in a row a run may stop to plan the rest. Each is a call deeper.
const MAX_STAGES: usize = 48;

/// Each stage has a copy of the later nodes, so a very large graph gets fewer stages.
const MAX_STAGED_NODES: usize = 1 << 20;

pub(crate) struct Program {
    pub graph: Graph,
    pub options: PassOptions,
    subgraphs: Cache<Subgraph>,
    plans: Cache<Plan>,
}

/// The part of the graph that gives some outputs.
struct Subgraph {
    graph: Graph,
    is_optimized: bool,
    /// One serves nearly every shape. Inputs of other types or ranks need another.
    templates: Cache<Template>,
    planners: Arc<Planners>,
    /// How many stages come before it.
    stage: usize,
    /// What takes its place, once some inputs have shown that its sizes depend on values.
    staged: OnceBox<Subgraph>,
}

impl Subgraph {
    fn new(graph: Graph, is_optimized: bool, stage: usize) -> Self {
        let planners = Arc::new(Planners::new(&graph, |node, body| {
            let mut body = body.clone();
            body.prune();
            let is_rest = matches!(node.op.kind(), Kind::Control(Control::Rest));
            let subgraph = Self::new(body, is_optimized, stage + usize::from(is_rest));
            Box::new(Body { subgraph, plans: Cache::new(CACHED) })
        }));
        Self {
            graph,
            is_optimized,
            templates: Cache::new(CACHED),
            planners,
            stage,
            staged: OnceBox::new(),
        }
    }

    fn plan(&self, cx: Context, inputs: &[TensorType]) -> Result<Plan> {
        let Self { ref graph, is_optimized, stage, .. } = *self;
        if let Some(staged) = self.staged.get() {
            return staged.plan(cx, inputs);
        }
        let sizes = Sizes::infer(cx, graph, inputs)?;
        let has_room = stage < MAX_STAGES && stage * graph.nodes().len() <= MAX_STAGED_NODES;
        if is_optimized
            && graph.plans_in_stages
            && has_room
            && let Some(head) = graph.staged(&sizes)
        {
            let make = || Box::new(Self::new(head, is_optimized, stage));
            return self.staged.get_or_init(make).plan(cx, inputs);
        }
        let template = self.templates.find_or_make(
            |template| template.serves(&sizes),
            || Template::new(cx, graph, inputs, &sizes, is_optimized),
        )?;
        let plan = Plan::new(template.instantiate(cx, &sizes)?, inputs, is_optimized)?;
        let own_bytes = graph.memory.room().saturating_sub(plan.graph.memory.room());
        Ok(Plan { own_bytes, planners: Arc::clone(&self.planners), ..plan })
    }
}

/// A node's body, with the plans for its latest shapes.
struct Body {
    subgraph: Subgraph,
    plans: Cache<Plan>,
}

impl Planner for Body {
    fn plan(&self, cx: Context, inputs: &[TensorType]) -> Result<Arc<Plan>> {
        self.plans.find_or_make(|plan| plan.inputs == inputs, || self.subgraph.plan(cx, inputs))
    }
}

impl Program {
    pub(crate) fn new(cx: Context, mut graph: Graph, options: PassOptions) -> Result<Self> {
        passes::prepare(cx, &mut graph, &options)?;
        let plans =
            Cache::new((CACHED_NODES / graph.nodes().len().max(1)).clamp(CACHED, 8 * CACHED));
        Ok(Self { graph, options, subgraphs: Cache::new(CACHED), plans })
    }

    /// The plan that gives the values named by `fetch`, or else the graph's outputs.
    pub(super) fn plan(
        &self,
        cx: Context,
        inputs: &[TensorType],
        fetch: Option<&[&str]>,
        optimize: bool,
    ) -> Result<Arc<Plan>> {
        let gives_outputs = |graph: &Graph| {
            let names = graph.outputs.iter().map(|output| output.name.as_str());
            match fetch {
                Some(fetch) => names.eq(fetch.iter().copied()),
                None => names.eq(self.graph.outputs.iter().map(|output| &output.name)),
            }
        };
        let serves = |plan: &Plan| {
            plan.inputs == inputs && plan.is_optimized == optimize && gives_outputs(&plan.graph)
        };
        self.plans.find_or_make(serves, || {
            let serves = |subgraph: &Subgraph| {
                subgraph.is_optimized == optimize && gives_outputs(&subgraph.graph)
            };
            self.subgraphs.find_or_make(serves, || self.subgraph(fetch, optimize))?.plan(cx, inputs)
        })
    }

    /// Calls `run` on `plan`, and again on a plan without levels if those cannot carry some value to
    /// the outputs, as the file's floats would.
    pub(super) fn with_float_fallback<T>(
        &self,
        cx: Context,
        plan: &Plan,
        fetch: Option<&[&str]>,
        mut run: impl FnMut(&Plan) -> Result<T>,
    ) -> Result<T> {
        match run(plan) {
            Err(error) if error.is(Signal::HasNoLevel) => {
                run(&*self.plan(cx, &plan.inputs, fetch, false)?)
            }
            outcome => outcome,
        }
    }

    fn subgraph(&self, fetch: Option<&[&str]>, optimize: bool) -> Result<Subgraph> {
        let mut graph = self.graph.clone();
        if let Some(names) = fetch {
            graph.outputs = names.iter().map(|name| self.fetched(name)).collect::<Result<_>>()?;
        }
        graph.names.clear();
        graph.prune();
        graph.renumber();
        Ok(Subgraph::new(graph, optimize, 0))
    }

    pub(super) fn can_fetch(&self, name: &str) -> bool {
        self.graph.names.contains_key(name)
    }

    fn fetched(&self, name: &str) -> Result<Terminal> {
        match self.graph.names.get(name) {
            Some(&value) => Ok(Terminal::untyped(name, value)),
            None if self.options.keeps_weights => {
                bail!(Value, "cannot fetch {name:?}: no value has that name")
            }
            None => bail!(
                Value,
                "cannot fetch {name:?}: no value has that name, or it was packed into a layer's weights"
            ),
        }
    }
}
