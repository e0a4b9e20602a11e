//! Protobuf messages as lists of fields, so that those which are not understood are copied as they are.

use std::collections::HashMap;

use prost::Message;

use crate::error::{Error, ErrorKind, Result};
use crate::formats::fields;

/// The numbers of the fields of `onnx.proto` that are edited or searched.
pub(super) mod tag {
    pub(crate) const MODEL_GRAPH: u32 = 7;
    pub(crate) const MODEL_METADATA: u32 = 14;
    pub(crate) const MODEL_FUNCTION: u32 = 25;
    pub(crate) const FUNCTION_NAME: u32 = 1;
    pub(crate) const FUNCTION_INPUT: u32 = 4;
    pub(crate) const FUNCTION_OUTPUT: u32 = 5;
    pub(crate) const FUNCTION_NODE: u32 = 7;
    pub(crate) const FUNCTION_DOMAIN: u32 = 10;
    pub(crate) const FUNCTION_OVERLOAD: u32 = 13;
    pub(crate) const GRAPH_NODE: u32 = 1;
    pub(crate) const GRAPH_INITIALIZER: u32 = 5;
    pub(crate) const GRAPH_INPUT: u32 = 11;
    pub(crate) const GRAPH_OUTPUT: u32 = 12;
    pub(crate) const GRAPH_SPARSE_INITIALIZER: u32 = 15;
    pub(crate) const DECLARATION_NAME: u32 = 1;
    pub(crate) const NODE_INPUT: u32 = 1;
    pub(crate) const NODE_OUTPUT: u32 = 2;
    pub(crate) const NODE_TYPE: u32 = 4;
    pub(crate) const NODE_ATTRIBUTE: u32 = 5;
    pub(crate) const NODE_DOMAIN: u32 = 7;
    pub(crate) const NODE_OVERLOAD: u32 = 8;
    pub(crate) const ATTRIBUTE_NAME: u32 = 1;
    pub(crate) const ATTRIBUTE_TENSOR: u32 = 5;
    pub(crate) const ATTRIBUTE_GRAPH: u32 = 6;
    pub(crate) const ATTRIBUTE_SPARSE_TENSOR: u32 = 22;
    pub(crate) const SPARSE_VALUES: u32 = 1;
    pub(crate) const SPARSE_INDICES: u32 = 2;
    pub(crate) const TENSOR_FLOAT_DATA: u32 = 4;
    pub(crate) const TENSOR_INT32_DATA: u32 = 5;
    pub(crate) const TENSOR_NAME: u32 = 8;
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
        let (tag, body) = fields::take(&mut message).ok_or_else(|| {
            Error::new(
                ErrorKind::Format,
                "the file is damaged (a field is cut off or of no known kind)",
            )
        })?;
        fields.push(Field { tag, whole: &start[..start.len() - message.len()], body });
    }
    Ok(fields)
}

/// The contents of each field `tag`.
pub(super) fn contents<'a>(fields: &[Field<'a>], tag: u32) -> impl Iterator<Item = &'a [u8]> {
    fields.iter().filter(move |field| field.tag == tag).filter_map(|field| field.body)
}

/// The fields of the message `tag`. Protobuf merges one that occurs twice.
pub(super) fn merged<'a>(outer: &[Field<'a>], tag: u32) -> Result<Vec<Field<'a>>> {
    let parts = contents(outer, tag).map(fields).collect::<Result<Vec<_>>>()?;
    Ok(parts.into_iter().flatten().collect())
}

/// The string `tag`. Protobuf keeps the last of several.
pub(super) fn text<'a>(fields: &[Field<'a>], tag: u32) -> &'a [u8] {
    contents(fields, tag).last().unwrap_or_default()
}

pub(super) fn name(message: &[u8], tag: u32) -> Result<&[u8]> {
    Ok(text(&fields(message)?, tag))
}

/// A sparse tensor has the name of its values.
pub(super) fn sparse_name(sparse: &[u8]) -> Result<&[u8]> {
    Ok(text(&merged(&fields(sparse)?, tag::SPARSE_VALUES)?, tag::TENSOR_NAME))
}

pub(super) fn put(message: &mut Vec<u8>, tag: u32, body: &[u8]) {
    fields::put(message, tag, body);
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

/// A message of these `fields`, with new contents for those whose indices are among the `changes`.
pub(super) fn with_changes(fields: &[Field], mut changes: HashMap<usize, Vec<u8>>) -> Vec<u8> {
    let mut copy = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        match changes.remove(&index) {
            Some(body) => put(&mut copy, field.tag, &body),
            None => copy.extend_from_slice(field.whole),
        }
    }
    copy
}

pub(super) fn damaged(cause: prost::DecodeError) -> Error {
    Error::new(ErrorKind::Format, format!("the file is damaged ({cause})"))
}
