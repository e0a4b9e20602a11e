//! A list in text, as a person types it or a spreadsheet saves it.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use unicode_normalization::UnicodeNormalization;

use crate::budget::Budget;

/// From the least likely to occur inside a cell.
const DELIMITERS: [u8; 3] = *b"\t;,";

/// The rows are parsed anew on each pass, so a long list takes only the memory of its text.
pub(super) struct Sheet {
    text: String,
    delimiter: u8,
}

pub(super) struct Row<'a> {
    /// Its number in the file, from 1.
    pub line: u64,
    pub text: &'a str,
    pub cells: Vec<String>,
}

impl Sheet {
    pub(super) fn read(path: &Path, budget: Budget) -> Result<Self> {
        budget.check(path.metadata()?.len(), "the file")?;
        let bytes = fs::read(path)?;
        // A byte order mark may choose UTF-16. Bytes that are not valid match no name and no number.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!text.contains('\0'), "the file is neither an array nor text in UTF-8");
        // The parser counts lines by their line feeds.
        let text = composed(&text).replace("\r\n", "\n").replace('\r', "\n") + "\n";

        // The wrong delimiter splits fewer rows, or leaves quotes in the cells.
        let misfit = |&delimiter: &u8| {
            let split = rows(&text, delimiter).filter(|row| row.cells.len() > 1).count();
            let cells = rows(&text, delimiter).flat_map(|row| row.cells);
            (Reverse(split), cells.filter(|cell| cell.contains('"')).count())
        };
        let delimiter = DELIMITERS.into_iter().min_by_key(misfit).unwrap_or(b',');
        Ok(Self { text, delimiter })
    }

    /// The rows that hold anything.
    pub(super) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        rows(&self.text, self.delimiter)
    }

    /// What to add to the message about a name that is not in the list.
    pub(super) fn encoding_tip(&self) -> &'static str {
        match self.text.contains(char::REPLACEMENT_CHARACTER) {
            true => "; the file is not in UTF-8, so save it as that",
            false => "",
        }
    }
}

impl Row<'_> {
    /// Empty beyond the end of the row.
    pub(super) fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row<'_>> {
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    let mut record = StringRecord::new();
    let all = std::iter::from_fn(move || {
        let start = reader.position().byte() as usize;
        let is_read = reader.read_record(&mut record).expect("any UTF-8 is flexible CSV");
        let end = reader.position();
        is_read.then(|| Row {
            line: end.line() - 1,
            text: text[start..end.byte() as usize].trim(),
            cells: record.iter().map(String::from).collect(),
        })
    });
    // Excel takes a first line such as `sep=;` as the name of the delimiter.
    all.filter(|row| !(row.line == 1 && row.text.starts_with("sep=")))
        .filter(|row| row.cells.iter().any(|cell| !cell.is_empty()))
}

/// A text with its accents composed, as a sheet's are. macOS may store them apart in names.
pub(super) fn composed(text: &str) -> String {
    text.nfc().collect()
}

/// Whether a cell consists of these words, as `Class ID` and `class_name` may.
pub(super) fn is_made_of(cell: &str, words: &[&str]) -> bool {
    let mut own = cell.split([' ', '_', '-']);
    own.all(|own| words.iter().any(|word| word.eq_ignore_ascii_case(own)))
}
