//! Checks on the size of a model's file, which come before it is decoded.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bytes::Bytes;

use super::{fields, foreign};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_NESTING, MAX_PARTS, MAX_TERMINALS, Memory};

/// About what the largest kind of part takes once it is decoded.
const PART_BYTES: usize = 256;

/// The contents of a file, which may be a pipe that never ends.
pub(crate) fn read_file(path: &Path, memory: Memory) -> Result<Bytes> {
    let unreadable = |cause| Error::io("read", path, cause);
    let check = |len| memory.check(len, format_args!("the file {path:?}"));
    let file = File::open(path).map_err(unreadable)?;
    let len: usize = file.metadata().map_err(unreadable)?.len().try_into().unwrap_or(usize::MAX);
    // A language model may have many gigabytes, so it is turned away before the rest is read.
    let mut bytes = Vec::new();
    (&file).take(4).read_to_end(&mut bytes).map_err(unreadable)?;
    foreign::check_not_gguf(&bytes).map_err(|error| error.within(format_args!("{path:?}")))?;
    check(len)?;
    let rest = len.saturating_sub(bytes.len());
    bytes.try_reserve_exact(rest).map_err(|cause| unreadable(cause.into()))?;
    let most = (memory.room() as u64).saturating_add(1);
    file.take(most).read_to_end(&mut bytes).map_err(unreadable)?;
    check(bytes.len())?;
    Ok(bytes.into())
}

/// The numbers of a message's fields that hold messages with lists in them, and the same for those.
pub(super) struct Schema(pub &'static [(u32, Schema)]);

impl Schema {
    pub(super) const LEAF: Self = Self(&[]);

    /// The strings and messages in `message`, up to any damage, which decoding will report.
    pub(super) fn count_parts(&self, message: &[u8]) -> usize {
        self.count_at(message, 0)
    }

    /// Decoding refuses whatever lies deeper than this counts.
    fn count_at(&self, mut message: &[u8], depth: usize) -> usize {
        let mut next = || {
            let (tag, Some(body)) = fields::take(&mut message)? else { return Some(0) };
            let inner = self.0.iter().find(|field| field.0 == tag && depth <= MAX_NESTING);
            Some(1 + inner.map_or(0, |(_, schema)| schema.count_at(body, depth + 1)))
        };
        std::iter::from_fn(&mut next).sum()
    }
}

pub(super) fn check_parts(count: usize, memory: Memory) -> Result<()> {
    ensure!(
        count <= MAX_PARTS,
        Format,
        "the graph has {count} nodes, tensors, attributes and names, but the limit is {MAX_PARTS}"
    );
    memory.check(count * PART_BYTES, format_args!("a graph of {count} parts"))
}

/// `kind` is "inputs" or "outputs".
pub(super) fn check_terminals(kind: &str, count: usize) -> Result<()> {
    ensure!(
        count <= MAX_TERMINALS,
        Format,
        "there are {count} {kind}, but the limit is {MAX_TERMINALS}"
    );
    Ok(())
}
