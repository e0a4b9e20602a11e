//! The tensors in a model: raw, in typed fields, sparse, or in a file beside it.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use super::proto::{SparseTensorProto, TensorProto};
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
        ..=0 => bail!(Format, "the element type is {code}, but must be positive"),
        8 => "string",
        14 | 15 => "complex",
        16 => "bfloat16",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        25 => "uint2",
        26 => "int2",
        _ => "unknown",
    };
    bail!(Unsupported, "element type {code} ({name}) is not supported")
}

/// Reads a tensor. `folder` is where its external data may be.
pub(super) fn read(
    proto: &TensorProto,
    folder: Option<&Path>,
    mut memory: Memory,
) -> Result<Tensor> {
    let (dtype, shape) = (dtype(proto.data_type.into())?, shape(&proto.dims)?);
    let mut tensor = if proto.is_external {
        read_external(proto, dtype, &shape, folder, memory)?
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

/// Reads a sparse tensor into a dense one.
pub(super) fn read_sparse(
    proto: &SparseTensorProto,
    folder: Option<&Path>,
    mut memory: Memory,
) -> Result<Tensor> {
    let (values, indices) =
        (read(&proto.values, folder, memory)?, read(&proto.indices, folder, memory)?);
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
        DType::F16 => Tensor::from_bytes(dtype, &[ints.len()], narrow::<_, u16>(ints)?.as_bytes())?,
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
    folder: Option<&Path>,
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
    let Some(location) = entry("location").map(|entry| &entry.value) else {
        bail!(Format, "the external data has no location");
    };
    let Some(folder) = folder else {
        bail!(
            Value,
            "the data is in the file {location:?}, so the model must be loaded by its path"
        );
    };
    let offset = number("offset")?.unwrap_or(0);
    let length = number("length")?.unwrap_or(byte_count(dtype, shape)? as u64);
    check_size(dtype, shape, length)?;

    let path = locate(folder, location)?;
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

/// The real path of a regular file under `folder`. A model must not read the user's other files.
fn locate(folder: &Path, location: &str) -> Result<PathBuf> {
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    ensure!(
        Path::new(location).components().all(descends),
        Format,
        "the external data is at {location:?}, but must be inside the model's folder"
    );
    let real = |path: PathBuf| path.canonicalize().map_err(|cause| Error::io("read", &path, cause));
    // The folder of a bare file name is empty, which is no path.
    let (path, folder) = (real(folder.join(location))?, real(folder.join("."))?);
    ensure!(
        path.starts_with(folder),
        Format,
        "the external data is at {location:?}, a link that leads out of the model's folder"
    );
    // Opening a named pipe would wait for ever.
    ensure!(path.is_file(), Format, "the external data is at {location:?}, which is not a file");
    Ok(path)
}
