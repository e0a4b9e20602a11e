//! Aligned columns of text, which wrap to fit a terminal.

use std::fmt;

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width, presets};

use super::printable;

/// Even in a file, a wider cell wraps, so that one long name cannot widen every row without bound.
const MAX_COLUMN_WIDTH: u16 = 256;

#[derive(Clone, Copy)]
pub(crate) enum Align {
    Left,
    Right,
}

/// It is displayed indented, and without the columns that have nothing below their heading.
pub(crate) struct Table<const COLUMNS: usize> {
    columns: [(&'static str, Align); COLUMNS],
    rows: Vec<[String; COLUMNS]>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub(crate) fn new(columns: [(&'static str, Align); COLUMNS]) -> Self {
        Self { columns, rows: Vec::new() }
    }

    pub(crate) fn push(&mut self, cells: [String; COLUMNS]) {
        self.rows.push(cells.map(|cell| printable(&cell)));
    }
}

impl<const COLUMNS: usize> fmt::Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_filled = |&column: &usize| self.rows.iter().any(|row| !row[column].is_empty());
        let shown = Vec::from_iter((0..COLUMNS).filter(is_filled));
        if shown.is_empty() {
            return writeln!(f, "  none");
        }
        let mut table = borderless();
        table.set_header(shown.iter().map(|&column| self.columns[column].0));
        table.add_rows(self.rows.iter().map(|row| shown.iter().map(|&column| &row[column])));
        for (column, &index) in table.column_iter_mut().zip(&shown) {
            column.set_padding((2, 0));
            match self.columns[index].1 {
                Align::Left => {
                    column.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(
                        MAX_COLUMN_WIDTH,
                    )));
                }
                // These hold numbers, which must not be split.
                Align::Right => {
                    column
                        .set_constraint(ColumnConstraint::ContentWidth)
                        .set_cell_alignment(CellAlignment::Right);
                }
            }
        }
        writeln!(f, "{}", table.trim_fmt())
    }
}

/// A line that starts with `label`, and whose `text` wraps beside that to fit a terminal.
pub(crate) fn labelled(label: &str, text: &str) -> String {
    let mut table = borderless();
    table.add_row([label, &printable(text)]).set_constraints([ColumnConstraint::ContentWidth]);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 0)));
    table.trim_fmt() + "\n"
}

fn borderless() -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    if let Some((_, width)) = console::Term::stdout().size_checked() {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    table
}
