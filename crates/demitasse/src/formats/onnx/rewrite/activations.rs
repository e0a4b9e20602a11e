//! Recording in a file that its layers may round their inputs.

use super::super::annotation::ACTIVATIONS;
use super::super::proto::{NodeProto, StringStringEntryProto};
use super::messages::standard_type;
use super::{Document, Editor, Product};
use crate::tensor::Tensor;

/// The first opset that has `QuantizeLinear`.
const QUANTIZE_OPSET: i64 = 10;

impl Document {
    /// Whether [`Editor::quantize_input`] would leave the file valid.
    pub(crate) fn takes_quantizers(&self) -> bool {
        self.opset >= QUANTIZE_OPSET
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
    /// Lets layers round their inputs block by block. Other runtimes ignore this.
    pub(crate) fn allow_rounding(&mut self) {
        let (key, value) = (ACTIVATIONS.0.into(), ACTIVATIONS.1.into());
        self.metadata.extend(
            (!self.document.rounds_activations).then_some(StringStringEntryProto { key, value }),
        );
    }

    /// Rounds the input of `product` to 256 levels that span a range around zero. Other convolutions,
    /// their pools and their residuals read it rounded too, so that it need not be kept as floats.
    pub(crate) fn quantize_input(&mut self, product: Product, [least, most]: [f32; 2]) {
        let scale = (most - least) / f32::from(u8::MAX);
        let name = self.document.before_pooling(self.document.input_of(product));
        let readers = self.document.readers_of_bytes(name);
        let Some(&first) = readers.first() else { return };
        if !scale.is_normal() || self.redirections.contains_key(&first) {
            return;
        }
        let zero_point =
            self.constant(name, "zero_point", &Tensor::scalar((-least / scale).round() as u8));
        let scale = self.constant(name, "scale", &Tensor::scalar(scale));
        let one = self.constant(name, "unit", &Tensor::scalar(1f32));
        let [codes, whole, rounded] =
            ["levels", "whole", "rounded"].map(|part| self.new_name(name, part));
        // Right after a `DequantizeLinear`, ONNX Runtime would round a layer's weights again, with one
        // scale for all filters. So the scale is a step of its own.
        let steps = [
            ("QuantizeLinear", vec![name.into(), scale.clone(), zero_point.clone()], &codes),
            ("DequantizeLinear", vec![codes.clone(), one, zero_point], &whole),
            ("Mul", vec![whole.clone(), scale], &rounded),
        ];
        let steps = steps.map(|(operator, input, output)| NodeProto {
            op_type: operator.into(),
            input,
            output: vec![output.clone()],
            ..NodeProto::default()
        });
        self.insertions.entry(first.0).or_default().extend(steps);
        self.redirections.extend(readers.into_iter().map(|reader| (reader, rounded.clone())));
    }
}
