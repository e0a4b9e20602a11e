//! NumPy's `.npz` format: a ZIP archive with an entry `NAME.npy` for each array.

use std::io::{Cursor, Read, Write};

use anyhow::{Context, Result, ensure};
use demitasse::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::archive::{Archive, BufReadSeek};
use super::{Rows, npy};
use crate::budget::Budget;

const ENDING: &str = ".npy";
/// The key of the array that names each row's file. It gains underscores while an output has it.
const FILES: &str = "files";
/// Deflate spends at least two bits on a run of 258 bytes.
const MAX_EXPANSION: u64 = 1032;
/// Entries from this size use ZIP64, which leaves room for a header below the limit of 4 GiB.
const LARGE_ENTRY_BYTES: usize = 1 << 31;
/// More than the headers of an entry and of its array take, apart from the name.
const ENTRY_OVERHEAD_BYTES: usize = 2048;

pub(super) struct Npz {
    zip: ZipArchive<Box<dyn BufReadSeek>>,
    file_len: u64,
    names: Vec<String>,
}

impl Npz {
    pub(super) fn open(source: Box<dyn BufReadSeek>, file_len: u64) -> Result<Self> {
        let damaged = "the archive is damaged or cut off";
        let mut zip = ZipArchive::new(source).context(damaged)?;
        let mut names = Vec::new();
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).context(damaged)?;
            let name = entry.name().context(damaged)?;
            ensure!(
                !name.ends_with("/data.pkl"),
                "the file is pickled by PyTorch; save its tensor with numpy.save or safetensors"
            );
            names.push(name.strip_suffix(ENDING).unwrap_or(&name).to_owned());
        }
        let mut archive = Self { zip, file_len, names };
        // Saved results may feed another model, and the names of their files are no input to it.
        if let [_, .., last] = &archive.names[..]
            && last.trim_start_matches('_') == FILES
            && archive
                .entry(archive.names.len() - 1)
                .is_ok_and(|(entry, _)| npy::holds_strings(entry))
        {
            archive.names.pop();
        }
        Ok(archive)
    }

    /// An entry's contents, and their length.
    fn entry(&mut self, index: usize) -> Result<(impl Read, u64)> {
        let entry = self.zip.by_index(index)?;
        let (len, stored) = (entry.size(), entry.compressed_size().min(self.file_len));
        ensure!(
            len / MAX_EXPANSION <= stored,
            "the archive is damaged: {stored} bytes cannot expand to the {len} that it declares"
        );
        Ok((entry, len))
    }
}

impl Archive for Npz {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn read(&mut self, index: usize, budget: Budget) -> Result<Tensor> {
        let (entry, len) = self.entry(index)?;
        npy::read(entry, len, budget)
    }

    fn rows(&mut self, index: usize, budget: Budget) -> Result<Rows<'_>> {
        let (entry, len) = self.entry(index)?;
        npy::rows(entry, len, budget)
    }
}

/// `files` becomes one more array, unless it is empty.
pub(super) fn write(
    mut target: impl Write,
    arrays: &[(String, Tensor)],
    files: &[String],
) -> Result<()> {
    // The archive is built in memory, since a `ZipWriter` whose target fails prints a message of its own.
    let mut bytes = Vec::new();
    let room = |(name, tensor): &(String, Tensor)| {
        tensor.as_bytes().len() + 2 * key(name).len() + ENTRY_OVERHEAD_BYTES
    };
    bytes.try_reserve_exact(arrays.iter().map(room).sum())?;
    let mut zip = ZipWriter::new(Cursor::new(bytes));
    for (name, tensor) in arrays {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(tensor.as_bytes().len() >= LARGE_ENTRY_BYTES);
        let entry = format!("{}{ENDING}", key(name));
        let (len, limit) = (entry.len(), u16::MAX);
        ensure!(len <= limit.into(), "a name takes {len} bytes, but ZIP's limit is {limit}");
        zip.start_file(entry, options).with_context(|| format!("output {name:?}"))?;
        npy::write(&mut zip, tensor).with_context(|| format!("output {name:?}"))?;
    }
    if !files.is_empty() {
        let mut name = FILES.to_owned();
        while arrays.iter().any(|(taken, _)| *taken == name) {
            name.insert(0, '_');
        }
        // The names are mostly padding and shared folders, so they are deflated.
        zip.start_file(name + ENDING, SimpleFileOptions::default().large_file(true))?;
        npy::write_strings(&mut zip, files)?;
    }
    Ok(target.write_all(zip.finish()?.get_ref())?)
}

/// The key under which an array is saved: its name, percent-encoded where it could lead out of the
/// folder that the archive is unpacked in, or reach a terminal as a control code.
///
/// A single leading slash stays. PyTorch names most values so, and unpackers drop it.
pub(super) fn key(name: &str) -> String {
    let has_drive =
        matches!(name.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic());
    let is_path = has_drive || name.starts_with("//") || name.split('/').any(|part| part == "..");
    let mut key = String::new();
    for letter in name.chars() {
        if letter.is_control() || letter == '\\' || (is_path && matches!(letter, '/' | ':' | '.')) {
            key.extend(letter.to_string().bytes().map(|byte| format!("%{byte:02X}")));
        } else {
            key.push(letter);
        }
    }
    key
}
