//! A graph whose constants are folded and packed, with its cache of plans.

use std::sync::Arc;

use super::cache::Cache;
use super::plan::Plan;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::graph::{Graph, Terminal, passes};
use crate::tensor::TensorType;

pub(super) struct Program {
    pub graph: Graph,
    /// They share the packed weights.
    plans: Cache<Plan, 16>,
}

impl Program {
    pub(super) fn new(cx: Context, mut graph: Graph, optimize: bool) -> Result<Self> {
        passes::prepare(cx, &mut graph, optimize)?;
        Ok(Self { graph, plans: Cache::new() })
    }

    /// The plan that gives the values named by `fetch`, or else the graph's outputs.
    pub(super) fn plan(
        &self,
        cx: Context,
        inputs: &[TensorType],
        fetch: Option<&[&str]>,
        optimize: bool,
    ) -> Result<Arc<Plan>> {
        let serves = |plan: &Plan| {
            let names = plan.graph.outputs.iter().map(|output| output.name.as_str());
            let gives_outputs = match fetch {
                Some(fetch) => names.eq(fetch.iter().copied()),
                None => names.eq(self.graph.outputs.iter().map(|output| &output.name)),
            };
            plan.inputs == inputs && plan.is_optimized == optimize && gives_outputs
        };
        self.plans.find_or_make(serves, || {
            let mut graph = self.graph.clone();
            if let Some(names) = fetch {
                graph.outputs =
                    names.iter().map(|name| self.fetched(name)).collect::<Result<_>>()?;
            }
            Plan::new(cx, graph, inputs, optimize)
        })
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
