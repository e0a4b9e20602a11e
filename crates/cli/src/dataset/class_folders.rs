//! A folder with a subfolder for each class, as torchvision's `ImageFolder` reads it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::reader::{Group, Reader};
use super::sheet::Sheet;
use super::{ClassOrder, Sink, class_list};
use crate::files::{self, Strays, is_hidden};
use crate::inputs::paths;

pub(super) struct ClassFolders {
    named: Option<usize>,
    /// Those that hold samples.
    folders: Vec<PathBuf>,
    order: ClassOrder,
    files: usize,
    strays: Strays,
}

/// The class folders, if the inputs are one folder with samples in subfolders, and `labels` lists no samples.
pub(super) fn find(reader: &Reader, labels: Option<&OsStr>) -> Result<Option<ClassFolders>> {
    let [argument] = reader.arguments.files.as_slice() else { return Ok(None) };
    let (named, root) = paths::split_argument(&reader.ports, argument)?;
    let labels = labels.map(Path::new);
    let is_text =
        |path: &Path| path.is_file() && files::is_data(path).is_ok_and(|is_data| !is_data);
    if !root.is_dir() || !labels.is_none_or(is_text) {
        return Ok(None);
    }
    let (mut folders, mut strays) = (Vec::new(), Strays::default());
    let failure = || format!("cannot list {root:?}");
    for entry in root.read_dir().with_context(failure)? {
        let path = entry.with_context(failure)?.path();
        if path.is_dir() && !is_hidden(&path) {
            folders.push(path);
        } else if labels != Some(&path) {
            strays.add(&path);
        }
    }

    let name =
        |folder: &PathBuf| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (mut filled, mut empty, mut files) = (Vec::new(), Vec::new(), 0);
    for folder in folders {
        let before = files;
        strays.walk(&folder, |_| {
            files += 1;
            Ok(())
        })?;
        if files > before { filled.push(folder) } else { empty.push(name(&folder)) }
    }
    if filled.is_empty() {
        return Ok(None);
    }
    filled.sort_by_cached_key(name);
    let names = Vec::from_iter(filled.iter().map(name));
    let order = match labels {
        Some(path) => Sheet::read(path, reader.budget)
            .and_then(|sheet| class_list::read(&sheet, &names))
            .with_context(|| format!("the labels {path:?}"))?,
        None => Some(ClassOrder::from_names(names, empty)),
    };
    Ok(order.map(|order| ClassFolders { named, folders: filled, order, files, strays }))
}

impl ClassFolders {
    pub(super) fn stream(self, reader: &mut Reader, sink: &mut dyn Sink) -> Result<()> {
        sink.label_by_folder(self.order);
        // The order of the files cannot change the result, so their names are not gathered and sorted.
        let mut done = 0;
        for (place, folder) in self.folders.iter().enumerate() {
            let mut groups: Vec<Group> = Vec::new();
            let mut feed = |reader: &mut Reader, groups: &mut Vec<Group>| {
                reader.feed(groups, &mut || Ok(place), sink)?;
                done += groups.len();
                sink.progress(done, self.files);
                groups.clear();
                Ok(())
            };
            Strays::default().walk(folder, |path| {
                groups.push(
                    reader.sources(self.named, &path, None).with_context(|| format!("{path:?}"))?,
                );
                if groups.len() < Reader::groups_at_once() {
                    Ok(())
                } else {
                    feed(reader, &mut groups)
                }
            })?;
            feed(reader, &mut groups)?;
        }
        reader.notes.extend(self.strays.note());
        Ok(())
    }
}
