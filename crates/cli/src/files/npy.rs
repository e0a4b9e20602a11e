//! NumPy's `.npy` format: a header, then the elements.

use std::io::{self, Read, Write};

use anyhow::{Result, ensure};
use demitasse::{DType, Tensor};

use super::normalize_bools;
use super::npy_header::Header;
use crate::budget::{Budget, byte_count};
use crate::numbers::{collect, numbers};

/// Reads an array from a source that holds `len` bytes.
pub(super) fn read(source: impl Read, len: u64, budget: Budget) -> Result<Tensor> {
    let mut source = source.take(len);
    let Header { dtype, shape, big_endian, fortran_order } = Header::read(&mut source)?;
    let needed = byte_count(dtype, &shape);
    ensure!(
        needed <= source.limit(),
        "the array is cut off: {dtype} {shape:?} takes {needed} bytes, but only {} are there",
        source.limit()
    );

    budget.check_tensor(dtype, &shape)?;
    let mut tensor = Tensor::zeros(dtype, &shape)?;
    source.read_exact(tensor.view_mut().as_bytes_mut())?;
    // An archive verifies its checksum only on reaching the end.
    let extra = io::copy(&mut source.into_inner().take(1), &mut io::sink())?;
    ensure!(extra == 0, "more data follows the array of {dtype} {shape:?}");

    if big_endian != cfg!(target_endian = "big") {
        tensor.view_mut().as_bytes_mut().chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    normalize_bools(&mut tensor);
    if fortran_order { from_column_major(&tensor) } else { Ok(tensor) }
}

pub(super) fn write(target: &mut impl Write, tensor: &Tensor) -> Result<()> {
    // The format has no bfloat16, and float32 holds each of its values.
    if tensor.dtype() == DType::BF16 {
        return write(target, &collect(DType::F32, tensor.shape(), numbers(tensor))?);
    }
    let header = Header {
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        big_endian: cfg!(target_endian = "big"),
        fortran_order: false,
    };
    header.write(target)?;
    Ok(target.write_all(tensor.as_bytes())?)
}

/// Reorders elements that were stored with the first axis varying fastest.
fn from_column_major(stored: &Tensor) -> Result<Tensor> {
    let (shape, width) = (stored.shape(), stored.dtype().size());
    let mut tensor = Tensor::zeros(stored.dtype(), shape)?;
    let mut view = tensor.view_mut();
    let target = view.as_bytes_mut();
    for (index, element) in stored.as_bytes().chunks_exact(width).enumerate() {
        let (_, position) = shape.iter().fold((index, 0), |(rest, position), &size| {
            (rest / size, position * size + rest % size)
        });
        target[position * width..][..width].copy_from_slice(element);
    }
    Ok(tensor)
}
