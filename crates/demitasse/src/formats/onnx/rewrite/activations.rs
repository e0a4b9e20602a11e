//! Recording in a file that its layers may round their inputs.

use super::super::annotation::ACTIVATIONS;
use super::super::proto::{NodeProto, StringStringEntryProto};
use super::{Document, Editor, Product, standard_type};
use crate::tensor::Tensor;

/// The first opset that has `QuantizeLinear`.
const QUANTIZE_OPSET: i64 = 10;

impl Document {
    /// Whether [`Editor::quantize_input`] would leave the file valid.
    pub(crate) fn takes_quantizers(&self) -> bool {
        self.opset >= QUANTIZE_OPSET
    }

    /// The input of the max pool that makes this value, if nothing else reads that, or else the value.
    /// Rounding either gives the same, and a pool of bytes is quicker.
    fn before_pooling<'a>(&'a self, name: &'a str) -> &'a str {
        let makes_it =
            |node: &&NodeProto| standard_type(node) == "MaxPool" && node.output == [name];
        let input = self.graph.node.iter().find(makes_it).and_then(|pool| pool.input.first());
        input.filter(|input| self.is_read_once(input)).map_or(name, String::as_str)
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

    /// Rounds the input of `product` to 256 levels that span a range around zero. Every node then reads
    /// it so, which lets a residual be bytes too.
    pub(crate) fn quantize_input(&mut self, product: Product, [least, most]: [f32; 2]) {
        let scale = (most - least) / f32::from(u8::MAX);
        let name = self.document.before_pooling(self.document.input_of(product));
        if !scale.is_normal() || self.redirections.contains_key(name) {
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
        self.insertions.entry(self.document.readers[name][0].0).or_default().extend(steps);
        self.redirections.insert(name, rounded);
    }
}
