//! Building a model's graph from the tensors that its architecture names.
//!
//! The graph takes a run's tokens, and the numbers of the last few, whose logits are wanted. The last
//! layer's attention drops the other tokens, so the rest of that layer and the head never see them.

use std::sync::Arc;

use super::settings::{Settings, Sizes};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::formats::gguf::{Stored, Tensors};
use crate::graph::{Graph, Origin, Terminal, Value};
use crate::ops::decoder::Columns;
use crate::ops::elementwise::Add;
use crate::ops::normalize::RmsNorm;
use crate::ops::shape::Gather;
use crate::ops::{List, Operator};
use crate::tensor::Tensor;

pub(super) const EMBEDDING: &str = "token_embd.weight";

pub(super) struct Builder<'a> {
    pub cx: Context<'a>,
    pub settings: Settings<'a>,
    pub sizes: Sizes,
    pub graph: Graph,
    pub tensors: Tensors,
    pub tokens: Value,
    wanted: Value,
    /// The layer whose tensors are meant.
    layer: Option<usize>,
}

/// A matrix with a row for each token, or some of its columns.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub value: Value,
    pub columns: Columns,
    /// Whether it has only the tokens whose logits are wanted.
    pub is_cropped: bool,
}

impl Rows {
    /// All `width` columns of another matrix, for the same tokens.
    pub(super) fn then(self, value: Value, width: usize) -> Self {
        Self { value, columns: Columns { first: 0, len: width }, ..self }
    }

    pub(super) fn width(self) -> usize {
        self.columns.len
    }
}

impl<'a> Builder<'a> {
    pub(super) fn new(cx: Context<'a>, settings: Settings<'a>, tensors: Tensors) -> Result<Self> {
        let Some(&[vocabulary @ 1..=0xffff_ffff, _]) = tensors.shape(EMBEDDING) else {
            bail!(Format, "the file lacks a matrix {EMBEDDING:?}, so it has no weights to run");
        };
        let (sizes, mut graph) = (Sizes::new(settings, vocabulary)?, Graph::new(cx.memory));
        let [tokens, wanted] = ["tokens", "wanted"].map(|name| {
            let value = graph.add_input(name);
            let input = graph.inputs.last_mut().expect("one was just added");
            (input.shape, input.size_names) = (Some(vec![None]), vec![Some(name.into())]);
            value
        });
        Ok(Self { cx, settings, sizes, graph, tensors, tokens, wanted, layer: None })
    }

    /// Passes `x` through `build` for each layer, within which tensors' names are that layer's.
    pub(super) fn layers(
        &mut self,
        mut x: Rows,
        mut build: impl FnMut(&mut Self, usize, Rows) -> Result<Rows>,
    ) -> Result<Rows> {
        for layer in 0..self.sizes.layers {
            self.layer = Some(layer);
            x = build(self, layer, x)?;
        }
        self.layer = None;
        Ok(x)
    }

    pub(super) fn is_last_layer(&self) -> bool {
        self.layer == Some(self.sizes.layers - 1)
    }

    /// A tensor's name in the file.
    pub(super) fn path(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("blk.{layer}.{name}"))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors.shape(&self.path(name)).is_some()
    }

    pub(super) fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.tensors.require(&self.path(name), shape)
    }

    pub(super) fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensor(name, shape)?.floats(self.cx.with_memory(self.graph.memory))
    }

    pub(super) fn optional_floats(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.floats(name, &[len])).transpose()
    }

    /// Adds a node with so many `outputs`. Errors in a run give its `name`.
    pub(super) fn node_with_outputs(
        &mut self,
        name: &str,
        op: impl Operator,
        inputs: &[Value],
        outputs: usize,
    ) -> Result<List<Value>> {
        let origin = Arc::new(Origin { name: self.path(name), operator: op.name().into() });
        self.graph.add_node(&origin, Arc::new(op), inputs, outputs)
    }

    pub(super) fn node(
        &mut self,
        name: &str,
        op: impl Operator,
        inputs: &[Value],
    ) -> Result<Value> {
        Ok(self.node_with_outputs(name, op, inputs, 1)?[0])
    }

    /// An operator that keeps the shape of a whole matrix.
    pub(super) fn apply(&mut self, op: impl Operator, x: Rows) -> Result<Rows> {
        Ok(Rows { value: self.node(op.name(), op, &[x.value])?, ..x })
    }

    /// An RMS norm of a whole matrix, with the gain of this `name`.
    pub(super) fn norm(&mut self, name: &str, x: Rows) -> Result<Rows> {
        let gain = self.floats(&format!("{name}.weight"), &[x.width()])?;
        let gain = self.graph.add_constant(Tensor::new(&[x.width()], gain)?);
        let norm = RmsNorm { axis: -1, epsilon: self.sizes.epsilon };
        Ok(Rows { value: self.node(name, norm, &[x.value, gain])?, ..x })
    }

    /// Adds a block's `result` to its input, for the tokens that it has.
    pub(super) fn residual(&mut self, input: Rows, result: Rows) -> Result<Rows> {
        let input = if result.is_cropped { self.crop(input)? } else { input };
        Ok(Rows { value: self.node("residual", Add, &[result.value, input.value])?, ..result })
    }

    /// Keeps the tokens whose logits are wanted.
    pub(super) fn crop(&mut self, x: Rows) -> Result<Rows> {
        if x.is_cropped {
            return Ok(x);
        }
        let value = self.node("wanted", Gather { axis: 0 }, &[x.value, self.wanted])?;
        Ok(Rows { value, is_cropped: true, ..x })
    }

    /// The finished graph. Every tensor must have been read.
    pub(super) fn finish(mut self, logits: Rows) -> Result<Graph> {
        // The blocks after the last layer only predict further tokens.
        for block in self.sizes.layers..self.settings.size("block_count", None)? {
            self.tensors.skip(&format!("blk.{block}."));
        }
        let unread = Vec::from_iter(self.tensors.names());
        ensure!(
            unread.is_empty(),
            Unsupported,
            "the file has tensors that {} does not read, so it is some other network: {unread:?}",
            self.settings.architecture
        );
        self.graph.outputs.push(Terminal::untyped("logits", logits.value));
        self.graph.names.clear();
        Ok(self.graph)
    }
}
