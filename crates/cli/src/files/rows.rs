//! An array that is read a part at a time, along its first axis.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use demitasse::{DType, Tensor};

use crate::budget::Budget;
use crate::numbers::{collect, numbers};

pub(crate) struct Rows<'a> {
    /// The type that a read gives.
    pub dtype: DType,
    stored: DType,
    /// That of the whole array.
    pub shape: Vec<usize>,
    elements: Box<dyn Read + 'a>,
    swaps_bytes: bool,
}

impl<'a> Rows<'a> {
    /// `elements` are in row-major order.
    pub(super) fn new(
        dtype: DType,
        shape: Vec<usize>,
        big_endian: bool,
        elements: impl Read + 'a,
    ) -> Self {
        let swaps_bytes = big_endian != cfg!(target_endian = "big");
        Self { dtype, stored: dtype, shape, elements: Box::new(elements), swaps_bytes }
    }

    pub(crate) fn whole(tensor: Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Self::new(dtype, shape, cfg!(target_endian = "big"), io::Cursor::new(Elements(tensor)))
    }

    /// The next elements, as many as `shape` holds.
    pub(crate) fn read(&mut self, shape: &[usize], budget: Budget) -> Result<Tensor> {
        budget.check_tensor(self.dtype, shape)?;
        let mut tensor = Tensor::zeros(self.stored, shape)?;
        let mut view = tensor.view_mut();
        self.elements.read_exact(view.as_bytes_mut())?;
        if self.swaps_bytes {
            view.as_bytes_mut().chunks_exact_mut(self.stored.size()).for_each(<[u8]>::reverse);
        }
        normalize_bools(&mut tensor);
        if self.stored == self.dtype {
            Ok(tensor)
        } else {
            collect(self.dtype, shape, numbers(&tensor))
        }
    }

    /// Follows the last read. An archive verifies its checksum only on reaching the end.
    pub(crate) fn finish(self) -> Result<()> {
        let Self { dtype, shape, elements, .. } = self;
        let extra = io::copy(&mut elements.take(1), &mut io::sink())?;
        ensure!(extra == 0, "more data follows the array of {dtype} {shape:?}");
        Ok(())
    }
}

struct Elements(Tensor);

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// Makes every true element 1. NumPy takes any byte but 0 as true.
fn normalize_bools(tensor: &mut Tensor) {
    if tensor.dtype() == DType::Bool {
        tensor.view_mut().as_bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}
