//! Readers of model files, which are told apart by their contents.

mod builder;
mod caffe2;
mod fields;
mod foreign;
pub(crate) mod gguf;
mod normalization;
mod onnx;
mod size;
mod transposed;
mod unsupported;

use std::path::Path;

use bytes::Bytes;

pub(crate) use self::caffe2::Net;
pub use self::onnx::{Description, read_onnx_tensor};
pub(crate) use self::onnx::{FileMetadata, OnnxModel, Reload, Replaceable, rewrite};
pub(crate) use self::size::read_file;
use crate::error::{Result, bail};
use crate::limits::Memory;

/// What a model file holds.
pub(crate) enum Imported {
    Onnx(OnnxModel),
    Caffe2(Net),
}

/// Reads a model. If it came from a file, any external data is beside that `path`.
pub(crate) fn read_model(bytes: Bytes, path: Option<&Path>, memory: Memory) -> Result<Imported> {
    check_is_model(&bytes)?;
    match caffe2::decode(&bytes, memory)? {
        Some(net) => caffe2::import(&net, memory).map(Imported::Caffe2),
        None => onnx::read(bytes, path, &[], memory).map(Imported::Onnx),
    }
}

/// Refuses a failed download, and names the formats of other programs.
fn check_is_model(bytes: &[u8]) -> Result<()> {
    foreign::check_download(bytes)?;
    foreign::check_not_gguf(bytes)?;
    match foreign::format(bytes) {
        Some(format) => {
            bail!(Unsupported, "the file is {format}, but must be ONNX or a Caffe2 net")
        }
        None => Ok(()),
    }
}
