//! A list in text with each sample's class, and perhaps its file.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::sheet::{Row, Sheet, composed, is_made_of};
use crate::files::is_named_as_data;

const LABEL_HEADERS: [&str; 6] = ["label", "labels", "target", "class", "category", "y"];
const NUMBER_WORDS: [&str; 4] = ["id", "index", "idx", "number"];

pub(super) struct LabelList {
    /// In the order of the samples.
    pub labels: Vec<f64>,
    /// Whether the list says which file each label is for.
    pub names_files: bool,
}

/// `files` has each sample's file, or is empty if a file holds several.
pub(super) fn read(sheet: &Sheet, files: &[&Path]) -> Result<LabelList> {
    let all = || sheet.rows().map(split_file_from_label);
    // Rows without a number are a title, up to a header that is known by its words.
    let top = || all().take_while(|row| !row.cells.iter().any(|cell| number(cell).is_some()));
    let header = top()
        .find(|row| row.cells.iter().any(|cell| is_label_header(cell)))
        .or_else(|| top().last());
    let rows = || all().filter(|row| header.as_ref().is_none_or(|header| row.line > header.line));
    let Some(first) = rows().next() else { bail!("no line has the number of a class") };

    let column = label_column(&first, header.as_ref())?;
    let label = |row: &Row| {
        let (line, cell) = (row.line, row.cell(column));
        let label = number(cell).filter(|label| *label >= 0.0 && label.fract() == 0.0);
        label.with_context(|| {
            format!("line {line} has {cell:?}, but must have the number of a class, from 0")
        })
    };
    let mut others = Vec::from_iter(
        (0..first.cells.len()).filter(|&at| at != column && !first.cell(at).is_empty()),
    );
    // A name is better evidence of a file than a number is.
    others.sort_by_key(|&at| number(first.cell(at)).is_some());
    let index = FileIndex::new(if others.is_empty() { &[] } else { files });
    let names_files = |&&at: &&usize| match number(first.cell(at)) {
        None => rows().any(|row| {
            let cell = row.cell(at);
            !index.find(cell).is_empty() || !files.is_empty() && is_named_as_data(Path::new(cell))
        }),
        Some(_) => {
            header.as_ref().is_some_and(|header| !header.cell(at).is_empty())
                && rows().all(|row| !index.find(row.cell(at)).is_empty())
        }
    };

    let Some(&file_column) = others.iter().find(names_files) else {
        for &at in &others {
            let is_id =
                header.as_ref().is_some_and(|header| is_made_of(header.cell(at), &NUMBER_WORDS));
            ensure!(
                !is_id || rows().filter_map(|row| number(row.cell(at))).is_sorted(),
                "column {} numbers the samples in another order than the lines; sort the lines by it, or remove it",
                at + 1
            );
        }
        let labels = rows().map(|row| label(&row)).collect::<Result<_>>()?;
        return Ok(LabelList { labels, names_files: false });
    };
    let mut labels = vec![None; files.len()];
    for row in rows() {
        let (line, name) = (row.line, row.cell(file_column));
        let found = index.find(name);
        let [at] = found[..] else {
            bail!(
                "line {line} has {name:?}, which names {} files of --input, but must name one{}",
                found.len(),
                sheet.encoding_tip()
            );
        };
        ensure!(
            labels[at].replace(label(&row)?).is_none(),
            "line {line} names {:?} a second time",
            files[at]
        );
    }
    let labelled = |(label, file): (Option<f64>, &&Path)| {
        label.with_context(|| format!("no line names {file:?}"))
    };
    let labels = labels.into_iter().zip(files).map(labelled).collect::<Result<_>>()?;
    Ok(LabelList { labels, names_files: true })
}

fn number(cell: &str) -> Option<f64> {
    cell.parse().ok()
}

/// Lists such as ImageNet's have only a space between the two.
fn split_file_from_label(mut row: Row) -> Row {
    if let [cell] = &row.cells[..]
        && let Some((file, label)) = cell.rsplit_once(' ')
        && is_named_as_data(Path::new(file.trim()))
    {
        row.cells = vec![file.trim().into(), label.into()];
    }
    row
}

fn is_label_header(cell: &str) -> bool {
    is_made_of(cell, &[&LABEL_HEADERS[..], &NUMBER_WORDS].concat())
        && !is_made_of(cell, &NUMBER_WORDS)
}

/// The column of numbers that the header calls the labels, or else the only one.
fn label_column(first: &Row, header: Option<&Row>) -> Result<usize> {
    let numeric =
        Vec::from_iter((0..first.cells.len()).filter(|&at| number(first.cell(at)).is_some()));
    let headed = |&at: &usize| header.is_some_and(|header| is_label_header(header.cell(at)));
    let named = Vec::from_iter(numeric.iter().copied().filter(headed));
    // Beside a column of the names of classes, a lone number is as likely to count the rows.
    let names_classes = (0..first.cells.len()).any(|at| headed(&at));
    match (&named[..], &numeric[..]) {
        ([column], _) => Ok(*column),
        ([], [column]) if !names_classes => Ok(*column),
        _ => bail!(
            "line {} is {:?}, so the column of the labels is in doubt; it must have numbers, under the header \"label\"",
            first.line,
            first.text
        ),
    }
}

/// Finds files by the end of their paths, with or without their endings.
struct FileIndex {
    files: Vec<PathBuf>,
    by_stem: HashMap<OsString, Vec<usize>>,
}

impl FileIndex {
    fn new(files: &[&Path]) -> Self {
        let files = Vec::from_iter(
            files.iter().map(|file| PathBuf::from(composed(&file.to_string_lossy()))),
        );
        let mut by_stem = HashMap::<OsString, Vec<usize>>::new();
        for (at, file) in files.iter().enumerate() {
            by_stem.entry(file.file_stem().unwrap_or_default().to_owned()).or_default().push(at);
        }
        Self { files, by_stem }
    }

    /// The positions of the files that share the most of their path's end with `name`.
    fn find(&self, name: &str) -> Vec<usize> {
        let name = name.replace('\\', "/");
        let name = Path::new(&name);
        let with_stem = |stem: Option<&OsStr>| {
            self.by_stem.get(stem.unwrap_or_default()).into_iter().flatten().copied()
        };
        let whole = with_stem(name.file_stem())
            .filter(|&at| self.files[at].file_name() == name.file_name());
        let mut found = Vec::from_iter(whole);
        if found.is_empty() {
            found.extend(with_stem(name.file_name()));
        }
        let shared_folders = |&at: &usize| {
            let pairs = self.files[at].iter().rev().zip(name.iter().rev());
            pairs.skip(1).take_while(|(a, b)| a == b).count()
        };
        let most = found.iter().map(shared_folders).max();
        found.retain(|at| Some(shared_folders(at)) == most);
        found
    }
}
