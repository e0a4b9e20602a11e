//! The `.safetensors` format.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, bail, ensure};
use demitasse::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use super::archive::{Archive, BufReadSeek};
use super::rows::Rows;
use crate::budget::Budget;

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

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct Safetensors {
    source: Box<dyn BufReadSeek>,
    data_start: u64,
    metadata: Metadata,
    names: Vec<String>,
}

impl Safetensors {
    /// Reads only the header. The library's own reader needs the whole file in memory.
    pub(super) fn open(mut source: Box<dyn BufReadSeek>, len: u64, budget: Budget) -> Result<Self> {
        let damaged = "the archive is damaged or cut off";
        let mut prefix = [0; 8];
        source.read_exact(&mut prefix).context(damaged)?;
        let header_len = u64::from_le_bytes(prefix);
        ensure!(
            header_len <= MAX_HEADER_BYTES.min(len),
            "{damaged}: its header cannot have {header_len} bytes"
        );
        budget.check(header_len, "the file's header")?;
        // The library checks here that the tensors leave no gap and do not overlap.
        let metadata: Metadata =
            serde_json::from_reader((&mut source).take(header_len)).context(damaged)?;
        let data_start = prefix.len() as u64 + header_len;
        let declared = data_start.saturating_add(metadata.data_len() as u64);
        ensure!(declared == len, "{damaged}: it declares {declared} bytes, but has {len}");
        Ok(Self { source, data_start, names: metadata.offset_keys(), metadata })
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

    fn rows(&mut self, index: usize, _: Budget) -> Result<Rows<'_>> {
        let info = self.metadata.info(&self.names[index]).context("the archive is damaged")?;
        let (start, end) = info.data_offsets;
        self.source.seek(SeekFrom::Start(self.data_start + start as u64))?;
        let data = (&mut self.source).take((end - start) as u64);
        let Some(&(_, dtype)) = TYPES.iter().find(|entry| entry.0 == info.dtype) else {
            bail!(
                "the type is {}, but must be bool, an integer, or a float of 16 to 64 bits",
                info.dtype
            );
        };
        let mut rows = Rows::new(dtype, info.shape.clone(), false, data);
        if dtype == DType::BF16 {
            rows.dtype = DType::F32;
        }
        Ok(rows)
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
