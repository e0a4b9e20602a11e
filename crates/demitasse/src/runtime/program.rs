//! A graph whose constants are folded and packed, with its caches of templates and plans.

use std::sync::Arc;

use super::cache::Cache;
use super::plan::Plan;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::graph::{Graph, Sizes, Template, Terminal, passes};
use crate::tensor::TensorType;

pub(super) struct Program {
    pub graph: Graph,
    jobs: Cache<Job, 16>,
    /// A plan is quick to make from its template, so these only spare the latest shapes that.
    plans: Cache<Plan, 16>,
}

/// The part of the graph that gives some outputs.
struct Job {
    graph: Graph,
    is_optimized: bool,
    /// One serves nearly every shape. Inputs of other types or ranks need another.
    templates: Cache<Template, 16>,
}

impl Program {
    pub(super) fn new(cx: Context, mut graph: Graph, optimize: bool) -> Result<Self> {
        passes::prepare(cx, &mut graph, optimize)?;
        Ok(Self { graph, jobs: Cache::new(), plans: Cache::new() })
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
            let serves = |job: &Job| job.is_optimized == optimize && gives_outputs(&job.graph);
            let job = self.jobs.find_or_make(serves, || self.job(fetch, optimize))?;
            let sizes = Sizes::infer(cx, &job.graph, inputs)?;
            let template = job.templates.find_or_make(
                |template| template.serves(&sizes),
                || Template::new(cx, &job.graph, inputs, &sizes, optimize),
            )?;
            Plan::new(template.instantiate(cx, &sizes)?, inputs, optimize)
        })
    }

    fn job(&self, fetch: Option<&[&str]>, optimize: bool) -> Result<Job> {
        let mut graph = self.graph.clone();
        if let Some(names) = fetch {
            graph.outputs = names.iter().map(|name| self.fetched(name)).collect::<Result<_>>()?;
        }
        graph.names.clear();
        graph.prune();
        graph.renumber();
        Ok(Job { graph, is_optimized: optimize, templates: Cache::new() })
    }

    pub(super) fn can_fetch(&self, name: &str) -> bool {
        self.graph.names.contains_key(name)
    }

    fn fetched(&self, name: &str) -> Result<Terminal> {
        match self.graph.names.get(name) {
            Some(&value) => Ok(Terminal::untyped(name, value)),
            None if self.graph.keeps_weights => {
                bail!(Value, "cannot fetch {name:?}: no value has that name")
            }
            None => bail!(
                Value,
                "cannot fetch {name:?}: no value has that name, or it was packed into a layer's weights"
            ),
        }
    }
}
