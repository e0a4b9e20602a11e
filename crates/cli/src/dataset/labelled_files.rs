//! Files of samples, with their labels in a list.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::labels::{self, Labels};
use super::reader::{Group, InputFile, Reader};
use super::sheet::Sheet;
use super::{ClassOrder, Sample, Sink, label_list};
use crate::files::{self, Archive};
use crate::inputs::find_labels;
use crate::inputs::paths::{self, Listed};

pub(super) fn stream(
    reader: &mut Reader,
    argument: Option<&OsStr>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let files = paths::list(&reader.ports, reader.arguments, &mut reader.notes)?;
    let (name, path) = match (argument, files.as_slice()) {
        (Some(argument), _) => labels::split_argument(argument),
        (None, [(_, path)]) if has_labels(reader, path).with_context(|| format!("{path:?}"))? => {
            (None, &**path)
        }
        (None, _) => bail!(
            "the samples have no labels; give them with --labels FILE, or --labels NAME=FILE for an array in an archive, or give a folder with a subfolder for each class"
        ),
    };
    let (place, budget) = (|| format!("the labels {path:?}"), reader.budget);
    let mut array = find_array(reader, path, name).with_context(place)?;
    let ranges = find_ranges(reader, &files, path, array.as_ref())?;
    let count =
        |group: Group| reader.count(&group[0]).with_context(|| format!("{:?}", group[0].path));
    let total = groups(&files, &ranges).map(count).sum::<Result<usize>>()?;

    let paths_of = |ranges: &[FileRange]| {
        Vec::from_iter(
            ranges.iter().flat_map(|range| &files[range.files.clone()]).map(|(_, path)| &**path),
        )
    };
    let (labels, names_files) = match &mut array {
        Some((archive, position)) => {
            (archive.rows(*position, budget).and_then(Labels::from_array), false)
        }
        None => {
            let paths = ranges.values().next().map(|ranges| paths_of(ranges));
            let paths = paths.filter(|paths| paths.len() == total).unwrap_or_default();
            let list = Sheet::read(path, budget).and_then(|sheet| label_list::read(&sheet, &paths));
            let list = list.with_context(place)?;
            (Labels::from_values(list.labels), list.names_files)
        }
    };
    let mut labels = labels.with_context(place)?;
    if !names_files && !is_order_stated(reader, &files) {
        ranges.values().try_for_each(|ranges| check_order(&paths_of(ranges)))?;
    }
    ensure!(
        total == labels.count,
        "there are {total} samples, but {path:?} has {} labels",
        labels.count
    );

    let mut sink = Counting { sink, done: 0, total };
    let mut groups = groups(&files, &ranges).peekable();
    while groups.peek().is_some() {
        let some = Vec::from_iter(groups.by_ref().take(Reader::groups_at_once()));
        reader.feed(&some, &mut || labels.next(budget).with_context(place), &mut sink)?;
    }
    labels.finish().with_context(place)
}

/// Whether each file has an `--input` of its own, so that the user chose their order.
fn is_order_stated(reader: &Reader, files: &[Listed]) -> bool {
    let arguments = reader.arguments.files.iter().zip(&reader.arguments.globbed.0);
    let stated: HashSet<&Path> = arguments
        .filter(|&(_, &is_globbed)| !is_globbed)
        .filter_map(|(argument, _)| Some(paths::split_argument(&reader.ports, argument).ok()?.1))
        .collect();
    files.iter().all(|(_, path)| stated.contains(&**path))
}

/// Refuses files that a program and a file manager sort differently, since labels by position
/// could follow either.
fn check_order(files: &[&Path]) -> Result<()> {
    for pair in files.array_windows() {
        let [a, b] = pair.map(Path::to_string_lossy);
        ensure!(
            !is_disputed(&a, &b),
            "the order of the files is in doubt: {a:?} comes before {b:?} here, but after it in a file \
             manager; give --labels a list with a file's name and its class on each line"
        );
    }
    Ok(())
}

/// Whether `a` follows `b` once numbers are compared by value, or letters without their case.
fn is_disputed(a: &str, b: &str) -> bool {
    let shared: usize =
        a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    let start = a[..shared].trim_end_matches(|letter: char| letter.is_ascii_digit()).len();
    let [a_digits, b_digits] = [a, b].map(|name| {
        name[start..].split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default()
    });
    match (a_digits.parse::<u128>(), b_digits.parse::<u128>()) {
        (Ok(x), Ok(y)) if x != y => x > y && a_digits.len() != b_digits.len(),
        _ => a < b && a.to_lowercase() > b.to_lowercase(),
    }
}

/// An archive, and the position of the labels in it.
type LabelArray = (Box<dyn Archive>, usize);

/// Whether a file of samples has their labels too, under a name that no input has.
fn has_labels(reader: &Reader, path: &Path) -> Result<bool> {
    if files::is_image(path) {
        return Ok(false);
    }
    let names = reader.open(path)?.into_archive()?.names();
    let is_input = |at: usize| reader.ports.all.iter().any(|port| port.name() == names[at]);
    Ok(names.len() > 1 && find_labels(&names).is_some_and(|at| !is_input(at)))
}

/// `None` if the labels are text.
fn find_array(reader: &Reader, path: &Path, name: Option<&OsStr>) -> Result<Option<LabelArray>> {
    if name.is_none() && path.is_file() && !files::is_data(path)? {
        return Ok(None);
    }
    let archive = reader.open(path)?.into_archive()?;
    let position = labels::choose(&archive.names(), name)?;
    Ok(Some((archive, position)))
}

/// Neighbours in the list of files that give the same thing to an input. A folder of images is one
/// range, so it costs no memory beyond its names.
struct FileRange {
    files: Range<usize>,
    array: Option<usize>,
}

/// The ranges of each input.
type FileRanges = BTreeMap<usize, Vec<FileRange>>;

/// Pairs the first source of each input, then the second, and so on.
fn groups(files: &[Listed], ranges: &FileRanges) -> impl Iterator<Item = Group> {
    let mut columns = Vec::from_iter(ranges.iter().map(|(&input, ranges)| {
        ranges.iter().flat_map(move |range| {
            let source = move |(_, path): &Listed| InputFile {
                input,
                path: path.to_path_buf(),
                array: range.array,
            };
            files[range.files.clone()].iter().map(source)
        })
    }));
    std::iter::from_fn(move || {
        let group = Vec::from_iter(columns.iter_mut().filter_map(Iterator::next));
        (!group.is_empty()).then_some(group)
    })
}

fn find_ranges(
    reader: &mut Reader,
    files: &[Listed],
    labels_path: &Path,
    labels: Option<&LabelArray>,
) -> Result<FileRanges> {
    let labels_path = labels_path.canonicalize()?;
    let mut by_input = FileRanges::new();
    for (at, (named, path)) in files.iter().enumerate() {
        let own_labels =
            labels.filter(|_| path.canonicalize().is_ok_and(|path| path == labels_path));
        // A folder of samples may hold the file of labels too.
        if own_labels.is_some_and(|(archive, _)| archive.names().len() == 1) {
            continue;
        }
        let sources = reader.sources(*named, path, own_labels.map(|labels| labels.1));
        for source in sources.with_context(|| format!("{path:?}"))? {
            let ranges = by_input.entry(source.input).or_default();
            match ranges.last_mut() {
                Some(range) if range.files.end == at && range.array == source.array => {
                    range.files.end += 1
                }
                _ => ranges.push(FileRange { files: at..at + 1, array: source.array }),
            }
        }
    }
    let name = |input: usize| reader.ports.all[input].name();
    let count = |ranges: &[FileRange]| ranges.iter().map(|range| range.files.len()).sum::<usize>();
    let mut counts = by_input.iter().map(|(&input, ranges)| (name(input), count(ranges)));
    if let Some((first, expected)) = counts.next()
        && let Some((other, count)) = counts.find(|&(_, count)| count != expected)
    {
        bail!(
            "input {first:?} comes in {expected} files and input {other:?} in {count}, but they must pair up"
        );
    }
    Ok(by_input)
}

/// Reports each sample as progress.
struct Counting<'a> {
    sink: &'a mut dyn Sink,
    done: usize,
    total: usize,
}

impl Sink for Counting<'_> {
    fn label_by_folder(&mut self, order: ClassOrder) {
        self.sink.label_by_folder(order);
    }

    fn take(&mut self, sample: Sample) -> Result<()> {
        self.done += 1;
        self.progress(self.done, self.total);
        self.sink.take(sample)
    }

    fn progress(&self, done: usize, total: usize) {
        self.sink.progress(done, total);
    }
}
