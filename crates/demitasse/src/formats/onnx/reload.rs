//! Importing a model again, with inputs in place of some initializers.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;

use super::external;
use super::proto::GraphProto;
use crate::error::{Error, Result, ensure};
use crate::formats::read_file;
use crate::limits::Memory;

/// A model's file. It is read again if it can be, since it is often many times the packed weights.
pub(crate) struct Reload {
    contents: Contents,
    /// The files that an import reads, as they were at load.
    stamps: Vec<(PathBuf, Stamp)>,
}

enum Contents {
    At(PathBuf),
    /// They came from the caller or through a pipe, or are too few to be worth depending on a file.
    Kept {
        bytes: Bytes,
        path: Option<PathBuf>,
    },
}

#[derive(PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl Reload {
    pub(super) fn new(bytes: Bytes, path: Option<&Path>, graph: &GraphProto) -> Result<Self> {
        const FEW_BYTES: usize = 1 << 16;

        let Some(path) = path else {
            return Ok(Self { contents: Contents::Kept { bytes, path: None }, stamps: Vec::new() });
        };
        // The process may move to another folder.
        let path = std::path::absolute(path).map_err(|cause| Error::io("read", path, cause))?;
        // The import has refused any bad location that it reads.
        let locations =
            external::locations(graph).into_iter().filter(|at| external::locate(&path, at).is_ok());
        let mut files: Vec<_> = locations.map(|at| external::beside(&path, at)).collect();
        let contents = if bytes.len() > FEW_BYTES && path.is_file() {
            files.push(path.clone());
            Contents::At(path)
        } else {
            Contents::Kept { bytes, path: Some(path) }
        };
        let stamps = files.into_iter().map(|file| Stamp::of(&file).map(|stamp| (file, stamp)));
        Ok(Self { contents, stamps: stamps.collect::<Result<_>>()? })
    }

    pub(crate) fn kept_bytes(&self) -> usize {
        match &self.contents {
            Contents::At(_) => 0,
            Contents::Kept { bytes, .. } => bytes.len(),
        }
    }

    /// The file's bytes and its path, if it is still as it was at load.
    pub(super) fn contents(&self, memory: Memory) -> Result<(Bytes, Option<&Path>)> {
        for (file, stamp) in &self.stamps {
            ensure!(
                Stamp::of(file)? == *stamp,
                Value,
                "{file:?} has changed, but must be as it was when the model was loaded"
            );
        }
        Ok(match &self.contents {
            Contents::At(path) => (read_file(path, memory)?, Some(path.as_path())),
            Contents::Kept { bytes, path } => (bytes.clone(), path.as_deref()),
        })
    }
}

impl Stamp {
    fn of(file: &Path) -> Result<Self> {
        let metadata = file.metadata().map_err(|cause| Error::io("read", file, cause))?;
        Ok(Self { len: metadata.len(), modified: metadata.modified().ok() })
    }
}
