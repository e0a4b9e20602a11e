//! Reading and making single nodes and tensors.

use half::{bf16, f16};

use super::super::domain::Domain;
use super::super::proto::{AttributeProto, NodeProto, TensorProto};
use super::super::tensor;
use super::wire::{self, tag};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// The name of a standard operator, or else nothing.
pub(super) fn standard_type(node: &NodeProto) -> &str {
    if Domain::new(&node.domain) == Some(Domain::Standard) { &node.op_type } else { "" }
}

/// The name of one of ONNX Runtime's own operators, or else nothing.
pub(super) fn runtime_type(node: &NodeProto) -> &str {
    if Domain::new(&node.domain) == Some(Domain::Microsoft) { &node.op_type } else { "" }
}

pub(super) fn attribute<'a>(node: &'a NodeProto, name: &str) -> Option<&'a AttributeProto> {
    node.attribute.iter().find(|attribute| attribute.name == name)
}

/// The output of a `Constant` node, and its value.
pub(super) fn constant_of(node: &NodeProto) -> Option<(&String, &TensorProto)> {
    let value = attribute(node, "value").filter(|_| standard_type(node) == "Constant")?;
    node.output.first().zip(value.t.as_deref())
}

pub(super) fn little_endian(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = tensor.as_bytes().to_vec();
    if cfg!(target_endian = "big") {
        bytes.chunks_mut(tensor.dtype().size()).for_each(<[u8]>::reverse);
    }
    bytes
}

/// A copy of the `TensorProto` in `message` that holds `values`.
pub(super) fn with_data(message: &[u8], values: &Tensor) -> Result<Vec<u8>> {
    let stale = [
        tag::TENSOR_FLOAT_DATA,
        tag::TENSOR_INT32_DATA,
        tag::TENSOR_EXTERNAL_DATA,
        tag::TENSOR_DATA_LOCATION,
    ];
    wire::replace(message, &stale, tag::TENSOR_RAW_DATA, [little_endian(values)])
}

/// A tensor of float32, float16 or bfloat16, to which the `values` are rounded.
pub(super) fn float_tensor(shape: &[usize], values: Vec<f32>, dtype: DType) -> Result<Tensor> {
    let bits: Vec<u16> = match dtype {
        DType::F16 => values.iter().map(|&value| f16::from_f32(value).to_bits()).collect(),
        DType::BF16 => values.iter().map(|&value| bf16::from_f32(value).to_bits()).collect(),
        _ => return Tensor::new(shape, values),
    };
    Tensor::from_bytes(dtype, shape, bytemuck::cast_slice(&bits))
}

pub(super) fn initializer(name: &str, values: &Tensor) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: values.shape().iter().map(|&size| size as i64).collect(),
        data_type: type_code(values.dtype()),
        raw_data: little_endian(values).into(),
        ..TensorProto::default()
    }
}

/// The type of a tensor of floats that can be coded.
pub(super) fn float_type(tensor: &TensorProto) -> Option<DType> {
    tensor::dtype(tensor.data_type.into())
        .ok()
        .filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16))
}

pub(super) fn could_be_weights(tensor: &TensorProto) -> bool {
    float_type(tensor).is_some() && tensor.dims.len() >= 2 && !tensor.dims.contains(&0)
}

/// The value of `TensorProto.DataType` for a type.
pub(super) fn type_code(dtype: DType) -> i32 {
    let stands_for = |&code: &i32| tensor::dtype(code.into()).ok() == Some(dtype);
    (1..=16).find(stands_for).expect("every type has a code")
}
