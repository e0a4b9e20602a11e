//! The fields of a protobuf message, read without its schema. prost has no documented way to do so.

/// The kinds of value, which are the low three bits of a field's key.
const VARINT: usize = 0;
const EIGHT_BYTES: usize = 1;
const DELIMITED: usize = 2;
const GROUP_START: usize = 3;
const GROUP_END: usize = 4;
const FOUR_BYTES: usize = 5;

/// Takes the first field off `message`. Gives its number, and its contents if it is a string or a
/// message. `None` if there is no whole field.
pub(super) fn take<'a>(message: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    let (tag, kind, body) = take_token(message)?;
    if kind == GROUP_END {
        return None;
    }
    let mut open_groups = usize::from(kind == GROUP_START);
    while open_groups > 0 {
        match take_token(message)?.1 {
            GROUP_START => open_groups += 1,
            GROUP_END => open_groups -= 1,
            _ => {}
        }
    }
    Some((tag, body))
}

/// Appends a field that holds a string or a message.
pub(super) fn put(message: &mut Vec<u8>, tag: u32, body: &[u8]) {
    // A key is written as a length is.
    for number in [(tag as usize) << 3 | DELIMITED, body.len()] {
        prost::encode_length_delimiter(number, message).expect("a vector grows as needed");
    }
    message.extend_from_slice(body);
}

/// Takes a key and its value. The fields of a group are not part of its value.
fn take_token<'a>(message: &mut &'a [u8]) -> Option<(u32, usize, Option<&'a [u8]>)> {
    let key = prost::decode_length_delimiter(&mut *message).ok()?;
    let (tag, kind) = (u32::try_from(key >> 3).ok()?, key & 7);
    let len = match kind {
        VARINT => 1 + message.iter().position(|&byte| byte < 0x80)?,
        EIGHT_BYTES => 8,
        DELIMITED => prost::decode_length_delimiter(&mut *message).ok()?,
        GROUP_START | GROUP_END => 0,
        FOUR_BYTES => 4,
        _ => return None,
    };
    let value = message.split_off(..len)?;
    Some((tag, kind, (kind == DELIMITED).then_some(value)))
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[derive(Clone, Message)]
    struct Sample {
        #[prost(int64, tag = "1")]
        integer: i64,
        #[prost(double, tag = "2")]
        wide: f64,
        #[prost(float, tag = "3")]
        narrow: f32,
        #[prost(group, optional, boxed, tag = "4")]
        group: Option<Box<Sample>>,
        #[prost(bytes = "vec", tag = "300")]
        text: Vec<u8>,
    }

    #[test]
    fn every_kind_of_field_that_prost_writes_is_read() {
        let sample =
            |group| Sample { integer: -1, wide: 1.0, narrow: 2.0, group, text: vec![7; 200] };
        let bytes = sample(Some(sample(Some(sample(None).into())).into())).encode_to_vec();
        let fields = |mut rest| Vec::from_iter(std::iter::from_fn(|| take(&mut rest)));
        let text = Some(&[7; 200][..]);
        assert_eq!(fields(&bytes[..]), [(1, None), (2, None), (3, None), (4, None), (300, text)]);
        assert!((0..bytes.len()).all(|len| fields(&bytes[..len]).len() < 5));

        let mut written = Vec::new();
        put(&mut written, 300, &[7; 200]);
        assert!(bytes.ends_with(&written));
    }
}
