//! A folder with a subfolder for each class, as torchvision's `ImageFolder` reads it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::reader::{Group, Reader};
use super::{ClassOrder, Sink, labels};
use crate::files::{self, Strays, is_hidden};
use crate::inputs::paths;

pub(super) struct ClassFolders {
    named: Option<usize>,
    /// Each folder with its class.
    classes: Vec<(PathBuf, usize)>,
    order: Option<ClassOrder>,
    note: Option<String>,
    strays: Strays,
}

/// The class folders, if the inputs are one folder that has subfolders, and `labels` lists no samples.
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
    if folders.is_empty() {
        return Ok(None);
    }
    folders.sort();

    let names = Vec::from_iter(
        folders
            .iter()
            .map(|folder| folder.file_name().unwrap_or_default().to_string_lossy().into_owned()),
    );
    let numbers: Option<Vec<usize>> = names.iter().map(|name| name.parse().ok()).collect();
    let mut note = None;
    let (classes, order) = match (labels, numbers) {
        (Some(path), _) => {
            let place = || format!("the labels {path:?}");
            let text = labels::read_text(path, reader.budget).with_context(place)?;
            let Some(classes) = listed(&names, &text).with_context(place)? else { return Ok(None) };
            (classes, Some(ClassOrder::Lines(labels::lines(&text).count())))
        }
        (None, Some(numbers)) => {
            note = (!numbers.iter().copied().eq(0..names.len())).then(|| {
                "each folder's name is taken as the number of its class, and not its place in sorted \
                 order; --labels can list the folders in another order".into()
            });
            (numbers, None)
        }
        (None, None) => ((0..names.len()).collect(), Some(ClassOrder::Folders(names.len()))),
    };
    let classes = folders.into_iter().zip(classes).collect();
    Ok(Some(ClassFolders { named, classes, order, note, strays }))
}

/// The line of each name in a text file. A line may go on to describe its class, as ImageNet's do.
/// `None` if the lines are the labels of samples instead: numbers that name no folder.
fn listed(names: &[String], text: &str) -> Result<Option<Vec<usize>>> {
    // For each name, the lines that are just that, and those that go on.
    let mut found: HashMap<&str, [Vec<usize>; 2]> =
        names.iter().map(|name| (name.as_str(), Default::default())).collect();
    for (at, line) in labels::lines(text).enumerate() {
        ensure!(!line.is_empty(), "line {} is blank, but each line must give a class", at + 1);
        let breaks = line.rmatch_indices(|letter: char| letter.is_whitespace() || letter == ',');
        let mut longest_first = std::iter::once(line).chain(breaks.map(|(end, _)| &line[..end]));
        if let Some(name) = longest_first.find(|start| found.contains_key(start)) {
            found.entry(name).or_default()[usize::from(name != line)].push(at);
        }
    }
    let is_number = |line: &str| line.parse().is_ok_and(f64::is_finite);
    if found.values().flatten().all(Vec::is_empty) && labels::lines(text).all(is_number) {
        return Ok(None);
    }
    let class = |name: &String| {
        let [exact, described] = &found[name.as_str()];
        let lines = if exact.is_empty() { described } else { exact };
        ensure!(
            lines.len() == 1,
            "{} lines start with the name of the folder {name:?}, but one must",
            lines.len()
        );
        Ok(lines[0])
    };
    names.iter().map(class).collect::<Result<_>>().map(Some)
}

impl ClassFolders {
    pub(super) fn stream(
        mut self,
        reader: &mut Reader,
        sink: &mut dyn Sink,
    ) -> Result<Option<ClassOrder>> {
        // The order of the files cannot change the result, so their names are not gathered and sorted.
        let (mut done, mut total) = (0, 0);
        for (folder, _) in &self.classes {
            self.strays.walk(folder, |_| {
                total += 1;
                Ok(())
            })?;
        }
        for &(ref folder, class) in &self.classes {
            let mut groups: Vec<Group> = Vec::new();
            let mut feed = |reader: &mut Reader, groups: &mut Vec<Group>| {
                reader.feed(groups, &mut || Ok(class), sink)?;
                done += groups.len();
                sink.progress(done, total);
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
        reader.notes.extend(self.note.into_iter().chain(self.strays.note()));
        Ok(self.order)
    }
}
