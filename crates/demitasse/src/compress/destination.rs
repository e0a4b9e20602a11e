//! The file that is written. It appears whole or not at all.

use std::fs;
use std::io::Write;
use std::path::Path;

use demitasse_replace::Replacement;

use crate::error::{Error, Result, ensure};

/// Protobuf's parsers refuse a longer message.
const MAX_BYTES: usize = i32::MAX as usize;

pub(super) struct Destination<'a> {
    given: &'a Path,
}

impl<'a> Destination<'a> {
    /// Finds what can be found wrong before the work is done. No file of `sources` may be replaced.
    pub(super) fn new(
        given: &'a Path,
        mut sources: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let real = fs::canonicalize(given).unwrap_or_else(|_| given.into());
        ensure!(
            !sources.any(|source| fs::canonicalize(source).is_ok_and(|source| source == real)),
            Value,
            "the output {given:?} is a file of the model itself, but must be another file"
        );
        // The trial file goes at once, so that a killed process leaves nothing behind.
        Replacement::new(given).map_err(|cause| Error::io("write", given, cause))?;
        Ok(Self { given })
    }

    pub(super) fn write(&self, contents: &[u8]) -> Result<()> {
        ensure!(
            contents.len() <= MAX_BYTES,
            Unsupported,
            "the result has {} bytes, but an ONNX file holds at most {MAX_BYTES}",
            contents.len()
        );
        let write = || {
            let replacement = Replacement::new(self.given)?;
            replacement.file().write_all(contents)?;
            replacement.commit()
        };
        write().map_err(|cause| Error::io("write", self.given, cause))
    }
}
