//! The `.safetensors` format.

use std::collections::HashMap;
use std::io::{Read, Write};

use anyhow::{Context, Result, bail, ensure};
use demitasse::{DType, Tensor};
use half::bf16;
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensors};

use super::archive::Archive;
use super::rows::Rows;
use crate::budget::Budget;
use crate::numbers::{self, Number};

const _: () = assert!(cfg!(target_endian = "little"), "elements are copied as they are stored");

const TYPES: [(Dtype, DType); 13] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::I16, DType::I16),
    (Dtype::U16, DType::U16),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I64, DType::I64),
    (Dtype::U64, DType::U64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

pub(super) struct Safetensors {
    bytes: Vec<u8>,
    metadata: Metadata,
    names: Vec<String>,
}

impl Safetensors {
    pub(super) fn open(source: impl Read, len: u64, budget: Budget) -> Result<Self> {
        budget.check(len, "the file")?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len.try_into()?)?;
        source.take(len).read_to_end(&mut bytes)?;
        let (_, metadata) =
            SafeTensors::read_metadata(&bytes).context("the archive is damaged or cut off")?;
        Ok(Self { bytes, names: metadata.offset_keys(), metadata })
    }
}

impl Archive for Safetensors {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn read(&mut self, index: usize, budget: Budget) -> Result<Tensor> {
        let mut rows = self.rows(index, budget)?;
        rows.read(&rows.shape.clone(), budget)
    }

    fn rows(&mut self, index: usize, budget: Budget) -> Result<Rows<'_>> {
        let info = self.metadata.info(&self.names[index]).context("the archive is damaged")?;
        let (start, end) = info.data_offsets;
        let data = &self.bytes[self.bytes.len() - self.metadata.data_len()..][start..end];
        if info.dtype == Dtype::BF16 {
            budget.check_tensor(DType::F32, &info.shape)?;
            let values = data.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes));
            let values = values.map(|value| Number::Float(value.into()));
            return numbers::collect(DType::F32, &info.shape, values).map(Rows::whole);
        }
        let Some(&(_, dtype)) = TYPES.iter().find(|entry| entry.0 == info.dtype) else {
            bail!(
                "the type is {}, but must be bool, an integer, or a float of 16 to 64 bits",
                info.dtype
            );
        };
        Ok(Rows::new(dtype, info.shape.clone(), false, data))
    }
}

/// `files` goes into the metadata, as a list in JSON, unless it is empty.
pub(super) fn write(
    mut target: impl Write,
    arrays: &[(String, Tensor)],
    files: &[String],
) -> Result<()> {
    let mut views = Vec::new();
    for (name, tensor) in arrays {
        ensure!(name != "__metadata__", "the format reserves the name {name:?}; save as .npz");
        let Some(&(dtype, _)) = TYPES.iter().find(|entry| entry.1 == tensor.dtype()) else {
            bail!("output {name:?} is {}, which the format cannot hold", tensor.dtype());
        };
        views.push((name, TensorView::new(dtype, tensor.shape().to_vec(), tensor.as_bytes())?));
    }
    let files = (!files.is_empty()).then(|| serde_json::to_string(files)).transpose()?;
    let metadata = files.map(|files| HashMap::from([("files".into(), files)]));
    Ok(target.write_all(&safetensors::serialize(views, metadata)?)?)
}
