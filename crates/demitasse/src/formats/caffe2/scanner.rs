//! The tokens of protobuf's text format.

use std::fmt::Display;

use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_PARTS;

/// A position in a text. Each method first passes over any spaces and comments.
pub(super) struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    /// The messages and strings so far.
    parts: usize,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        Self { text: text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text), at: 0, parts: 0 }
    }

    pub(super) fn count_part(&mut self) -> Result<()> {
        self.parts += 1;
        if self.parts > MAX_PARTS {
            return Err(self.error(format_args!("the net has more than {MAX_PARTS} operators, arguments and names, which is the limit")));
        }
        Ok(())
    }

    /// The first byte of the next token.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                b' ' | b'\t'..=b'\r' => self.at += 1,
                b'#' => drop(self.take_while(usize::MAX, |byte| byte != b'\n')),
                byte => return Some(byte),
            }
        }
    }

    /// Takes `symbol` if it comes next.
    pub(super) fn eat(&mut self, symbol: u8) -> bool {
        let is_next = self.peek() == Some(symbol);
        self.at += usize::from(is_next);
        is_next
    }

    pub(super) fn expect(&mut self, symbol: u8) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(format!("{:?}", symbol as char))) }
    }

    /// A name, or a number without its sign.
    pub(super) fn word(&mut self, what: &str) -> Result<&'a str> {
        self.parse_word(what, Some)
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        let is_negative = self.eat(b'-');
        self.parse_word("a 64-bit integer", |word| {
            let (digits, radix) = match word.as_bytes() {
                [b'0', b'x' | b'X', ..] => (&word[2..], 16),
                [b'0', _, ..] => (word, 8),
                _ => (word, 10),
            };
            let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
            i64::try_from(if is_negative { -size } else { size }).ok()
        })
    }

    pub(super) fn float(&mut self) -> Result<f32> {
        let is_negative = self.eat(b'-');
        // Protobuf's own readers also round twice, by way of a double.
        let size: f64 = self.parse_word("a number", |word| {
            word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok())
        })?;
        Ok(if is_negative { -size } else { size } as f32)
    }

    pub(super) fn is_at_string(&mut self) -> bool {
        matches!(self.peek(), Some(b'"' | b'\''))
    }

    /// One or more quoted strings, joined.
    pub(super) fn bytes(&mut self) -> Result<Vec<u8>> {
        self.count_part()?;
        if !self.is_at_string() {
            return Err(self.expected("a quoted string"));
        }
        let mut bytes = Vec::new();
        while self.is_at_string() {
            let (start, quote) = (self.at, self.text[self.at]);
            self.at += 1;
            loop {
                let is_plain = |byte| byte != quote && byte != b'\\' && byte != b'\n';
                bytes.extend(self.take_while(usize::MAX, is_plain));
                match self.take_while(1, |_| true) {
                    b"\\" => self.unescape(&mut bytes)?,
                    [end] if *end == quote => break,
                    _ => return Err(self.error_at(start, "the string does not end on its line")),
                }
            }
        }
        Ok(bytes)
    }

    pub(super) fn string(&mut self) -> Result<String> {
        self.peek();
        let start = self.at;
        String::from_utf8(self.bytes()?).map_err(|_| self.error_at(start, "a name is not UTF-8"))
    }

    /// An error about the next token.
    pub(super) fn expected(&mut self, what: impl Display) -> Error {
        let found = match self.peek() {
            None => "the end of the file".to_owned(),
            Some(_) => {
                let token = &self.text[self.at..][..self.word_length().clamp(1, 40)];
                format!("{:?}", String::from_utf8_lossy(token))
            }
        };
        self.error(format_args!("expected {what}, but found {found}"))
    }

    pub(super) fn error(&self, message: impl Display) -> Error {
        self.error_at(self.at, message)
    }

    fn error_at(&self, at: usize, message: impl Display) -> Error {
        let lines = || self.text[..at].rsplit(|&byte| byte == b'\n');
        let before = String::from_utf8_lossy(lines().next().unwrap_or_default());
        let (line, column) = (lines().count(), before.chars().count() + 1);
        Error::new(ErrorKind::Format, format!("line {line}, column {column}: {message}"))
    }

    fn parse_word<T>(&mut self, what: &str, parse: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        self.peek();
        let word = &self.text[self.at..][..self.word_length()];
        let parsed = str::from_utf8(word).ok().filter(|word| !word.is_empty()).and_then(parse);
        let parsed = parsed.ok_or_else(|| self.expected(what))?;
        self.at += word.len();
        Ok(parsed)
    }

    fn word_length(&self) -> usize {
        let rest = &self.text[self.at..];
        let continues = |index: &usize| match rest[*index] {
            // The sign of an exponent.
            b'+' | b'-' => matches!(rest[..*index], [b'0'..=b'9' | b'.', .., b'e' | b'E']),
            byte => byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.',
        };
        (0..rest.len()).take_while(continues).count()
    }

    /// Appends what the escape stands for whose backslash was just taken.
    fn unescape(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let start = self.at - 1;
        let byte = match self.take_while(1, |byte| !byte.is_ascii_digit()) {
            [] => self.digits(8, 1, 3).and_then(|code| u8::try_from(code).ok()),
            b"x" | b"X" => self.digits(16, 1, 2).map(|code| code as u8),
            letter @ (b"u" | b"U") => {
                let count = if letter == b"u" { 4 } else { 8 };
                if let Some(character) = self.digits(16, count, count).and_then(char::from_u32) {
                    bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                    return Ok(());
                }
                None
            }
            [letter, ..] => (b"abfnrtv?\\'\"".iter().position(|known| known == letter))
                .map(|index| b"\x07\x08\x0c\n\r\t\x0b?\\'\""[index]),
        };
        bytes.push(byte.ok_or_else(|| self.error_at(start, "the escape is not valid"))?);
        Ok(())
    }

    fn digits(&mut self, radix: u32, fewest: usize, most: usize) -> Option<u32> {
        let digits = self.take_while(most, |byte| char::from(byte).is_digit(radix));
        let digits = str::from_utf8(digits).ok().filter(|digits| digits.len() >= fewest)?;
        u32::from_str_radix(digits, radix).ok()
    }

    fn take_while(&mut self, most: usize, accepts: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = &self.text[self.at..];
        let count = rest.iter().take(most).take_while(|&&byte| accepts(byte)).count();
        self.at += count;
        &rest[..count]
    }
}
