//! The start of a file: its metadata, and where its tensors are.
//!
//! Every count is checked against the bytes that are left, and against the memory limit, before anything
//! is allocated for it.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use super::metadata::{Metadata, Strings, Value};
use crate::error::{Error, Result, bail, ensure};
use crate::formats::foreign;
use crate::limits::{MAX_PARTS, Memory};

/// The type codes of the values that are not numeric.
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// About what a key or a tensor's entry takes in memory, beside its name.
const ENTRY_BYTES: usize = 128;

pub(super) struct Header {
    pub metadata: Metadata,
    pub entries: Vec<Entry>,
    /// Where it ends, and where the file does.
    pub end: u64,
    pub file_len: u64,
}

/// What the header says of a tensor.
pub(super) struct Entry {
    pub name: String,
    /// The last axis is the one whose elements are neighbours, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_number: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub(super) fn read(path: &Path, memory: &mut Memory) -> Result<(Header, File)> {
    let unreadable = |cause| Error::io("read", path, cause);
    // Opening a pipe could wait forever.
    let facts = std::fs::metadata(path).map_err(unreadable)?;
    ensure!(facts.is_file(), Value, "the path is a folder or a pipe, but must be a GGUF file");
    let input = BufReader::with_capacity(1 << 16, File::open(path).map_err(unreadable)?);
    let mut reader = Reader { input, path, at: 0, len: facts.len(), memory };
    reader.check_magic()?;
    let header = reader.header()?;
    Ok((header, reader.input.into_inner()))
}

struct Reader<'a> {
    input: BufReader<File>,
    path: &'a Path,
    at: u64,
    len: u64,
    memory: &'a mut Memory,
}

impl Reader<'_> {
    fn check_magic(&mut self) -> Result<()> {
        let head = std::io::BufRead::fill_buf(&mut self.input);
        let head = head.map_err(|cause| Error::io("read", self.path, cause))?;
        if !head.starts_with(b"GGUF") {
            foreign::check_download(head)?;
            let found = foreign::format(head).unwrap_or("of another format");
            bail!(Format, "the file is {found}, but a language model must be a GGUF file");
        }
        self.array::<4>()?;
        match self.u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() <= 3 && version > 0 => {
                bail!(Unsupported, "the file is big-endian GGUF, but must be little-endian")
            }
            version => bail!(Unsupported, "the GGUF version is {version}, but must be 2 or 3"),
        }
    }

    fn header(&mut self) -> Result<Header> {
        let tensors = self.count("tensors", [24, ENTRY_BYTES])?;
        let keys = self.count("keys", [13, ENTRY_BYTES])?;
        ensure!(
            tensors + keys <= MAX_PARTS,
            Format,
            "the file has {tensors} tensors and {keys} keys, but the limit is {MAX_PARTS} in all"
        );
        let mut metadata = Metadata::default();
        for _ in 0..keys {
            let key = self.name()?;
            let value = self.value().map_err(|error| error.within(format_args!("key {key:?}")))?;
            ensure!(!metadata.0.contains_key(&key), Format, "the key {key:?} occurs twice");
            metadata.0.insert(key, value);
        }
        let entries = (0..tensors).map(|_| self.entry()).collect::<Result<_>>()?;
        Ok(Header { metadata, entries, end: self.at, file_len: self.len })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, rank) = (self.name()?, self.u32()?);
        ensure!(rank <= 4, Format, "tensor {name:?} has {rank} axes, but the limit is 4");
        let size = |_| Ok(self.u64()?.try_into().unwrap_or(usize::MAX));
        let mut shape = (0..rank).map(size).collect::<Result<Vec<usize>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, type_number: self.u32()?, offset: self.u64()? })
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            STRING => self.string().map(Value::Text),
            ARRAY => self.list(),
            scalar => self.scalar(scalar),
        }
    }

    fn list(&mut self) -> Result<Value> {
        let element = self.u32()?;
        ensure!(element != ARRAY, Unsupported, "lists of lists are not supported");
        let len = self.count("elements", [if element == STRING { 8 } else { 1 }, 8])?;
        if element == STRING {
            let mut strings = Strings { bytes: Vec::new(), ends: Vec::with_capacity(len) };
            for _ in 0..len {
                self.append_string(&mut strings.bytes)?;
                strings.ends.push(strings.bytes.len());
            }
            strings.bytes.shrink_to_fit();
            return Ok(Value::Strings(strings));
        }
        let (mut integers, mut floats) = (Vec::new(), Vec::new());
        for _ in 0..len {
            match self.scalar(element)? {
                Value::Float(number) => floats.push(number),
                Value::Integer(number) => integers.push(number),
                flag => integers.push(matches!(flag, Value::Bool(true)).into()),
            }
        }
        Ok(if floats.is_empty() { Value::Integers(integers) } else { Value::Floats(floats) })
    }

    fn scalar(&mut self, type_number: u32) -> Result<Value> {
        Ok(match type_number {
            0 => Value::Integer(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?)),
            BOOL => Value::Bool(self.array()? != [0]),
            10 => Value::Integer(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.array()?)),
            12 => Value::Float(f64::from_le_bytes(self.array()?) as f32),
            _ => bail!(Format, "the value's type is {type_number}, but must be from 0 to 12"),
        })
    }

    fn name(&mut self) -> Result<String> {
        let at = self.at;
        match String::from_utf8(self.string()?) {
            Ok(name) => Ok(name),
            Err(_) => bail!(Format, "the name at byte {at} is not UTF-8, so the file is damaged"),
        }
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.append_string(&mut bytes).map(|()| bytes)
    }

    fn append_string(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let (start, len) = (bytes.len(), self.count("bytes of text", [1, 1])?);
        bytes.resize(start + len, 0);
        self.fill(&mut bytes[start..])
    }

    /// Reads how many `things` there are. Each takes at least so many bytes in the file, and in memory.
    fn count(&mut self, things: &str, [in_file, in_memory]: [usize; 2]) -> Result<usize> {
        let (at, count) = (self.at, self.u64()?);
        ensure!(
            count <= (self.len - self.at) / in_file as u64,
            Format,
            "byte {at} announces {count} {things}, but the file has only {} bytes; \
             it is damaged, or its download was cut short",
            self.len
        );
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.memory.take(count.saturating_mul(in_memory), "the file's metadata").map(|()| count)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.at += bytes.len() as u64;
        ensure!(
            self.at <= self.len,
            Format,
            "the file ends after {} bytes, within its header; its download may have been cut short",
            self.len
        );
        self.input.read_exact(bytes).map_err(|cause| Error::io("read", self.path, cause))
    }
}
