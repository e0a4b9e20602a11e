//! Telling a language model from other models, and reading text for one.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::arguments::{InputFiles, ModelFile};

/// A text is held whole, with its tokens. No run could get through one this long.
const MAX_TEXT_BYTES: u64 = 1 << 28;

/// The ending `.gguf` is enough, so that the GGUF reader gets to say what is wrong with a bad file.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let has_magic = || {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == *b"GGUF"
    };
    // Looking into a pipe would take its first bytes away.
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        || path.is_file() && has_magic()
}

/// Refuses the flags that mean nothing for a language model. `own` is any such flag that only
/// this command has.
pub(super) fn check_flags(model: &ModelFile, inputs: &InputFiles, own: Option<&str>) -> Result<()> {
    match own.or(model.graph_flag()).or(inputs.image_flag()) {
        Some(flag) => bail!("{flag} does not apply to a GGUF language model"),
        None => Ok(()),
    }
}

/// All of `source`, which is UTF-8 unless a byte order mark says UTF-16. Lines end in a line feed.
pub(super) fn read_text(source: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes);
    let len = read.with_context(|| format!("cannot read {name}"))?;
    ensure!(len as u64 <= MAX_TEXT_BYTES, "{name} has more than {MAX_TEXT_BYTES} bytes");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !is_malformed && !text.contains('\0'),
        "{name} must be text in UTF-8, or in UTF-16 with a byte order mark"
    );
    Ok(text.replace("\r\n", "\n"))
}
