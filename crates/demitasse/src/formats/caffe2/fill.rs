//! Imports the operators that make constants, and the others that name an element type.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::elementwise::Cast;
use crate::ops::shape::{Concat, Expand, ReshapeBy, ShapeOf, integers};
use crate::tensor::{DType, Element, Shape, Tensor, match_dtype};

/// The members of `TensorProto.DataType` that a tensor can hold.
const DTYPES: [(i64, &str, DType); 10] = [
    (1, "FLOAT", DType::F32),
    (2, "INT32", DType::I32),
    (5, "BOOL", DType::Bool),
    (6, "UINT8", DType::U8),
    (7, "INT8", DType::I8),
    (8, "UINT16", DType::U16),
    (9, "INT16", DType::I16),
    (10, "INT64", DType::I64),
    (12, "FLOAT16", DType::F16),
    (13, "DOUBLE", DType::F64),
];

pub(super) fn cast(node: &mut Builder) -> Result<Value> {
    // Only the gradient needs the old type.
    node.ignore(&["from_type"]);
    node.apply(Cast(dtype(node, "to")?.unwrap_or(DType::F32)))
}

pub(super) fn constant_fill(node: &mut Builder) -> Result<Value> {
    let value = node.attribute("value");
    let (float, whole) = (value.and_then(|value| value.f), value.and_then(|value| value.i));
    ensure!(
        value.is_none() || float.is_some() || whole.is_some(),
        Unsupported,
        "attribute \"value\" must be a number"
    );
    let dtype =
        dtype(node, "dtype")?.unwrap_or(if whole.is_some() { DType::I64 } else { DType::F32 });
    let value = match (node.optional_input(1), float) {
        (Some(input), _) => input,
        (None, Some(float)) => numbers(node, dtype, &[float], &[])?,
        (None, None) => numbers(node, dtype, &[], &[whole.unwrap_or(0)])?,
    };
    let as_scalar = ReshapeBy::new(move |value| {
        value[0].require_dtype("the value", &[dtype])?;
        let shape = value[0].shape;
        ensure!(
            value[0].len() == 1,
            Value,
            "the value has shape {shape:?}, but must be one number"
        );
        Ok(Shape::new())
    });
    let value = node.add(as_scalar, &[value])?;
    let shape = output_shape(node)?;
    node.add(Expand, &[value, shape])
}

/// Only `GivenTensorFill` lets an attribute choose the type.
pub(super) fn given_tensor(node: &mut Builder, own_type: Option<DType>) -> Result<Value> {
    node.ignore(&["dtype"]);
    let dtype = match own_type {
        Some(own_type) => own_type,
        None => dtype(node, "dtype")?.unwrap_or(DType::F32),
    };
    let values = match node.attribute("values") {
        Some(values) if !values.floats.is_empty() => numbers(node, dtype, &values.floats, &[])?,
        _ => numbers(node, dtype, &[], node.ints("values")?.unwrap_or_default())?,
    };
    shaped(node, values)
}

pub(super) fn given_bytes(node: &mut Builder) -> Result<Value> {
    node.ignore(&["dtype"]);
    let Some([bytes]) = node.strings("values")? else {
        bail!(Value, "attribute \"values\" must be a list of one string");
    };
    let values = node.constant(Tensor::vector(bytes.to_vec()));
    shaped(node, values)
}

fn shaped(node: &mut Builder, values: Value) -> Result<Value> {
    let fill = ReshapeBy::new(|inputs| {
        let (count, sizes) = (inputs[0].len(), integers(inputs[1], "the shape")?);
        let shape: Option<Shape> = sizes.iter().map(|&size| size.try_into().ok()).collect();
        let len = |shape: &Shape| shape.iter().copied().try_fold(1, usize::checked_mul);
        match shape.filter(|shape| len(shape) == Some(count)) {
            Some(shape) => Ok(shape),
            None => bail!(Value, "there are {count} values, which do not fill the shape {sizes:?}"),
        }
    });
    let shape = output_shape(node)?;
    node.add(fill, &[values, shape])
}

/// The shape of a fill: the attribute `shape`, or else that of an input followed by `extra_shape`.
fn output_shape(node: &mut Builder) -> Result<Value> {
    let stated = node.ints("shape")?.unwrap_or_default();
    let extra = node.ints("extra_shape")?.unwrap_or_default();
    let input_is_shape = node.flag("input_as_shape")?.unwrap_or(false);
    let Some(input) = node.optional_input(0) else {
        let needs_input = input_is_shape || !extra.is_empty();
        ensure!(!needs_input, Value, "extra_shape and input_as_shape need an input");
        return Ok(node.constant(Tensor::vector(stated.to_vec())));
    };
    ensure!(stated.is_empty(), Value, "the shape is both an input and an attribute");
    let leading = if input_is_shape {
        let is_integer = ReshapeBy::check(|shape| {
            shape[0].require_dtype("the shape", &[DType::I32, DType::I64])
        });
        let shape = node.add(is_integer, &[input])?;
        node.add(Cast(DType::I64), &[shape])?
    } else {
        node.add(ShapeOf::WHOLE, &[input])?
    };
    let extra = node.constant(Tensor::vector(extra.to_vec()));
    node.add(Concat { axis: 0 }, &[leading, extra])
}

/// A vector of `floats`, or of `ints` if there are none. Files hold no other kinds of number.
fn numbers(node: &mut Builder, dtype: DType, floats: &[f32], ints: &[i64]) -> Result<Value> {
    let tensor = match floats {
        [] => {
            match_dtype!(dtype, T in integers => narrowed::<T>(ints)?, _ => Tensor::vector(ints.to_vec()))
        }
        _ if dtype.is_float() => Tensor::vector(floats.to_vec()),
        _ => bail!(Type, "the values are floats, but the tensor is {dtype}"),
    };
    let (is_of_type, values) = (tensor.dtype() == dtype, node.constant(tensor));
    if is_of_type { Ok(values) } else { node.add(Cast(dtype), &[values]) }
}

fn narrowed<T: Element + TryFrom<i64>>(ints: &[i64]) -> Result<Tensor> {
    match ints.iter().map(|&int| T::try_from(int).map_err(|_| int)).collect() {
        Ok(values) => Ok(Tensor::vector(values)),
        Err(int) => bail!(Value, "the value {int} does not fit in {}", T::DTYPE),
    }
}

/// An attribute that holds an element type's number or name.
fn dtype(node: &Builder, attribute: &str) -> Result<Option<DType>> {
    let Some(given) = node.attribute(attribute) else { return Ok(None) };
    let name = String::from_utf8_lossy(given.s.as_deref().unwrap_or_default());
    match DTYPES.iter().find(|known| given.i == Some(known.0) || name.eq_ignore_ascii_case(known.1))
    {
        Some(&(_, _, dtype)) => Ok(Some(dtype)),
        None => bail!(
            Unsupported,
            "attribute {attribute:?} is {}, which is not a type of numbers or of booleans",
            given.i.map_or_else(|| format!("{name:?}"), |number| number.to_string())
        ),
    }
}
