//! Writing a file whole or not at all, for the library and for the command.
//!
//! The contents go to a new file, which is then renamed. On Linux that file has no name until it is
//! complete, so not even a process that is killed leaves a part of it behind.
//!
//! `atomic-write-file` cannot serve: it lengthens the name, and so fails on the longest ones.

#![forbid(unsafe_code)]

#[cfg(target_os = "linux")]
mod nameless;

use std::fs::{self, File, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

/// The next contents of a file. Dropping it changes nothing.
pub struct Replacement {
    file: File,
    name: Option<TempPath>,
    destination: PathBuf,
}

impl Replacement {
    /// An empty replacement for `path`, or for the file that it links to, with the same permissions.
    pub fn new(path: &Path) -> io::Result<Self> {
        let destination = follow_links(std::path::absolute(path)?);
        let permissions = earlier_permissions(&destination)?;
        let (file, name) = create(folder_of(&destination))?;
        permissions.into_iter().try_for_each(|earlier| file.set_permissions(earlier))?;
        Ok(Self { file, name, destination })
    }

    /// Where to write the contents.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Puts the contents in place.
    pub fn commit(self) -> io::Result<()> {
        // Some file systems report a full disk only now.
        self.file.sync_all()?;
        let name = match self.name {
            Some(name) => name,
            #[cfg(target_os = "linux")]
            None => {
                let link = |path: &Path| nameless::link(&self.file, path);
                with_new_name(folder_of(&self.destination), link)?.into_temp_path()
            }
            #[cfg(not(target_os = "linux"))]
            None => unreachable!("only Linux has nameless files"),
        };
        name.persist(self.destination).map_err(|failure| failure.error)
    }
}

/// Where `path` leads, even if no file is there yet.
fn follow_links(path: PathBuf) -> PathBuf {
    /// A loop of links ends on one of them, which the system then refuses.
    const MAX_LINKS: usize = 64;

    let target = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path), target).take(MAX_LINKS).last().expect("there is a first")
}

/// Those of the file at `path`, if there is one and it may be replaced.
fn earlier_permissions(path: &Path) -> io::Result<Option<Permissions>> {
    match fs::metadata(path) {
        Ok(earlier) if !earlier.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(earlier) if earlier.permissions().readonly() => {
            Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is read-only"))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(|earlier| Some(earlier.permissions())),
    }
}

fn create(folder: &Path) -> io::Result<(File, Option<TempPath>)> {
    #[cfg(target_os = "linux")]
    if let Some(file) = nameless::create(folder) {
        return Ok((file, None));
    }
    let (file, name) = with_new_name(folder, |path| File::create_new(path))?.into_parts();
    Ok((file, Some(name)))
}

fn with_new_name<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(".demitasse-").make_in(folder, make)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}
