//! A file that holds one tensor.

use bytes::Bytes;
use prost::Message;

use super::proto::TensorProto;
use super::tensor;
use crate::error::{Result, bail, ensure};
use crate::formats::size::{Schema, check_parts};
use crate::limits::Memory;
use crate::tensor::Tensor;

/// Reads a serialized ONNX `TensorProto`, such as the `input_0.pb` beside a model of the ONNX zoo.
/// Gives its name, which may be empty, and its values.
pub fn read_onnx_tensor(bytes: impl Into<Vec<u8>>) -> Result<(String, Tensor)> {
    let (bytes, memory) = (Bytes::from(bytes.into()), Memory::new(None));
    check_parts(Schema::LEAF.count_parts(&bytes), memory)?;
    let proto = match TensorProto::decode(bytes) {
        Ok(proto) => proto,
        Err(cause) => bail!(Format, "the file is cut off, damaged or not an ONNX tensor ({cause})"),
    };
    ensure!(
        !proto.is_external,
        Unsupported,
        "the tensor's data is in another file, but must be in this one"
    );
    let tensor = tensor::read(&proto, None, memory)?;
    Ok((proto.name, tensor))
}
