//! Text for a person or for a script.

mod progress;
mod results;
mod table;

use std::io::{self, Write};

pub(crate) use progress::Progress;
pub(crate) use results::results;
pub(crate) use table::{Align, Table, labelled};

/// Escapes whatever a terminal would obey rather than show.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars() {
        if is_obeyed(letter) { shown.extend(letter.escape_default()) } else { shown.push(letter) }
    }
    shown
}

/// Like [`printable`], for text that has lines and tabs of its own.
pub(crate) fn printable_prose(text: &str) -> String {
    let shown = |piece: &str| match piece.strip_suffix(['\n', '\t']) {
        Some(line) => printable(line) + &piece[line.len()..],
        None => printable(piece),
    };
    text.replace('\r', "").split_inclusive(['\n', '\t']).map(shown).collect()
}

/// Each text on a line of its own.
pub(crate) fn lines(texts: &[String]) -> String {
    texts.iter().map(|text| printable(text) + "\n").collect()
}

/// Indented JSON that is safe to show on a terminal.
pub(crate) fn json(value: &serde_json::Value) -> String {
    let mut shown = String::new();
    for letter in format!("{value:#}\n").chars() {
        // JSON itself escapes only the codes below a space, so those that are left are layout.
        if letter > ' ' && is_obeyed(letter) {
            shown += &format!("\\u{:04x}", u32::from(letter));
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// Control codes, and the marks that reverse the direction of text.
fn is_obeyed(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Prints one line on standard error.
pub(crate) fn tell(kind: &str, message: &str) {
    // If standard error is closed, there is nowhere left to report that.
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(message));
}
