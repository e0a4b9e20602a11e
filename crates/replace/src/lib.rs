//! Writing a file whole or not at all, for the library and for the command.
//!
//! `atomic-write-file` does the writing. This adds what it leaves out: following a link, and refusing
//! a bad destination before the work is done.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

/// The next contents of a file. Dropping it changes nothing.
pub struct Replacement(AtomicWriteFile);

impl Replacement {
    /// An empty replacement for `path`, or for the file that it links to, with the same permissions.
    pub fn new(path: &Path) -> io::Result<Self> {
        let destination = follow_links(std::path::absolute(path)?);
        check_replaceable(&destination)?;
        AtomicWriteFile::open(destination).map(Self)
    }

    /// Where to write the contents.
    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Puts the contents in place.
    pub fn commit(self) -> io::Result<()> {
        self.0.commit()
    }
}

/// Where `path` leads, even if no file is there yet.
fn follow_links(path: PathBuf) -> PathBuf {
    /// A loop of links ends on one of them, which the system then refuses.
    const MAX_LINKS: usize = 64;

    let target = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path), target).take(MAX_LINKS).last().expect("there is a first")
}

fn check_replaceable(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(earlier) if !earlier.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(earlier) if earlier.permissions().readonly() => {
            Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is read-only"))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
