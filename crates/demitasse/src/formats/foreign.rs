//! Telling other programs' model files by their first bytes. No ONNX file or Caffe2 net starts so.

/// What the file is, with its article.
pub(super) fn format(bytes: &[u8]) -> Option<&'static str> {
    /// A zip archive starts with its first member's header, which has that member's name.
    const ZIP_HEAD: usize = 512;

    let head_has = |name: &[u8]| {
        bytes[..bytes.len().min(ZIP_HEAD)].windows(name.len()).any(|part| part == name)
    };
    Some(match bytes {
        [b'G', b'G', b'U', b'F', ..] => "a GGUF model",
        [_, 0, 0, 0, b'T', b'F', b'L', b'3', ..] => "a TFLite model",
        [0x89, b'H', b'D', b'F', ..] => "HDF5, as Keras saves a model",
        [b'P', b'K', 3, 4, ..] if head_has(b"metadata.json") || head_has(b"config.json") => {
            "a Keras model"
        }
        [b'P', b'K', 3, 4, ..] if head_has(b"/data.pkl") || head_has(b"/data/") => "a PyTorch file",
        [b'P', b'K', 3, 4, ..] => "a zip archive",
        [0x80, 2, 0x8a, 0x0a, 0x6c, 0xfc, ..] => "a PyTorch file",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a safetensors file, with weights but no graph",
        _ => return None,
    })
}
