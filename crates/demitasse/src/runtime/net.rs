//! A Caffe2 net, with the blobs that its init net has filled.
//!
//! Any of those blobs may be replaced by an input, and the rest should be constants, so that they
//! are folded and packed. Only a run tells which are which. So there is one [`Program`] for each set
//! of given names, made on first use. Nearly every caller has one such set.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Port;
use super::cache::Cache;
use super::program::Program;
use crate::context::Context;
use crate::error::{Error, Result, bail, ensure};
use crate::formats::Net;
use crate::graph::Terminal;
use crate::graph::passes::PassOptions;
use crate::ops::List;
use crate::tensor::Tensor;

/// Named tensors, in the order in which they were written.
pub(super) type Blobs = Vec<(String, Tensor)>;

pub(super) struct InitializedNet {
    pub net: Net,
    /// The inputs that have no default, and those whose default looks like a placeholder.
    pub inputs: Vec<Port>,
    /// The blobs of the init net, and the declared inputs that nothing reads.
    pub optional_inputs: Vec<Port>,
    /// For each name that may be given, its position among the optional inputs, if it has one.
    positions: HashMap<String, Option<usize>>,
    optimize: bool,
    variants: Cache<Variant>,
}

struct Variant {
    /// The positions of the optional inputs that are given, in order.
    given: List<usize>,
    program: Arc<Program>,
}

/// Runs `init`, which is to provide the blobs of `net`, and counts them against its memory.
pub(super) fn initialize(cx: Context, init: Net, net: &mut Net) -> Result<Blobs> {
    if let Some(Terminal { name, .. }) = init.graph.inputs.first() {
        let are_swapped = net.graph.inputs.is_empty();
        ensure!(
            !are_swapped,
            Value,
            "the nets seem to be swapped: the init net reads {name:?}, and the predict net reads nothing"
        );
        bail!(Value, "the init net reads {name:?}, but an init net must need no input");
    }
    // With no inputs, folding the constants computes everything.
    let graph = Program::new(cx, init.graph, PassOptions::default())?.graph;
    net.graph.memory = graph.memory;
    net.graph.warnings.extend(graph.warnings.iter().map(|made| format!("the init net: {made}")));
    let blob = |name: String| {
        let tensor = graph.constant(graph.names[&name]).expect("every blob is constant").clone();
        (name, tensor)
    };
    Ok(init.written.into_iter().map(blob).collect())
}

impl InitializedNet {
    pub(super) fn new(net: Net, blobs: Blobs, optimize: bool) -> Self {
        let mut optional_inputs: Vec<Port> =
            blobs.into_iter().map(|(name, tensor)| Port::untyped(&name, Some(tensor))).collect();
        let mut positions: HashMap<String, Option<usize>> = (optional_inputs.iter().zip(0..))
            .map(|(port, at)| (port.name().into(), Some(at)))
            .collect();

        let leading: HashSet<&String> = net.leading_inputs.iter().collect();
        let mut inputs = Vec::new();
        for Terminal { name, .. } in &net.graph.inputs {
            let position = *positions.entry(name.clone()).or_default();
            let default = position.and_then(|at| optional_inputs[at].default_value());
            if default.is_none_or(|default| is_placeholder(default, leading.contains(name))) {
                inputs.push(Port::untyped(name, default.cloned()));
            }
        }
        for name in &net.declared_inputs {
            positions.entry(name.clone()).or_insert_with(|| {
                optional_inputs.push(Port::untyped(name, None));
                Some(optional_inputs.len() - 1)
            });
        }
        Self { net, inputs, optional_inputs, positions, optimize, variants: Cache::new(4) }
    }

    /// The program whose inputs are the `given` names, and the required ones.
    pub(super) fn program<'a>(
        &self,
        cx: Context,
        given: impl Iterator<Item = &'a str>,
    ) -> Result<Arc<Program>> {
        let mut positions = List::new();
        for name in given {
            let Some(&position) = self.positions.get(name) else {
                let inputs: Vec<&str> = self.inputs.iter().map(Port::name).collect();
                bail!(Value, "the model has no input {name:?}; its inputs are {inputs:?}");
            };
            positions.extend(position);
        }
        positions.sort_unstable();
        let variant = self.variants.find_or_make(
            |variant| variant.given == positions,
            || {
                Ok(Variant {
                    program: Arc::new(self.bind(cx, &positions)?),
                    given: positions.clone(),
                })
            },
        )?;
        Ok(Arc::clone(&variant.program))
    }

    fn bind(&self, cx: Context, given: &[usize]) -> Result<Program> {
        let mut graph = self.net.graph.clone();
        let mut reads: HashMap<String, _> =
            graph.inputs.iter().map(|input| (input.name.clone(), input.value)).collect();
        for (position, port) in self.optional_inputs.iter().enumerate() {
            let (name, is_given) = (port.name(), given.binary_search(&position).is_ok());
            let default = port.default_value().filter(|_| !is_given);
            // A blob that the net does not read can still be fetched.
            if is_given || default.is_some() {
                let value = reads.remove(name).unwrap_or_else(|| graph.add_input(name));
                default.into_iter().for_each(|default| graph.set_constant(value, default.clone()));
            }
        }
        let inputs = std::mem::take(&mut graph.inputs).into_iter();
        graph.inputs = inputs.filter(|input| graph.constant(input.value).is_none()).collect();
        // The blobs stay in memory in any case, for the next variant.
        let options = PassOptions { optimize: self.optimize, keeps_weights: true, rounding: None };
        Program::new(cx, graph, options).map_err(|error| {
            self.blame_placeholder(error, |name| {
                self.positions[name].is_some_and(|position| given.contains(&position))
            })
        })
    }

    /// The init net's blob of that name, unless the net overwrites it.
    pub(super) fn untouched_blob(&self, name: &str) -> Option<&Tensor> {
        let port = &self.optional_inputs[(*self.positions.get(name)?)?];
        port.default_value().filter(|_| !self.net.written.iter().any(|written| written == name))
    }

    /// A net that fails on a placeholder was most likely meant to get an input.
    fn blame_placeholder(&self, error: Error, is_given: impl Fn(&str) -> bool) -> Error {
        let is_left = |port: &&Port| port.default_value().is_some() && !is_given(port.name());
        match self.inputs.iter().find(is_left) {
            Some(port) => error.within(format_args!(
                "input {:?} is missing, and the init net's placeholder does not fit",
                port.name()
            )),
            None => error,
        }
    }
}

/// Caffe2 demands that an input's blob exist, so exporters fill it with zeros: one sample, an image,
/// or a 1 by 1 matrix. Zero biases differ in that they are not the first input of their operator.
/// A wrong guess changes only which inputs are shown first.
fn is_placeholder(blob: &Tensor, is_leading: bool) -> bool {
    let has_the_form = match blob.shape() {
        [1, 1] => true,
        [] | [1, ..] | [_, _, _, _] => is_leading,
        _ => false,
    };
    has_the_form && blob.as_bytes().iter().all(|&byte| byte == 0)
}
