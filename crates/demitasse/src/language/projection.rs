//! The parts of a model that have matrices of weights.

use std::sync::Arc;

use demitasse_kernels::{FilterShape, Order, QuantMatrix};

use super::builder::{Builder, EMBEDDING, Rows};
use crate::error::{Result, bail};
use crate::formats::gguf::Stored;
use crate::ops::decoder::{Columns, Gate, Glu};
use crate::ops::embedding::DecodeRows;
use crate::ops::layers::{Geometry, Layer, Weights};
use crate::ops::shape::Gather;
use crate::tensor::Tensor;

const HEAD: &str = "output";

/// The rows of some tensors of one type, as a layer takes them.
pub(super) enum Matrix {
    Codes(Arc<QuantMatrix>),
    Floats(Tensor),
}

/// The tokens' vectors, and the table that they came from.
pub(super) struct Embedding {
    pub vectors: Rows,
    pub table: Matrix,
}

impl Builder<'_> {
    pub(super) fn embed(&mut self) -> Result<Embedding> {
        let shape = [self.sizes.vocabulary, self.sizes.width];
        // A head without weights of its own reads these.
        let order = if self.has(&format!("{HEAD}.weight")) { Order::Rows } else { Order::Strips };
        let stored = self.tensor(EMBEDDING, &shape)?;
        let table = self.read(&[stored], order)?;
        let value = match &table {
            Matrix::Codes(codes) => {
                let lookup = DecodeRows::new(Arc::clone(codes), shape[..].into());
                self.node(EMBEDDING, lookup, &[self.tokens])?
            }
            Matrix::Floats(floats) => {
                self.graph.memory.add(floats.as_bytes().len());
                let floats = self.graph.add_constant(floats.clone());
                self.node(EMBEDDING, Gather { axis: 0 }, &[floats, self.tokens])?
            }
        };
        let columns = Columns { first: 0, len: shape[1] };
        Ok(Embedding { vectors: Rows { value, columns, is_cropped: false }, table })
    }

    /// The last norm, and the logits.
    pub(super) fn head(&mut self, embedding: Embedding, x: Rows) -> Result<Rows> {
        let (x, vocabulary) = (self.crop(x)?, self.sizes.vocabulary);
        let x = self.norm("output_norm", x)?;
        match self.has(&format!("{HEAD}.weight")) {
            true => self.project(HEAD, vocabulary, x),
            false => self.layer(&[(HEAD, vocabulary)], embedding.table, x),
        }
    }

    /// The first half of a feed-forward block.
    pub(super) fn gated_up(&mut self, function: Gate, x: Rows) -> Result<Rows> {
        let hidden = self.sizes.hidden;
        let [gates, values] =
            self.project_all([("ffn_gate", hidden), ("ffn_up", hidden)], None, x)?;
        self.gate(function, gates, values)
    }

    pub(super) fn gate(&mut self, function: Gate, gates: Rows, values: Rows) -> Result<Rows> {
        let gates = if values.is_cropped { self.crop(gates)? } else { gates };
        let glu = Glu { function, gates: gates.columns, values: values.columns };
        Ok(values.then(self.node("gate", glu, &[gates.value, values.value])?, values.width()))
    }

    /// A projection to the width that tokens have between layers.
    pub(super) fn project_back(&mut self, name: &str, x: Rows) -> Result<Rows> {
        self.project(name, self.sizes.width, x)
    }

    fn project(&mut self, name: &str, width: usize, x: Rows) -> Result<Rows> {
        self.project_all([(name, width)], None, x).map(|[result]| result)
    }

    /// Several projections of one input, each with its name and its width. Neighbours of one type become one
    /// layer, which rounds the input once and reads one long stream of weights. The file may have joined
    /// them all already, under the name `joined`.
    pub(super) fn project_all<const N: usize>(
        &mut self,
        parts: [(&str, usize); N],
        joined: Option<&str>,
        x: Rows,
    ) -> Result<[Rows; N]> {
        let mut results = Vec::new();
        let mut split = |whole: Rows, parts: &[(&str, usize)]| {
            parts.iter().fold(0, |first, &(_, len)| {
                results.push(Rows { columns: Columns { first, len }, ..whole });
                first + len
            });
        };
        if let Some(name) = joined.filter(|name| self.has(&format!("{name}.weight"))) {
            split(self.project(name, parts.iter().map(|part| part.1).sum(), x)?, &parts);
        } else {
            let take = |&(name, width): &(&str, usize)| {
                self.tensor(&format!("{name}.weight"), &[width, x.width()])
            };
            let (tensors, mut parts) =
                (parts.iter().map(take).collect::<Result<Vec<_>>>()?, &parts[..]);
            for stack in tensors.chunk_by(|a, b| a.has_type_of(b) && !a.is_float32()) {
                let own = parts.split_off(..stack.len()).expect("each tensor is a part's");
                let matrix = self.read(stack, Order::Strips)?;
                split(self.layer(own, matrix, x)?, own);
            }
        }
        Ok(std::array::from_fn(|index| results[index]))
    }

    fn read(&mut self, stack: &[Stored], order: Order) -> Result<Matrix> {
        if let [floats] = stack
            && floats.is_float32()
        {
            let values = floats.floats(self.cx.with_memory(self.graph.memory))?;
            return Tensor::new(&floats.shape, values).map(Matrix::Floats);
        }
        Ok(Matrix::Codes(Arc::new(Stored::pack(self.cx, &mut self.graph.memory, stack, order)?)))
    }

    /// The layer whose `matrix` has the rows of some `parts`, with any scale and bias that each has.
    fn layer(&mut self, parts: &[(&str, usize)], matrix: Matrix, x: Rows) -> Result<Rows> {
        let shape = FilterShape::dense(parts.iter().map(|part| part.1).sum(), x.width());
        let mut layer = match matrix {
            Matrix::Codes(codes) => {
                let span = codes.scheme().longest_span();
                Layer::new(Geometry::Dense, Weights::codes(self.cx.isa, shape, 0.0, codes))
                    .rounding(span)
            }
            Matrix::Floats(floats) => {
                let values = floats.as_slice::<f32>()?;
                let row = |filter: usize, out: &mut [f32]| {
                    out.copy_from_slice(&values[filter * out.len()..][..out.len()]);
                };
                let weights =
                    Weights::floats(self.cx.isa, &mut self.graph.memory, shape, 0.0, &row)?;
                Layer::new(Geometry::Dense, weights)
            }
        };
        let mut first = 0;
        for &(name, width) in parts {
            let scale = self.optional_floats(&format!("{name}.scale"), 1)?;
            let bias = self.optional_floats(&format!("{name}.bias"), width)?;
            let terms = |filter: usize| match filter.checked_sub(first).filter(|&own| own < width) {
                Some(own) => (
                    scale.as_ref().map_or(1.0, |scale| scale[0].into()),
                    bias.as_ref().map_or(0.0, |bias| bias[own].into()),
                ),
                None => (1.0, 0.0),
            };
            if scale.is_some() || bias.is_some() {
                let Some(scaled) = layer.then_affine(terms) else {
                    bail!(Format, "the scale or the bias of {:?} is too large", self.path(name));
                };
                layer = scaled;
            }
            first += width;
        }
        Ok(x.then(self.node(parts[0].0, layer, &[x.value])?, shape.filters))
    }
}
