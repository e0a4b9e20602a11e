//! A protobuf message as a tree of fields, read without its schema.

use prost::{decode_length_delimiter, encode_length_delimiter};

/// The kinds of value, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const DELIMITED: u64 = 2;
const FOUR_BYTES: u64 = 5;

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
        let key = take_varint(&mut bytes)?;
        let tag = u32::try_from(key).ok().map(|key| key >> 3).filter(|&tag| tag > 0)?;
        let value = match key & 7 {
            VARINT => Value::Integer(take_varint(&mut bytes)?),
            FOUR_BYTES => Value::Float(bytes.split_off(..4)?.try_into().ok()?),
            DELIMITED => {
                let len = take_varint(&mut bytes)?.try_into().ok()?;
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
        let key = u64::from(*tag) << 3;
        let mut delimited = |body: &[u8]| {
            put_varint(key | DELIMITED, &mut out);
            put_varint(body.len() as u64, &mut out);
            out.extend(body);
        };
        match value {
            Value::Bytes(bytes) => delimited(bytes),
            Value::Message(fields) => delimited(&encode(fields)),
            Value::Integer(number) => {
                put_varint(key | VARINT, &mut out);
                put_varint(*number, &mut out);
            }
            Value::Float(bytes) => {
                put_varint(key | FOUR_BYTES, &mut out);
                out.extend(bytes);
            }
        }
    }
    out
}

/// A length is a varint like any other, and has 64 bits wherever the fuzzer runs.
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    decode_length_delimiter(bytes).ok().map(|number| number as u64)
}

fn put_varint(number: u64, out: &mut Vec<u8>) {
    encode_length_delimiter(number as usize, out).unwrap();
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
