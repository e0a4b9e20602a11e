//! ONNX's `.pb` files, which hold one tensor and its name.

use std::io::Read;

use anyhow::Result;
use demitasse::Tensor;

use super::Archive;
use crate::budget::Budget;

pub(super) struct OnnxTensor {
    name: String,
    tensor: Tensor,
}

impl OnnxTensor {
    pub(super) fn open(source: impl Read, len: u64, budget: Budget) -> Result<Self> {
        budget.check(len, "the file")?;
        let mut bytes = Vec::new();
        source.take(len).read_to_end(&mut bytes)?;
        let (name, tensor) = demitasse::read_onnx_tensor(bytes)?;
        Ok(Self { name, tensor })
    }
}

impl Archive for OnnxTensor {
    fn names(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn read(&mut self, _: usize, budget: Budget) -> Result<Tensor> {
        budget.check_tensor(self.tensor.dtype(), self.tensor.shape())?;
        Ok(self.tensor.clone())
    }
}
