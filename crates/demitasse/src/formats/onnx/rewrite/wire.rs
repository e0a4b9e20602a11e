//! Protobuf messages as lists of fields, so that those which are not understood are copied as they are.

use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use crate::error::{Error, ErrorKind, Result};

/// The numbers of the fields of `onnx.proto` that are edited or searched.
pub(super) mod tag {
    pub(crate) const MODEL_GRAPH: u32 = 7;
    pub(crate) const MODEL_METADATA: u32 = 14;
    pub(crate) const GRAPH_NODE: u32 = 1;
    pub(crate) const GRAPH_INITIALIZER: u32 = 5;
    pub(crate) const GRAPH_INPUT: u32 = 11;
    pub(crate) const NODE_INPUT: u32 = 1;
    pub(crate) const NODE_OUTPUT: u32 = 2;
    pub(crate) const TENSOR_FLOAT_DATA: u32 = 4;
    pub(crate) const TENSOR_RAW_DATA: u32 = 9;
    pub(crate) const TENSOR_EXTERNAL_DATA: u32 = 13;
    pub(crate) const TENSOR_DATA_LOCATION: u32 = 14;
}

pub(super) struct Field<'a> {
    pub tag: u32,
    /// The field with its key.
    pub whole: &'a [u8],
    /// The contents, if it is a string or a message.
    pub body: Option<&'a [u8]>,
}

pub(super) fn fields(mut message: &[u8]) -> Result<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let start = message;
        let (tag, wire_type) = encoding::decode_key(&mut message).map_err(damaged)?;
        let mut body = message;
        encoding::skip_field(wire_type, tag, &mut message, DecodeContext::default())
            .map_err(damaged)?;
        let body = match wire_type {
            WireType::LengthDelimited => {
                let len = encoding::decode_varint(&mut body).map_err(damaged)?;
                Some(&body[..len as usize])
            }
            _ => None,
        };
        fields.push(Field { tag, whole: &start[..start.len() - message.len()], body });
    }
    Ok(fields)
}

pub(super) fn put(message: &mut Vec<u8>, tag: u32, body: &[u8]) {
    encoding::encode_key(tag, WireType::LengthDelimited, message);
    encoding::encode_varint(body.len() as u64, message);
    message.extend_from_slice(body);
}

pub(super) fn put_all<'a, M: Message + 'a>(
    message: &mut Vec<u8>,
    tag: u32,
    items: impl IntoIterator<Item = &'a M>,
) {
    items.into_iter().for_each(|item| put(message, tag, &item.encode_to_vec()));
}

/// A copy of `message` with `bodies` as its fields `tag`, and without the fields in `dropped`.
pub(super) fn replace(
    message: &[u8],
    dropped: &[u32],
    tag: u32,
    bodies: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    for field in fields(message)? {
        if field.tag != tag && !dropped.contains(&field.tag) {
            copy.extend_from_slice(field.whole);
        }
    }
    bodies.into_iter().for_each(|body| put(&mut copy, tag, body.as_ref()));
    Ok(copy)
}

pub(super) fn damaged(cause: prost::DecodeError) -> Error {
    Error::new(ErrorKind::Format, format!("the file is damaged ({cause})"))
}
