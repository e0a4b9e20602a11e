//! ONNX's floats of 16 and 8 bits, which are computed in float32.
//!
//! Inputs and constants are widened as they enter the graph, though [weights](super::half_weights) only by
//! a cast. [`SmallFloats`] notes which names have these types in the file, and outputs get theirs back.

use std::collections::HashMap;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::markers;
use super::proto::{AttributeProto, NodeProto};
use crate::error::Result;
use crate::graph::{Graph, Origin, Terminal, Value};
use crate::limits::Memory;
use crate::ops::elementwise::{Cast, RoundTo, SmallFloat, StoreAs};
use crate::tensor::{DType, Tensor};

/// Takes a `TensorProto.DataType`.
pub(super) fn format(code: i64) -> Option<SmallFloat> {
    Some(match code {
        10 => SmallFloat::FLOAT16,
        16 => SmallFloat::BFLOAT16,
        17 => SmallFloat::E4M3FN,
        18 => SmallFloat::E4M3FNUZ,
        19 => SmallFloat::E5M2,
        20 => SmallFloat::E5M2FNUZ,
        _ => return None,
    })
}

/// A tensor that was stored with the type `code`, as float32 if that is a small float.
pub(super) fn widened(stored: Tensor, code: i32, mut memory: Memory) -> Result<Tensor> {
    let Some(format) = format(code.into()) else { return Ok(stored) };
    memory.add(stored.as_bytes().len());
    let mut wide = Tensor::zeros_within(&mut memory, DType::F32, stored.shape())?;
    let mut view = wide.view_mut();
    let out = view.values::<f32>();
    match format.dtype {
        Some(DType::F16) => stored.view().values::<f16>().convert_to_f32_slice(out),
        Some(_) => stored.view().values::<bf16>().convert_to_f32_slice(out),
        None => {
            let values = format.byte_values();
            for (out, &byte) in out.iter_mut().zip(stored.as_bytes()) {
                *out = values[usize::from(byte)];
            }
        }
    }
    Ok(wide)
}

/// The names that have a float type of 16 or 8 bits in the file, if they are float32 in the graph.
#[derive(Default)]
pub(crate) struct SmallFloats(HashMap<String, SmallFloat>);

impl SmallFloats {
    pub(crate) fn get(&self, name: &str) -> Option<SmallFloat> {
        self.0.get(name).copied()
    }

    /// Notes the type of an initializer.
    pub(super) fn note(&mut self, name: &str, code: i32) {
        self.0.extend(format(code.into()).map(|format| (name.to_owned(), format)));
    }

    /// The value that nodes read in place of an input. One of bfloat16, which NumPy lacks, takes float32.
    pub(super) fn widen_input(&mut self, graph: &mut Graph, input: &mut Terminal) -> Result<Value> {
        let Some(format) = declared(input) else { return Ok(input.value) };
        self.0.insert(input.name.clone(), format);
        if input.dtype == Some(DType::BF16) {
            input.dtype = Some(DType::F32);
            input.rounds_to_bfloat16 = true;
            return graph.add(&origin(input), RoundTo { format, saturates: false }, &[input.value]);
        }
        graph.add(&origin(input), Cast(DType::F32), &[input.value])
    }

    /// Gives an output the type that the file declares, or else the one that follows from its nodes.
    pub(super) fn restore_output(
        &mut self,
        graph: &mut Graph,
        output: &mut Terminal,
    ) -> Result<()> {
        let inferred = || self.0.get(&output.name).copied();
        let format = if output.dtype.is_some() { declared(output) } else { inferred() };
        if let Some(dtype) = format.and_then(|format| format.dtype) {
            output.value = graph.add(&origin(output), StoreAs(dtype), &[output.value])?;
            graph.names.insert(output.name.clone(), output.value);
        }
        // Fetching an output gives what a plain run does.
        self.0.remove(&output.name);
        Ok(())
    }

    /// Notes the type of a node's results.
    ///
    /// Whether those are floats at all is not known yet, so the result of `Shape` or `Less` is noted
    /// too. That does no harm: a note has an effect only on float32, and an operator that makes floats
    /// of integers does not take its type from them.
    pub(super) fn follow(&mut self, node: &NodeProto) {
        if markers::has_bodies(node) {
            return self.follow_body(node);
        }
        let stated = |attribute: &AttributeProto| match attribute.name.as_str() {
            "to" | "dtype" | "output_dtype" => Some(attribute.i).filter(|&code| code != 0),
            _ => (attribute.t.as_deref())
                .or(attribute.sparse_tensor.as_ref().map(|sparse| &sparse.values))
                .map(|tensor| tensor.data_type.into()),
        };
        let inherited = || self.0.get(node.input.get(typing_input(node)?)?).copied();
        let Some(format) = node.attribute.iter().find_map(stated).map_or_else(inherited, format)
        else {
            return;
        };
        // The mean and the deviation are float32, whatever is normalized.
        let count = if node.op_type == "LayerNormalization" { 1 } else { node.output.len() };
        let named = node.output.iter().take(count).filter(|name| !name.is_empty());
        self.0.extend(named.map(|name| (name.clone(), format)));
    }

    /// A body's inputs have the types that it declares, and its owner's outputs those of its results.
    fn follow_body(&mut self, node: &NodeProto) {
        let Some(body) = markers::opened(node) else {
            for (output, result) in node.output.iter().rev().zip(node.input.iter().rev()) {
                self.0.extend(self.get(result).map(|format| (output.clone(), format)));
            }
            self.0.remove("");
            return;
        };
        for (name, input) in
            node.output[1..].iter().zip(&body.input).filter(|own| !own.0.is_empty())
        {
            let declared = input.declared.as_ref().and_then(|own| own.tensor_type.as_ref());
            self.note(name, declared.map_or(0, |declared| declared.elem_type));
        }
    }
}

/// The input whose type a node's results have, unless an attribute states one.
fn typing_input(node: &NodeProto) -> Option<usize> {
    match node.op_type.as_str() {
        "ConstantOfShape" => None,
        "CastLike" | "DequantizeLinear" | "RMSNormalization" | "Where" => Some(1),
        "EmbedLayerNormalization"
        | "GatherBlockQuantized"
        | "MatMulIntegerToFloat"
        | "QAttention"
        | "QuantizeLinear" => Some(2),
        _ => Some(0),
    }
}

fn declared(terminal: &Terminal) -> Option<SmallFloat> {
    [SmallFloat::FLOAT16, SmallFloat::BFLOAT16]
        .into_iter()
        .find(|small| small.dtype == terminal.dtype)
}

fn origin(terminal: &Terminal) -> Arc<Origin> {
    Arc::new(Origin { name: terminal.name.clone(), operator: "Cast".into() })
}
