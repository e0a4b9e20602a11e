//! Readers of model files and of tensor files.

mod onnx;

use std::path::Path;

use crate::error::{Result, ensure};
use crate::graph::Graph;

/// Reads a model. `folder` is where its external data may be, if it came from a file.
pub(crate) fn read_model(bytes: Vec<u8>, folder: Option<&Path>) -> Result<Graph> {
    ensure!(!bytes.is_empty(), Format, "the file is empty");
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        Format,
        "the file is a Git LFS pointer, not a model; `git lfs pull` fetches the model"
    );
    onnx::read(bytes.into(), folder)
}
