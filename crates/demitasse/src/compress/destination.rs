//! The file that is written. It appears whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result, ensure};

/// Protobuf's parsers refuse a longer message.
const MAX_BYTES: usize = i32::MAX as usize;

pub(super) struct Destination<'a> {
    given: &'a Path,
    /// For a link, the file that it points to.
    real: PathBuf,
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
        let destination = Self { given, real };
        // The trial file goes at once, so that a killed process leaves nothing behind.
        destination.temporary_file().map_err(|cause| Error::io("write", given, cause))?;
        Ok(destination)
    }

    pub(super) fn write(&self, contents: &[u8]) -> Result<()> {
        ensure!(
            contents.len() <= MAX_BYTES,
            Unsupported,
            "the result has {} bytes, but an ONNX file holds at most {MAX_BYTES}",
            contents.len()
        );
        let write = || {
            let mut file = self.temporary_file()?;
            file.as_file_mut().write_all(contents)?;
            // Some file systems report a full disk only now.
            file.as_file().sync_all()?;
            file.persist(&self.real).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(|cause| Error::io("write", self.given, cause))
    }

    /// An empty file beside the destination, with the permissions that it should end with.
    fn temporary_file(&self) -> io::Result<NamedTempFile> {
        let earlier = match fs::metadata(&self.real) {
            Ok(earlier) if !earlier.is_file() => Err(io::Error::other("it is not a regular file")),
            Ok(earlier) if earlier.permissions().readonly() => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is read-only"))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        }?;
        let folder = self.real.parent().unwrap_or(&self.real);
        let create = |path: &Path| fs::File::create_new(path);
        let file = tempfile::Builder::new().prefix(".demitasse-").make_in(folder, create)?;
        if let Some(earlier) = earlier {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        Ok(file)
    }
}
