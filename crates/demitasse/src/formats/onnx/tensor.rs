//! The tensors in a model: raw, in typed fields, sparse, or in a file beside it.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::proto::{SparseTensorProto, TensorProto};
use super::{external, small_floats};
use crate::error::{Error, Result, bail, ensure};
use crate::limits::Memory;
use crate::tensor::{DType, Element, Shape, Tensor, byte_count, reserve, strides};

/// The element type that a `TensorProto.DataType` code stands for.
pub(super) fn dtype(code: i64) -> Result<DType> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        ..=0 => bail!(Format, "the element type is {code}, but must be positive"),
        8 => "string",
        14 | 15 => "complex",
        17..=20 => bail!(
            Unsupported,
            "element type {code} (float8) is supported only inside a graph, not as an input or an output"
        ),
        24 => "float8e8m0",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        25 => "uint2",
        26 => "int2",
        _ => "unknown",
    };
    bail!(Unsupported, "element type {code} ({name}) is not supported")
}

/// Reads a tensor to compute with, in which floats of 16 and 8 bits have become float32.
pub(super) fn read_wide(
    proto: &TensorProto,
    model: Option<&Path>,
    memory: Memory,
) -> Result<Tensor> {
    small_floats::widened(read(proto, model, memory)?, proto.data_type, memory)
}

/// Reads a tensor as it is stored, with floats of 8 bits as bytes. `model` is the path of the model's
/// file, beside which its external data may be.
pub(super) fn read(
    proto: &TensorProto,
    model: Option<&Path>,
    mut memory: Memory,
) -> Result<Tensor> {
    let dtype = match small_floats::format(proto.data_type.into()) {
        Some(format) => format.dtype.unwrap_or(DType::U8),
        None => dtype(proto.data_type.into())?,
    };
    let shape = shape(&proto.dims)?;
    let mut tensor = if proto.is_external {
        read_external(proto, dtype, &shape, model, memory)?
    } else if proto.raw_data.is_empty() {
        return read_typed(proto, dtype, &shape);
    } else {
        check_size(dtype, &shape, proto.raw_data.len() as u64)?;
        reserve(&mut memory, dtype, &shape)?;
        Tensor::from_bytes(dtype, &shape, &proto.raw_data)?
    };
    let mut view = tensor.view_mut();
    if dtype == DType::Bool {
        view.as_bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    } else if cfg!(target_endian = "big") {
        view.as_bytes_mut().chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(tensor)
}

/// Reads a sparse tensor into a dense one, to compute with.
pub(super) fn read_sparse(
    proto: &SparseTensorProto,
    model: Option<&Path>,
    mut memory: Memory,
) -> Result<Tensor> {
    let (values, indices) =
        (read_wide(&proto.values, model, memory)?, read(&proto.indices, model, memory)?);
    let mut dense = Tensor::zeros_within(&mut memory, values.dtype(), &shape(&proto.dims)?)?;
    // An index is one position in the flattened tensor, or one coordinate for each axis.
    let sizes = match *indices.shape() {
        [count] if count == values.len() => Shape::from_slice(&[dense.len()]),
        [count, rank] if count == values.len() && rank == dense.shape().len() => {
            Shape::from_slice(dense.shape())
        }
        _ => bail!(
            Format,
            "indices of shape {:?} cannot place {} values in shape {:?}",
            indices.shape(),
            values.len(),
            dense.shape()
        ),
    };
    let (indices, strides) = (indices.view().to_integers("indices")?, strides(&sizes));
    let (width, mut out) = (values.dtype().size(), dense.view_mut());
    for (at, value) in values.as_bytes().chunks(width).enumerate() {
        let index = &indices[at * sizes.len()..][..sizes.len()];
        let is_inside = index.iter().zip(&sizes).all(|(i, &size)| (0..size as i64).contains(i));
        ensure!(is_inside, Format, "index {at} is {index:?}, which is outside {sizes:?}");
        let position: usize = index.iter().zip(&strides).map(|(&i, step)| i as usize * step).sum();
        out.as_bytes_mut()[position * width..][..width].copy_from_slice(value);
    }
    Ok(dense)
}

pub(super) fn shape(dims: &[i64]) -> Result<Shape> {
    match dims.iter().map(|&size| usize::try_from(size)).collect() {
        Ok(shape) => Ok(shape),
        Err(_) => bail!(Format, "the shape is {dims:?}, but sizes cannot be negative"),
    }
}

/// Comes before any allocation, so that a small file cannot ask for much memory.
fn check_size(dtype: DType, shape: &[usize], stored: u64) -> Result<()> {
    let needed = byte_count(dtype, shape)?;
    ensure!(
        stored == needed as u64,
        Format,
        "{dtype} {shape:?} takes {needed} bytes, but {stored} are stored"
    );
    Ok(())
}

fn read_typed(proto: &TensorProto, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    fn narrow<Wide: Copy + Display, T: Element + TryFrom<Wide>>(values: &[Wide]) -> Result<Tensor> {
        let narrowed = values.iter().enumerate().map(|(at, &value)| match T::try_from(value) {
            Ok(value) => Ok(value),
            Err(_) => bail!(Format, "element {at} is {value}, which does not fit in {}", T::DTYPE),
        });
        narrowed.collect::<Result<_>>().map(Tensor::vector)
    }
    let ints = &proto.int32_data;
    let flat = match dtype {
        DType::Bool => Tensor::vector(ints.iter().map(|&value| value != 0).collect()),
        DType::I8 => narrow::<_, i8>(ints)?,
        DType::U8 => narrow::<_, u8>(ints)?,
        DType::I16 => narrow::<_, i16>(ints)?,
        DType::U16 => narrow::<_, u16>(ints)?,
        DType::F16 | DType::BF16 => {
            Tensor::from_bytes(dtype, &[ints.len()], narrow::<_, u16>(ints)?.as_bytes())?
        }
        DType::I32 => Tensor::vector(ints.clone()),
        DType::U32 => narrow::<_, u32>(&proto.uint64_data)?,
        DType::I64 => Tensor::vector(proto.int64_data.clone()),
        DType::U64 => Tensor::vector(proto.uint64_data.clone()),
        DType::F32 => Tensor::vector(proto.float_data.clone()),
        DType::F64 => Tensor::vector(proto.double_data.clone()),
    };
    check_size(dtype, shape, flat.as_bytes().len() as u64)?;
    flat.reshape(shape)
}

fn read_external(
    proto: &TensorProto,
    dtype: DType,
    shape: &[usize],
    model: Option<&Path>,
    mut memory: Memory,
) -> Result<Tensor> {
    let entry = |key: &str| proto.external_data.iter().find(|entry| entry.key == key);
    let number = |key| match entry(key).map(|entry| (&entry.value, entry.value.parse::<u64>())) {
        None => Ok(None),
        Some((_, Ok(number))) => Ok(Some(number)),
        Some((text, Err(_))) => {
            bail!(Format, "the external data's {key} is {text:?}, but must be a count of bytes")
        }
    };
    let Some(location) = external::location(proto) else {
        bail!(Format, "the external data has no location");
    };
    let Some(model) = model else {
        bail!(
            Value,
            "the data is in the file {location:?}, so the model must be loaded by its path"
        );
    };
    let offset = number("offset")?.unwrap_or(0);
    let length = number("length")?.unwrap_or(byte_count(dtype, shape)? as u64);
    check_size(dtype, shape, length)?;

    let path = external::locate(model, location)?;
    let unreadable = |cause| Error::io("read", &path, cause);
    let mut file = File::open(&path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    ensure!(
        offset.checked_add(length).is_some_and(|end| end <= size),
        Format,
        "the data is {length} bytes at offset {offset}, but {location:?} has only {size} bytes"
    );
    let mut tensor = Tensor::zeros_within(&mut memory, dtype, shape)?;
    file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
    file.read_exact(tensor.view_mut().as_bytes_mut()).map_err(unreadable)?;
    Ok(tensor)
}
