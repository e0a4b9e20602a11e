//! A protobuf message as a tree of fields, read without its schema.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

#[derive(Clone)]
pub struct Field {
    pub tag: u32,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Integer(u64),
    Float([u8; 4]),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

/// Bytes that read as a message are taken for one, unless they are a name or a tensor's data.
pub fn parse(mut bytes: &[u8], depth: usize) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        let value = match wire_type {
            WireType::Varint => Value::Integer(decode_varint(&mut bytes).ok()?),
            WireType::ThirtyTwoBit => Value::Float(bytes.split_off(..4)?.try_into().ok()?),
            WireType::LengthDelimited => {
                let len = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                let body = bytes.split_off(..len)?;
                let is_leaf = depth == 0 || tag == RAW_DATA || is_name(body);
                let message = if is_leaf { None } else { parse(body, depth - 1) };
                message.map_or_else(|| Value::Bytes(body.into()), Value::Message)
            }
            _ => return None,
        };
        fields.push(Field { tag, value });
    }
    Some(fields)
}

/// The field of an ONNX tensor that holds its elements.
pub const RAW_DATA: u32 = 9;

pub fn is_name(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(u8::is_ascii_graphic)
}

pub fn encode(fields: &[Field]) -> Vec<u8> {
    let mut out = Vec::new();
    for Field { tag, value } in fields {
        let mut delimited = |body: &[u8]| {
            encode_key(*tag, WireType::LengthDelimited, &mut out);
            encode_varint(body.len() as u64, &mut out);
            out.extend(body);
        };
        match value {
            Value::Bytes(bytes) => delimited(bytes),
            Value::Message(fields) => delimited(&encode(fields)),
            Value::Integer(number) => {
                encode_key(*tag, WireType::Varint, &mut out);
                encode_varint(*number, &mut out);
            }
            Value::Float(bytes) => {
                encode_key(*tag, WireType::ThirtyTwoBit, &mut out);
                out.extend(bytes);
            }
        }
    }
    out
}

/// Calls `visit` on each message, inner ones first, with the tags that lead to it.
pub fn for_each_message(
    fields: &mut Vec<Field>,
    path: &mut Vec<u32>,
    visit: &mut impl FnMut(&[u32], &mut Vec<Field>),
) {
    for field in fields.iter_mut() {
        if let Value::Message(inner) = &mut field.value {
            path.push(field.tag);
            for_each_message(inner, path, visit);
            path.pop();
        }
    }
    visit(path, fields);
}
