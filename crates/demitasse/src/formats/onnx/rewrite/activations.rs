//! Recording in a file that its layers may round their inputs.

use super::super::annotation;
use super::super::proto::NodeProto;
use super::messages::standard_type;
use super::{Document, Editor, Product};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// The first opset that has `QuantizeLinear`.
const QUANTIZE_OPSET: i64 = 10;

impl Document {
    /// Whether [`Editor::quantize_input`] would leave the file valid.
    pub(crate) fn takes_quantizer(&self, product: Product) -> bool {
        self.opset >= QUANTIZE_OPSET && product.dtype == DType::F32
    }

    /// The input of the max pool that makes this value, if rounding that instead affects no other reader.
    /// Otherwise the value itself. Rounding either gives the same, and a pool of bytes is quicker.
    fn before_pooling<'a>(&'a self, name: &'a str) -> &'a str {
        let pool = self.producer(name).filter(|&node| standard_type(node) == "MaxPool");
        let input =
            pool.filter(|pool| self.pools_for_layers(pool)).and_then(|pool| pool.input.first());
        input.filter(|input| self.is_read_once(input)).map_or(name, String::as_str)
    }

    /// The inputs of nodes that should get this value as bytes. Any other reader may need it exact, as
    /// an index or a comparison does.
    fn readers_of_bytes(&self, name: &str) -> Vec<(usize, usize)> {
        let takes_bytes = |&(node, position): &(usize, usize)| {
            self.is_layer_input((node, position)) || self.pools_for_layers(&self.graph.node[node])
        };
        self.readers[name].iter().copied().filter(takes_bytes).collect()
    }

    /// Whether this input of a node is a convolution's image, or a residual that is added to its sums.
    fn is_layer_input(&self, (node, position): (usize, usize)) -> bool {
        let node = &self.graph.node[node];
        match (standard_type(node), &node.input[..]) {
            ("Conv", _) => position == 0,
            ("Add", [left, right]) => self.is_convolved(if position == 0 { right } else { left }),
            _ => false,
        }
    }

    /// Whether a convolution makes this value, with at most a batch norm after it.
    fn is_convolved(&self, name: &str) -> bool {
        let source = match self.producer(name) {
            Some(norm) if standard_type(norm) == "BatchNormalization" => {
                norm.input.first().and_then(|input| self.producer(input))
            }
            other => other,
        };
        source.is_some_and(|node| standard_type(node) == "Conv")
    }

    /// Whether `node` is a pool whose result only layers read.
    fn pools_for_layers(&self, node: &NodeProto) -> bool {
        let ("MaxPool" | "AveragePool", [output]) = (standard_type(node), &node.output[..]) else {
            return false;
        };
        // The survey also counts the graph's outputs and the readers in nested graphs.
        self.readers.get(output).is_some_and(|readers| {
            self.survey.reads.get(output) == Some(&readers.len())
                && readers.iter().all(|&reader| self.is_layer_input(reader))
        })
    }

    fn producer(&self, name: &str) -> Option<&NodeProto> {
        self.graph.node.iter().find(|node| node.output.first().is_some_and(|output| output == name))
    }
}

impl Editor<'_> {
    /// Lets layers round their inputs block by block, with one scale for up to `span` of them if that is
    /// given. Other runtimes ignore this.
    pub(crate) fn allow_rounding(&mut self, span: Option<usize>) {
        self.metadata.extend((!self.document.rounds_activations).then(annotation::permission));
        self.metadata.extend(span.map(annotation::span));
    }

    /// Excepts a layer from [`Self::allow_rounding`].
    pub(crate) fn keep_exact(&mut self, product: Product) {
        self.exact_nodes.push(product.node);
    }

    /// Multiplies each channel of a convolution's input by its factor, for that layer alone.
    pub(crate) fn scale_input(&mut self, product: Product, factors: Vec<f32>) -> Result<()> {
        let (name, mut shape) =
            (self.document.input_of(product), Shape::from_elem(1, 1 + product.inner_axes));
        shape[0] = factors.len();
        let factors = self.constant(name, "factors", &Tensor::new(&shape, factors)?);
        let scaled = self.insert(product.node, (name, "evened"), "Mul", vec![name.into(), factors]);
        self.redirections.insert((product.node, 0), scaled);
        self.scaled_nodes.insert(product.node);
        Ok(())
    }

    /// Rounds the input of `product` to so many `levels` that span a range around zero. Unless it has been
    /// [scaled](Self::scale_input), other convolutions, their pools and their residuals read it rounded too,
    /// so that it need not be kept as floats.
    pub(crate) fn quantize_input(
        &mut self,
        product: Product,
        [least, most]: [f32; 2],
        levels: usize,
    ) {
        let (own, scale) = ((product.node, 0), (most - least) / (levels - 1) as f32);
        let is_apart = |editor: &Self, node: usize| {
            editor.scaled_nodes.contains(&node) || editor.exact_nodes.contains(&node)
        };
        let (name, readers) = if self.scaled_nodes.contains(&product.node) {
            (self.redirections[&own].clone(), vec![own])
        } else if self.redirections.contains_key(&own) {
            return;
        } else {
            let input = self.document.input_of(product);
            let is_shared =
                self.document.readers[input].iter().all(|&(node, _)| !is_apart(self, node));
            let name = if is_shared { self.document.before_pooling(input) } else { input };
            let mut readers = self.document.readers_of_bytes(name);
            let feeds_one_apart = |node: usize| {
                let (pool, readers) = (&self.document.graph.node[node], &self.document.readers);
                self.document.pools_for_layers(pool)
                    && readers[&pool.output[0]].iter().any(|&(node, _)| is_apart(self, node))
            };
            readers.retain(|&(node, _)| !is_apart(self, node) && !feeds_one_apart(node));
            (name.to_owned(), readers)
        };
        let Some(&(first, _)) = readers.first().filter(|first| {
            scale.is_normal() && (**first == own || !self.redirections.contains_key(first))
        }) else {
            return;
        };
        let (zero, mut value) = ((-least / scale).round(), name.clone());
        if levels <= usize::from(u8::MAX) {
            let top =
                self.constant(&name, "top", &Tensor::scalar(((levels - 1) as f32 - zero) * scale));
            value = self.insert(first, (&name, "bounded"), "Min", vec![value, top]);
        }
        let zero_point = self.constant(&name, "zero_point", &Tensor::scalar(zero as u8));
        let scale = self.constant(&name, "scale", &Tensor::scalar(scale));
        let one = self.constant(&name, "unit", &Tensor::scalar(1f32));
        // Right after a `DequantizeLinear`, ONNX Runtime would round a layer's weights again, with one
        // scale for all filters. So the scale is a step of its own.
        value = self.insert(
            first,
            (&name, "levels"),
            "QuantizeLinear",
            vec![value, scale.clone(), zero_point.clone()],
        );
        value =
            self.insert(first, (&name, "whole"), "DequantizeLinear", vec![value, one, zero_point]);
        value = self.insert(first, (&name, "rounded"), "Mul", vec![value, scale]);
        self.redirections.extend(readers.into_iter().map(|reader| (reader, value.clone())));
    }

    /// Adds a node before the file's own at `index`, and gives the name of its output.
    fn insert(
        &mut self,
        index: usize,
        (owner, part): (&str, &str),
        operator: &str,
        input: Vec<String>,
    ) -> String {
        let name = self.new_name(owner, part);
        let node = NodeProto {
            op_type: operator.into(),
            input,
            output: vec![name.clone()],
            ..NodeProto::default()
        };
        self.insertions.entry(index).or_default().push(node);
        name
    }
}
