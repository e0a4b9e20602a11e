//! NumPy's `.npy` format: a header, then the elements.

use std::io::{Read, Seek, Write};

use anyhow::{Result, ensure};
use demitasse::{DType, Tensor};

use super::archive::{Archive, BufReadSeek};
use super::npy_header::{self, Header};
use super::rows::Rows;
use crate::budget::{Budget, byte_count};
use crate::numbers::{collect, numbers};

/// A file, as an archive of one array without a name.
pub(super) struct Npy {
    pub source: Box<dyn BufReadSeek>,
    pub len: u64,
}

impl Archive for Npy {
    fn names(&self) -> Vec<String> {
        vec![String::new()]
    }

    fn read(&mut self, _: usize, budget: Budget) -> Result<Tensor> {
        self.source.rewind()?;
        read(&mut self.source, self.len, budget)
    }

    fn rows(&mut self, _: usize, budget: Budget) -> Result<Rows<'_>> {
        self.source.rewind()?;
        rows(&mut self.source, self.len, budget)
    }
}

/// Reads an array from a source that holds `len` bytes.
pub(super) fn read(source: impl Read, len: u64, budget: Budget) -> Result<Tensor> {
    let (stored, fortran_order) = open(source, len)?;
    read_all(stored, fortran_order, budget)
}

/// Like [`read`], a part at a time.
pub(super) fn rows<'a>(source: impl Read + 'a, len: u64, budget: Budget) -> Result<Rows<'a>> {
    match open(source, len)? {
        (stored, false) => Ok(stored),
        // Each row is spread over the whole file.
        (stored, true) => read_all(stored, true, budget).map(Rows::whole),
    }
}

/// The elements as they are stored, and whether that is in column-major order.
fn open<'a>(source: impl Read + 'a, len: u64) -> Result<(Rows<'a>, bool)> {
    let mut source = source.take(len);
    let Header { dtype, shape, big_endian, fortran_order } = Header::read(&mut source)?;
    let needed = byte_count(dtype, &shape);
    ensure!(
        needed <= source.limit(),
        "the array is cut off: {dtype} {shape:?} takes {needed} bytes, but only {} are there",
        source.limit()
    );
    Ok((Rows::new(dtype, shape, big_endian, source.into_inner()), fortran_order))
}

fn read_all(mut stored: Rows, fortran_order: bool, budget: Budget) -> Result<Tensor> {
    let tensor = stored.read(&stored.shape.clone(), budget)?;
    stored.finish()?;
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

/// Whether a file starts as [`write_strings`] starts one.
pub(super) fn holds_strings(mut source: impl Read) -> bool {
    let mut start = [0; 32];
    source.read_exact(&mut start).is_ok()
        && String::from_utf8_lossy(&start).contains("'descr': '<U")
}

pub(super) fn write_strings(target: &mut impl Write, strings: &[String]) -> Result<()> {
    let width = strings.iter().map(|string| string.chars().count()).max().unwrap_or(1);
    npy_header::write_for_strings(target, strings.len(), width)?;
    for string in strings {
        let padded = string.chars().map(u32::from).chain(std::iter::repeat(0)).take(width);
        target.write_all(&Vec::from_iter(padded.flat_map(u32::to_le_bytes)))?;
    }
    Ok(())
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
