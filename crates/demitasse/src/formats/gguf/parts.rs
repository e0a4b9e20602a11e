//! Opening a model, which may be in several files, and finding where each of its tensors lies.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::header::{self, Entry, Header};
use super::metadata::Metadata;
use super::tensors::{DataFile, Stored, Tensors};
use super::types::{Q2_0, Q2_0_BY_128, Type};
use crate::error::{Error, Result, bail, ensure};
use crate::limits::Memory;

const DEFAULT_ALIGNMENT: u64 = 32;

/// The settings alone, for which the file needs no tensors.
#[cfg(feature = "text")]
pub(crate) fn read_metadata(path: &Path, mut memory: Memory) -> Result<Metadata> {
    let (Header { metadata, .. }, _) = header::read(path, &mut memory)?;
    check_is_first(&metadata).map(|()| metadata)
}

/// Reads the header of a model's only part or first part, and those of the others beside it.
pub(crate) fn open(path: &Path, memory: &mut Memory) -> Result<(Metadata, Tensors)> {
    let (header, file) = header::read(path, memory)?;
    check_is_first(&header.metadata)?;
    let alignment = alignment(&header.metadata)?.unwrap_or(DEFAULT_ALIGNMENT);
    let mut tensors = Tensors::default();
    locate(&header, alignment, DataFile::new(path, file), &mut tensors)?;

    let count = header.metadata.get("split.count")?.unwrap_or(1);
    for index in 1..count {
        let path = part_path(path, index, count)?;
        add_part(&path, index, alignment, memory, &mut tensors)
            .map_err(|error| error.within(format_args!("part {} of {count}", index + 1)))?;
    }
    if let Some(announced) = header.metadata.get::<usize>("split.tensors.count")? {
        let found = tensors.len();
        ensure!(
            found == announced,
            Format,
            "the parts have {found} tensors, but split.tensors.count is {announced}"
        );
    }
    Ok((header.metadata, tensors))
}

fn check_is_first(metadata: &Metadata) -> Result<()> {
    match metadata.get::<usize>("split.no")? {
        None | Some(0) => Ok(()),
        Some(index) => bail!(
            Value,
            "the file is part {} of a model; give the first part, whose name has -00001-of-",
            index as u64 + 1
        ),
    }
}

fn part_path(first: &Path, index: usize, count: usize) -> Result<PathBuf> {
    let ending = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
    match first.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(0))) {
        Some(stem) => Ok(first.with_file_name(stem.to_owned() + &ending(index))),
        None => bail!(
            Value,
            "the file is the first of {count} parts, so its name must end in {:?}",
            ending(0)
        ),
    }
}

fn add_part(
    path: &Path,
    index: usize,
    first_alignment: u64,
    memory: &mut Memory,
    tensors: &mut Tensors,
) -> Result<()> {
    let (header, file) = header::read(path, memory)?;
    let own: usize = header.metadata.require("split.no")?;
    ensure!(own == index, Format, "split.no is {own} in {path:?}, but must be {index}");
    // Some writers state the alignment only in the first part, and pad every part to it.
    let padded_len = |entry: &Entry| {
        let size = Type::find(entry.type_number).and_then(|found| found.size(&entry.shape)).ok()?;
        let data = entry.offset.checked_add(size)?.checked_next_multiple_of(first_alignment)?;
        data.checked_add(header.end.next_multiple_of(first_alignment))
    };
    let inherits = header.entries.last().and_then(padded_len) == Some(header.file_len);
    let default = if inherits { first_alignment } else { DEFAULT_ALIGNMENT };
    let alignment = alignment(&header.metadata)?.unwrap_or(default);
    locate(&header, alignment, DataFile::new(path, file), tensors)
}

fn alignment(metadata: &Metadata) -> Result<Option<u64>> {
    let alignment = metadata.get::<usize>("general.alignment")?;
    ensure!(alignment != Some(0), Format, "general.alignment is 0, but must be positive");
    Ok(alignment.map(|alignment| alignment as u64))
}

/// Adds the tensors of one part. They must follow each other with only padding between them, so a type or a
/// shape that disagrees with the data shows.
fn locate(
    header: &Header,
    alignment: u64,
    file: Arc<DataFile>,
    tensors: &mut Tensors,
) -> Result<()> {
    let start = header.end.next_multiple_of(alignment);
    let mut entries = Vec::from_iter(&header.entries);
    entries.sort_by_key(|entry| entry.offset);
    let ends = entries.iter().skip(1).map(|next| next.offset);
    let ends = ends.chain([header.file_len.saturating_sub(start)]);
    let rooms = Vec::from_iter(
        entries.iter().zip(ends).map(|(&entry, end)| (entry, end.saturating_sub(entry.offset))),
    );
    let fills = |number: u32, (entry, room): &(&Entry, u64)| {
        let size = Type::find(number).and_then(|found| found.size(&entry.shape));
        size.is_ok_and(|size| room.checked_sub(size).is_some_and(|spare| spare < alignment))
    };
    let two_bit = || rooms.iter().filter(|(entry, _)| entry.type_number == Q2_0);
    let has_long_blocks =
        two_bit().all(|room| fills(Q2_0_BY_128, room)) && !two_bit().all(|room| fills(Q2_0, room));

    for (index, &(entry, room)) in rooms.iter().enumerate() {
        let within = |error: Error| error.within(format_args!("tensor {:?}", entry.name));
        let is_long = has_long_blocks && entry.type_number == Q2_0;
        let kind =
            Type::find(if is_long { Q2_0_BY_128 } else { entry.type_number }).map_err(within)?;
        let (size, Entry { name, shape, .. }) = (kind.size(&entry.shape).map_err(within)?, entry);
        let (first, len) = (start.saturating_add(entry.offset), header.file_len);
        ensure!(
            first.saturating_add(size) <= len,
            Format,
            "tensor {name:?} takes {size} bytes from byte {first} on, but the file has only {len}; \
             it is damaged, or its download was cut short"
        );
        ensure!(
            index + 1 == rooms.len() || fills(kind.number, &(entry, room)),
            Format,
            "tensor {name:?} has {room} bytes, but {} of shape {shape:?} takes {size}",
            kind.name
        );
        let (name, shape, file) = (name.clone(), shape.clone(), Arc::clone(&file));
        tensors.add(Stored { name, shape, kind, file, first, size })?;
    }
    Ok(())
}
