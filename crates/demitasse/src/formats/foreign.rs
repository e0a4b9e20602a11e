//! Telling other programs' model files by their first bytes. No ONNX file or Caffe2 net starts so.

use crate::error::{Result, ensure};

const KERAS: &str = "a Keras model";
const PYTORCH: &str = "a PyTorch file";

/// Explains the common ways in which a download fails.
pub(super) fn check_download(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), Format, "the file is empty");
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        Format,
        "the file is a Git LFS pointer, not a model; `git lfs pull` fetches the model"
    );
    Ok(())
}

pub(super) fn check_not_gguf(bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"GGUF"),
        Unsupported,
        "the file is a GGUF model, but must be ONNX or a Caffe2 net here; a language model runs with \
         `demitasse generate`, `LanguageModel` in Python and Rust, or `demitasse_language_load` in C"
    );
    Ok(())
}

/// What the file is, with its article.
pub(super) fn format(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        [_, _, 0, 0, b'T', b'F', b'L', b'3', ..] => "a TFLite model",
        [0x89, b'H', b'D', b'F', ..] => "HDF5, as Keras saves a model",
        [b'P', b'K', 3, 4, ..] => zip_format(bytes).unwrap_or("a zip archive"),
        // This starts with a length, whose first bytes may look like anything.
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a safetensors file, with weights but no graph",
        [0x80, 2..=5, ..] => pickle_format(bytes),
        [b'{', ..] if head_has(bytes, b"\"class_name\"") => "the JSON of a Keras model",
        [8, 1, fields @ ..] if is_meta_graph(fields) => {
            "a TensorFlow SavedModel, as Keras exports a model"
        }
        _ if is_graph_def(bytes) => "a TensorFlow graph",
        _ => return None,
    })
}

/// An archive starts with its first member's header, which has that member's name.
fn zip_format(bytes: &[u8]) -> Option<&'static str> {
    let len = u16::from_le_bytes(*bytes.get(26..)?.first_chunk()?);
    let (name, extra) = bytes.get(30..)?.split_at_checked(len.into())?;
    match name {
        b"metadata.json" | b"config.json" => Some(KERAS),
        // PyTorch aligns each member with an extra field of its own.
        _ if name.ends_with(b"/data.pkl")
            || head_has(name, b"/data/")
            || extra.starts_with(b"FB") =>
        {
            Some(PYTORCH)
        }
        _ => None,
    }
}

fn pickle_format(bytes: &[u8]) -> &'static str {
    /// The number that `torch.save` put first, before it wrote zip archives.
    const TORCH_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46";

    if head_has(bytes, TORCH_MAGIC) || head_has(bytes, b"torch.") {
        PYTORCH
    } else if head_has(bytes, b"keras.") {
        KERAS
    } else {
        "a Python pickle"
    }
}

/// Field 2 is a message here, and starts with another. In ONNX it is the name of the producer.
fn is_meta_graph(mut fields: &[u8]) -> bool {
    take_field(&mut fields, 2).is_some_and(|mut graph| take_field(&mut graph, 1).is_some())
}

/// Field 1 is a node here, with a name and an operator. In a Caffe2 net it is the net's name.
fn is_graph_def(mut fields: &[u8]) -> bool {
    let operator = take_field(&mut fields, 1)
        .and_then(|mut node| take_field(&mut node, 1).and_then(|_| take_field(&mut node, 2)));
    operator.is_some_and(|name| name.first().is_some_and(u8::is_ascii_uppercase))
}

/// Takes a protobuf string or message with this small `number` off the front, if one is there.
fn take_field<'a>(fields: &mut &'a [u8], number: u8) -> Option<&'a [u8]> {
    *fields = fields.strip_prefix(&[number << 3 | 2])?;
    let len = prost::decode_length_delimiter(&mut *fields).ok()?;
    fields.split_off(..len)
}

fn head_has(bytes: &[u8], text: &[u8]) -> bool {
    const HEAD: usize = 512;

    bytes[..bytes.len().min(HEAD)].windows(text.len()).any(|part| part == text)
}
