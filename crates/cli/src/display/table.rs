//! Aligned columns of text.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use super::printable;

/// A cell that is wider than this pushes its own row aside, rather than widening every row.
const MAX_COLUMN_WIDTH: usize = 60;

#[derive(Clone, Copy)]
pub(crate) enum Align {
    Left,
    Right,
}

/// It is displayed indented, and without the columns that have nothing below their heading.
pub(crate) struct Table<const COLUMNS: usize> {
    alignments: [Align; COLUMNS],
    /// The first holds the headings.
    rows: Vec<[String; COLUMNS]>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub(crate) fn new(columns: [(&str, Align); COLUMNS]) -> Self {
        let headings = columns.map(|(heading, _)| heading.to_owned());
        Self { alignments: columns.map(|(_, alignment)| alignment), rows: vec![headings] }
    }

    pub(crate) fn push(&mut self, cells: [String; COLUMNS]) {
        self.rows.push(cells.map(|cell| printable(&cell)));
    }
}

impl<const COLUMNS: usize> fmt::Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_filled = |&column: &usize| self.rows[1..].iter().any(|row| !row[column].is_empty());
        let width = |column: usize| {
            let widest = self.rows.iter().map(|row| row[column].width()).max();
            (column, widest.unwrap_or(0).min(MAX_COLUMN_WIDTH))
        };
        let columns: Vec<_> = (0..COLUMNS).filter(is_filled).map(width).collect();
        if columns.is_empty() {
            return writeln!(f, "  none");
        }
        for row in &self.rows {
            let mut line = String::new();
            for &(column, width) in &columns {
                let cell = &row[column];
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line.extend(match self.alignments[column] {
                    Align::Left => ["  ", cell, &padding],
                    Align::Right => ["  ", &padding, cell],
                });
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
