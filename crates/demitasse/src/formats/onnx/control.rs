//! Imports `If` and `Loop`, whose bodies have been [written in line](super::bodies).

use super::builder::Builder;
use super::markers::{CONCATENATES, OPENS, SIGNATURE};
use super::proto::{DimensionProto, ValueInfoProto};
use super::tensor;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::control::{Control, Loop, Scan};
use crate::tensor::{DType, Shape, Tensor, TensorType};

pub(super) fn branch(node: &mut Builder) -> Result<Value> {
    let op = if node.body(OPENS)?.is_some() { Control::Enter } else { Control::If };
    let inputs = (0..node.listed_inputs()).map(|index| node.input(index));
    add(node, op, &inputs.collect::<Result<Vec<_>>>()?)
}

pub(super) fn repeat(node: &mut Builder) -> Result<Value> {
    let Some(body) = node.body(SIGNATURE)? else { return branch(node) };
    let (carried, concatenates) =
        (body.input.len() - 2, node.ints(CONCATENATES)?.unwrap_or_default());
    let scan =
        |(output, &flag): (_, &i64)| Scan { declared: declared(output), concatenates: flag == 1 };
    let op = Loop {
        carried,
        counter_shapes: [0, 1].map(|at| Shape::from_elem(1, declared(&body.input[at]).shape.len())),
        scans: body.output[1 + carried..].iter().zip(concatenates).map(scan).collect(),
    };
    let mut inputs =
        vec![node.input_or(0, Tensor::scalar(i64::MAX)), node.input_or(1, Tensor::scalar(true))];
    for index in 2..node.listed_inputs() {
        inputs.push(node.input(index)?);
    }
    add(node, Control::Loop(op), &inputs)
}

fn add(node: &mut Builder, op: Control, inputs: &[Value]) -> Result<Value> {
    match &node.add_several(op, inputs, node.output_count())?[..] {
        [] => Ok(node.absent()),
        outputs => node.outputs(outputs),
    }
}

/// A value's type as it is computed, with 0 for each size that the file leaves open.
fn declared(info: &ValueInfoProto) -> TensorType {
    let tensor = info.declared.as_ref().and_then(|declared| declared.tensor_type.as_ref());
    let dtype = tensor.and_then(|tensor| tensor::dtype(tensor.elem_type.into()).ok());
    let axes =
        tensor.and_then(|tensor| tensor.shape.as_ref()).into_iter().flat_map(|shape| &shape.dim);
    TensorType {
        dtype: dtype.filter(|dtype| !dtype.is_half()).unwrap_or(DType::F32),
        shape: axes.map(|axis: &DimensionProto| axis.dim_value.try_into().unwrap_or(0)).collect(),
    }
}
