//! Finding the files of data in a folder, or among the many that a shell's glob gives.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::format::{Format, is_data};

/// A file with such an ending is meant as data. If it cannot be read, skipping it would drop a sample.
const ARRAY_ENDINGS: [&str; 5] = ["npy", "npz", "pb", "pt", "safetensors"];
const IMAGE_ENDINGS: [&str; 16] = [
    "avif", "bmp", "gif", "heic", "heif", "jfif", "jpeg", "jpg", "jxl", "pbm", "pgm", "png", "ppm",
    "tif", "tiff", "webp",
];
/// Folders that archivers, file servers and operating systems leave among a user's own.
const SYSTEM_FOLDERS: [&str; 6] =
    ["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"];
/// How many skipped files a note names.
const NAMED: usize = 3;

/// The files that were skipped.
#[derive(Default)]
pub(crate) struct Strays {
    first: Vec<PathBuf>,
    count: usize,
}

impl Strays {
    /// Calls `visit` on each file of data under `folder`, in no fixed order.
    pub(crate) fn walk(
        &mut self,
        folder: &Path,
        mut visit: impl FnMut(PathBuf) -> Result<()>,
    ) -> Result<()> {
        let mut entries = WalkDir::new(folder).follow_links(true).min_depth(1).into_iter();
        while let Some(entry) = entries.next() {
            // An editor's lock file is a hidden link that leads nowhere.
            if let Err(error) = &entry
                && let Some(path) = error.path().filter(|&path| path != folder && is_hidden(path))
            {
                self.add(path);
                continue;
            }
            let entry = entry.with_context(|| format!("cannot list {folder:?}"))?;
            let kind = entry.file_type();
            if is_hidden(entry.path()) {
                if kind.is_dir() {
                    entries.skip_current_dir();
                }
                self.add(entry.path());
            } else if kind.is_file() && !self.skips(entry.path())? {
                visit(entry.into_path())?;
            } else if !kind.is_file() && !kind.is_dir() {
                self.add(entry.path());
            }
        }
        Ok(())
    }

    /// Whether a path, which is one of many, is no sample.
    pub(crate) fn skips(&mut self, path: &Path) -> Result<bool> {
        let is_stray = if path.is_file() {
            is_stray_file(path)?
        } else {
            is_hidden(path) && path.is_symlink() && !path.exists()
        };
        if is_stray {
            self.add(path);
        }
        Ok(is_stray)
    }

    pub(crate) fn add(&mut self, path: &Path) {
        self.count += 1;
        self.first.push(path.into());
        self.first.sort();
        self.first.truncate(NAMED);
    }

    pub(crate) fn note(&self) -> Option<String> {
        let names = Vec::from_iter(self.first.iter().map(|path| format!("{path:?}"))).join(", ");
        match self.count {
            0 => None,
            1 => Some(format!("skipped {names}, which is no input")),
            2..=NAMED => Some(format!("skipped {names}, which are no inputs")),
            count => {
                Some(format!("skipped {names} and {} more, which are no inputs", count - NAMED))
            }
        }
    }
}

fn is_stray_file(path: &Path) -> Result<bool> {
    let is_meant = is_named_as_data(path) && !is_hidden(path);
    // ONNX's test data keeps the expected outputs beside the inputs.
    Ok(name_of(path).starts_with("output_") && has_ending(path, &["pb"])
        || !(is_meant || is_data(path).with_context(|| format!("{path:?}"))?))
}

pub(crate) fn is_named_as_data(path: &Path) -> bool {
    has_ending(path, &ARRAY_ENDINGS) || has_ending(path, &IMAGE_ENDINGS)
}

/// Whether a regular file is an image by its content, or else by its name if that is not recognized.
pub(crate) fn is_image(path: &Path) -> bool {
    path.is_file()
        && match Format::of_file(path) {
            Ok(format) => matches!(format, Format::Image(_)),
            Err(_) => has_ending(path, &IMAGE_ENDINGS),
        }
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

/// Whether a file or a folder is the system's, such as `.DS_Store`, or an archiver's.
pub(crate) fn is_hidden(path: &Path) -> bool {
    let name = name_of(path);
    name.starts_with('.') || SYSTEM_FOLDERS.contains(&&*name)
}

fn name_of(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().map(OsStr::to_string_lossy).unwrap_or_default()
}
