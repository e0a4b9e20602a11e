//! A list of the class folders, in the model's order.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::class_order::{ClassOrder, Numbering, counted_from_zero};
use super::sheet::{Row, Sheet, composed, is_made_of};
use crate::files::is_named_as_data;

const HEADER_WORDS: [&str; 16] = [
    "category",
    "class",
    "classes",
    "classname",
    "description",
    "directory",
    "folder",
    "id",
    "index",
    "label",
    "labels",
    "name",
    "names",
    "number",
    "synset",
    "wnid",
];
/// How far down a title may push the header.
const HEADER_ROWS: usize = 5;
/// No folder has a longer name. Trying every start of a long line would take quadratic time.
const MAX_NAME_BYTES: usize = 1024;

/// `None` if the sheet has the labels of samples instead.
pub(super) fn read(sheet: &Sheet, folders: &[String]) -> Result<Option<ClassOrder>> {
    let folders = &Vec::from_iter(folders.iter().map(|name| composed(name)));
    let names = HashSet::from_iter(folders.iter().map(String::as_str));
    if labels_samples(sheet, &names) {
        return Ok(None);
    }
    let mut rows = Vec::from_iter(sheet.rows());
    let top = rows.iter().take(HEADER_ROWS).take_while(|row| !names_folder(row, &names));
    let is_header = |row: &Row| row.cells.iter().any(|cell| is_made_of(cell, &HEADER_WORDS));
    let header = top.enumerate().filter(|(_, row)| is_header(row)).last().map(|(at, _)| at);
    rows.drain(..header.map_or(0, |at| at + 1));

    let width = rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let in_column = |at: usize| find(rows.iter().map(|row| row.cell(at)), folders, at == 0);
    let in_lines = || find(rows.iter().map(|row| row.text), folders, true);
    let mut readings = Vec::from_iter((0..width).flat_map(in_column).chain(in_lines()));
    if readings.is_empty() {
        // The error that helps is that of the column which was meant.
        let meant = (0..width).find(|&at| rows.iter().any(|row| names.contains(row.cell(at))));
        let places = meant.map_or_else(in_lines, in_column);
        readings.push(places.map_err(|error| anyhow!("{error}{}", sheet.encoding_tip()))?);
    }
    ensure!(
        readings.iter().all(|places| *places == readings[0]),
        "two columns name the folders, in different orders; keep only one"
    );

    let numbers = stated_numbers(&rows, width, &names)?;
    let number = |&place: &usize| numbers.as_ref().map_or(place, |numbers| numbers[place]);
    let classes = readings[0].iter().map(number).collect();
    let doubt = if numbers.is_some() {
        None
    } else if header.is_none() && !readings[0].contains(&0) {
        Some(format!("line {} of --labels names no folder, so it may be a header", rows[0].line))
    } else {
        let gap = rows.array_windows().find(|[a, b]| b.line > a.line + 1);
        gap.map(|[a, _]| format!("line {} of --labels is blank, so it may be a class", a.line + 1))
    };
    let list = Numbering { rule: "the list of --labels", classes, count: Some(rows.len()) };
    Ok(Some(ClassOrder::listed(folders.clone(), list, doubt)))
}

/// Whether the rows name files, or else have numbers and name no folder.
fn labels_samples(sheet: &Sheet, names: &HashSet<&str>) -> bool {
    let has_file = |row: Row| {
        let mut words = row.cells.iter().flat_map(|cell| cell.split(' '));
        words.any(|word| is_named_as_data(Path::new(word)) && !names.contains(word))
    };
    let has_number = |row: Row| row.cells.iter().any(|cell| cell.parse().is_ok_and(f64::is_finite));
    sheet.rows().last().is_some_and(has_file)
        || sheet.rows().any(has_number) && !sheet.rows().any(|row| names_folder(&row, names))
}

fn names_folder(row: &Row, names: &HashSet<&str>) -> bool {
    let mut texts = row.cells.iter().map(String::as_str).chain([row.text]);
    texts.any(|text| starts(text).any(|start| names.contains(start)))
}

/// A text, and then each shorter start of it that a description could follow.
fn starts(text: &str) -> impl Iterator<Item = &str> {
    let breaks =
        text.rmatch_indices(|letter: char| letter.is_whitespace() || ",;".contains(letter));
    let ends = breaks.map(|(end, _)| end).filter(|&end| end <= MAX_NAME_BYTES);
    std::iter::once(text).chain(ends.map(|end| &text[..end]))
}

/// The place of each folder among the texts. One that `may_go_on` describes its class after the
/// name, as ImageNet's lines do.
fn find<'a>(
    texts: impl Iterator<Item = &'a str>,
    folders: &[String],
    may_go_on: bool,
) -> Result<Vec<usize>> {
    #[derive(Default)]
    struct Places {
        exact: Vec<usize>,
        described: Vec<usize>,
    }

    let mut found: HashMap<&str, Places> =
        folders.iter().map(|name| (name.as_str(), Places::default())).collect();
    for (at, text) in texts.enumerate() {
        let name = starts(text).find(|start| found.contains_key(start));
        match name.and_then(|name| found.get_mut(name)) {
            Some(places) if name == Some(text) => places.exact.push(at),
            Some(places) if may_go_on => places.described.push(at),
            _ => {}
        }
    }
    let place = |name: &String| {
        let Places { exact, described } = &found[name.as_str()];
        let places = if exact.is_empty() { described } else { exact };
        ensure!(places.len() == 1, "{} lines name the folder {name:?}, but one must", places.len());
        Ok(places[0])
    };
    folders.iter().map(place).collect()
}

/// Each row's class, if a column beside the names counts the rows.
fn stated_numbers(rows: &[Row], width: usize, names: &HashSet<&str>) -> Result<Option<Vec<usize>>> {
    let mut stated: Option<Vec<usize>> = None;
    for column in 0..width {
        let number = |row: &Row| {
            let cell = Some(row.cell(column)).filter(|cell| !names.contains(cell))?;
            cell.rsplit(char::is_whitespace).next()?.parse().ok()
        };
        let Some(numbers) = Option::<Vec<usize>>::from_iter(rows.iter().map(number)) else {
            continue;
        };
        let Some(classes) = counted_from_zero(&numbers) else { continue };
        ensure!(
            classes == numbers || classes.is_sorted(),
            "column {} counts from 1, in another order than the lines; sort the lines by it, or remove it",
            column + 1
        );
        ensure!(
            stated.as_ref().is_none_or(|stated| *stated == classes),
            "two columns number the classes, in different orders; keep only one"
        );
        stated = Some(classes);
    }
    Ok(stated)
}
