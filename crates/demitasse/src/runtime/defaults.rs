//! The inputs of an ONNX model that have an initializer as their default.
//!
//! Exporters list weights as inputs far more often than a caller replaces one. So the defaults are
//! folded and packed like any constant, and their floats are freed. A run that does give one gets a
//! [`Program`] of its own, from a new import of the file.

use std::collections::HashMap;
use std::sync::Arc;

use super::cache::Cache;
use super::program::Program;
use super::{Port, pairing};
use crate::context::Context;
use crate::error::Result;
use crate::formats::{Reload, Replaceable};
use crate::graph::{Graph, Pairing};
use crate::limits::Memory;
use crate::ops::List;

pub(super) struct Defaults {
    pub ports: Vec<Port>,
    positions: HashMap<String, usize>,
    file: Reload,
    pairings: Vec<(String, Pairing)>,
    variants: Cache<Variant>,
}

struct Variant {
    /// The positions of the ports that are given, in order.
    given: List<usize>,
    program: Arc<Program>,
}

impl Defaults {
    pub(super) fn new(
        Replaceable { inputs, file }: Replaceable,
        pairings: &[(String, Pairing)],
    ) -> Self {
        let ports = inputs.iter().map(Port::new).collect();
        let positions = inputs.into_iter().map(|input| input.name).zip(0..).collect();
        Self { ports, positions, file, pairings: pairings.into(), variants: Cache::new(4) }
    }

    /// The memory that it takes to be ready for a replacement.
    pub(super) fn bytes(&self) -> usize {
        self.file.kept_bytes()
    }

    /// The program for the `given` names. That is `usual`, unless one of them has a default.
    pub(super) fn program<'a>(
        &self,
        cx: Context,
        usual: &Arc<Program>,
        given: impl Iterator<Item = &'a str>,
    ) -> Result<Arc<Program>> {
        let mut given: List<usize> =
            given.filter_map(|name| self.positions.get(name).copied()).collect();
        if given.is_empty() {
            return Ok(Arc::clone(usual));
        }
        given.sort_unstable();
        let make = || {
            let program =
                Program::new(cx, self.import(&usual.graph, &given)?, usual.options.clone())?;
            Ok(Variant { given: given.clone(), program: Arc::new(program) })
        };
        let variant = self.variants.find_or_make(|variant| variant.given == given, make)?;
        Ok(Arc::clone(&variant.program))
    }

    /// A graph with the memory limit of `usual`, in which the `given` ports are inputs.
    fn import(&self, usual: &Graph, given: &[usize]) -> Result<Graph> {
        let names: Vec<&str> = given.iter().map(|&position| self.ports[position].name()).collect();
        let mut graph = (self.file.import(&names, Memory::new(Some(usual.memory.limit()))))
            .map_err(|error| error.within(format_args!("replacing the initializers {names:?}")))?;
        pairing::declare(&mut graph.inputs, &self.ports, &self.pairings)?;
        Ok(graph)
    }
}
