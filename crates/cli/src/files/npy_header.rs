//! The header of a `.npy` file: a signature, a version, a length, and a Python literal such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
//!
//! The header of a plain array does not nest, so it is read in one pass without recursion. A general
//! parser of Python literals can be made to overflow the stack.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use demitasse::DType;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The data starts at a multiple of this.
const ALIGNMENT: usize = 64;
/// NumPy's own limit.
const MAX_RANK: usize = 64;
const MAX_TEXT_BYTES: u32 = 1 << 20;

const TYPE_CODES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("u1", DType::U8),
    ("i2", DType::I16),
    ("u2", DType::U16),
    ("i4", DType::I32),
    ("u4", DType::U32),
    ("i8", DType::I64),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

#[derive(Debug, PartialEq)]
pub(super) struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    pub fortran_order: bool,
}

impl Header {
    pub(super) fn read(source: &mut impl Read) -> Result<Self> {
        let mut fill = |bytes: &mut [u8]| match source.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                bail!("the array is cut off within its header")
            }
            outcome => Ok(outcome?),
        };
        let (mut start, mut len) = ([0; 8], [0; 4]);
        fill(&mut start)?;
        let [magic @ .., major, minor] = start;
        ensure!(magic == MAGIC, "it is not a NumPy array");
        match major {
            1 => fill(&mut len[..2])?,
            2 | 3 => fill(&mut len)?,
            _ => bail!("the .npy version is {major}.{minor}, but must be from 1 to 3"),
        }
        let len = u32::from_le_bytes(len);
        ensure!(
            len <= MAX_TEXT_BYTES,
            "the header has {len} bytes, but the limit is {MAX_TEXT_BYTES}"
        );
        let mut text = vec![0; len as usize];
        fill(&mut text)?;
        Self::parse(Literal(&String::from_utf8_lossy(&text)))
    }

    fn parse(mut text: Literal) -> Result<Self> {
        let (mut element, mut fortran_order, mut shape) = (None, None, None);
        text.expect("{")?;
        text.items("}", |text| {
            let key = text.string()?;
            text.expect(":")?;
            match key {
                "descr" if text.accept("[") => bail!("the array holds records, not numbers"),
                "descr" => element = Some(element_type(text.string()?)?),
                "fortran_order" => fortran_order = Some(text.boolean()?),
                "shape" => shape = Some(text.sizes()?),
                _ => bail!("the header has the unknown key {key:?}"),
            }
            Ok(())
        })?;
        let (dtype, big_endian) = element.context("the header lacks \"descr\"")?;
        let fortran_order = fortran_order.context("the header lacks \"fortran_order\"")?;
        let shape = shape.context("the header lacks \"shape\"")?;
        Ok(Self { dtype, shape, big_endian, fortran_order })
    }

    pub(super) fn write(&self, target: &mut impl Write) -> Result<()> {
        check_rank(self.shape.len())?;
        let code = TYPE_CODES.iter().find(|entry| entry.1 == self.dtype);
        let (code, _) = code.with_context(|| format!("NumPy has no type for {}", self.dtype))?;
        let byte_order = if self.big_endian { '>' } else { '<' };
        let fortran_order = if self.fortran_order { "True" } else { "False" };
        write_fields(target, &format!("{byte_order}{code}"), fortran_order, &self.shape)
    }
}

/// Writes the header of `count` strings, each of `width` code points in little-endian order.
pub(super) fn write_for_strings(target: &mut impl Write, count: usize, width: usize) -> Result<()> {
    write_fields(target, &format!("<U{width}"), "False", &[count])
}

fn write_fields(
    target: &mut impl Write,
    descr: &str,
    fortran_order: &str,
    shape: &[usize],
) -> Result<()> {
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let text =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({sizes}), }}");

    let start = [MAGIC, &[1, 0]].concat();
    let before_text = start.len() + size_of::<u16>();
    let len = (before_text + text.len() + 1).next_multiple_of(ALIGNMENT) - before_text;
    target.write_all(&start)?;
    target.write_all(&u16::try_from(len)?.to_le_bytes())?;
    Ok(writeln!(target, "{text:0$}", len - 1)?)
}

fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, "the array has {rank} axes, but NumPy's limit is {MAX_RANK}");
    Ok(())
}

/// The type that a description such as `<f4` stands for, and whether it is big-endian.
fn element_type(description: &str) -> Result<(DType, bool)> {
    let code = description.strip_prefix(['<', '>', '=', '|']).unwrap_or(description);
    ensure!(!code.starts_with('O'), "the array holds pickled Python objects, which are never read");
    let Some(&(_, dtype)) = TYPE_CODES.iter().find(|entry| entry.0 == code) else {
        bail!(
            "the type is {description:?}, but must be bool, an integer, or a float of 16 to 64 bits"
        );
    };
    let big_endian = match description.chars().next() {
        Some('>') => true,
        Some('<') => false,
        _ => cfg!(target_endian = "big"),
    };
    Ok((dtype, big_endian))
}

/// The part of a Python literal that is still to be read.
struct Literal<'a>(&'a str);

impl<'a> Literal<'a> {
    fn accept(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        let found: String = self.0.trim().chars().take(24).collect();
        anyhow::anyhow!("the header is damaged: it has {found:?} where {what} should be")
    }

    /// Reads items with commas between them, and perhaps one after, up to and including `end`.
    fn items(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        while !self.accept(end) {
            item(self)?;
            if !self.accept(",") {
                return self.expect(end);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.accept(quote));
        let parts = quote.and_then(|quote| self.0.split_once(quote));
        let (string, rest) = parts.ok_or_else(|| self.expected("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        if self.accept("True") { Ok(true) } else { self.expect("False").map(|()| false) }
    }

    fn sizes(&mut self) -> Result<Vec<usize>> {
        let mut sizes = Vec::new();
        self.expect("(")?;
        self.items(")", |text| {
            let rest = text.0.trim_start_matches(|letter: char| letter.is_ascii_digit());
            let digits = &text.0[..text.0.len() - rest.len()];
            sizes.push(digits.parse().map_err(|_| text.expected("a size"))?);
            // Python 2 marked long integers.
            text.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        check_rank(sizes.len())?;
        Ok(sizes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_writers_may_vary_the_spelling() {
        let expected =
            Header { dtype: DType::I16, shape: vec![2, 3], big_endian: true, fortran_order: true };
        for text in [
            "{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 3L), }   \n",
            r#"{"shape":(2,3,),"fortran_order":True,"descr":">i2"}"#,
            " { 'descr' : '>i2' , 'fortran_order' : True , 'shape' : ( 2 , 3 ) } ",
        ] {
            assert_eq!(Header::parse(Literal(text)).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn every_cut_of_a_header_is_refused() {
        let text = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }";
        for len in 0..text.len() {
            assert!(Header::parse(Literal(&text[..len])).is_err(), "{}", &text[..len]);
        }
    }
}
