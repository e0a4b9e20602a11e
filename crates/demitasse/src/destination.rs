//! A file that is written. It appears whole or not at all, and never in place of one that was read.

use std::fs;
use std::io::{self, BufWriter, ErrorKind};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::error::{Error, Result, bail};

/// Where a result goes. It is exported only for the command, and may change in any release.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a>(&'a Path);

impl<'a> Destination<'a> {
    /// Finds what can be found wrong before the work is done.
    pub fn new(path: &'a Path) -> Result<Self> {
        // The trial file goes at once, so that a killed process leaves nothing behind.
        open(path).map_err(|cause| Error::io("write", path, cause))?;
        Ok(Self(path))
    }

    /// Refuses to replace any of `sources`, under any of its names. `what` says what they hold.
    pub fn protect(
        self,
        what: &str,
        sources: impl IntoIterator<Item: AsRef<Path>>,
    ) -> Result<Self> {
        // The comparison opens both files, which for a named pipe would wait forever.
        let is_same = |source: &Path| {
            source.is_file() && same_file::is_same_file(source, self.0).unwrap_or(false)
        };
        if self.0.is_file()
            && let Some(source) = sources.into_iter().find(|source| is_same(source.as_ref()))
        {
            let (output, source) = (self.0, source.as_ref());
            bail!(
                Value,
                "the output {output:?} would replace {source:?}, a file of {what}, but must be another file"
            );
        }
        Ok(self)
    }

    /// Puts in place what `fill` writes, unless it fails.
    pub fn write<E: From<io::Error>>(
        self,
        fill: impl FnOnce(&mut BufWriter<&fs::File>) -> Result<(), E>,
    ) -> Result<(), E> {
        let file = open(self.0)?;
        let mut writer = BufWriter::new(file.as_file());
        fill(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(file.commit()?)
    }

    pub(crate) fn path(self) -> &'a Path {
        self.0
    }
}

/// A rename would replace a link, a device or a read-only file, which an ordinary write does not.
fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    match fs::metadata(path) {
        Ok(earlier) if !earlier.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(earlier) if earlier.permissions().readonly() => {
            Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only"))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => AtomicWriteFile::open(follow_links(path)),
    }
}

/// Where `path` leads, even if no file is there yet.
fn follow_links(path: &Path) -> PathBuf {
    /// More than any system follows.
    const MAX_LINKS: usize = 64;

    let target = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let paths = std::iter::successors(Some(path.into()), target);
    paths.take(MAX_LINKS).last().expect("there is a first")
}
