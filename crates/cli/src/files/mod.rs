//! Files of arrays and images. Those that are read are recognized by content, not by name.

mod archive;
mod format;
mod image;
mod listing;
mod npy;
mod npy_header;
mod npz;
mod onnx;
mod output;
mod rows;
mod safetensors;

use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Result, bail};
use demitasse::Tensor;

use self::archive::BufReadSeek;
use self::format::Format;
use crate::budget::Budget;

pub(crate) use self::image::Image;
pub(crate) use archive::Archive;
pub(crate) use format::is_data;
pub(crate) use listing::{Strays, is_hidden, is_image, is_named_as_data};
pub(crate) use output::OutputFile;
pub(crate) use rows::Rows;

pub(crate) enum Contents {
    Array(Tensor),
    Archive(Box<dyn Archive>),
    Image(Image),
}

/// A file whose format is known, but which is not decoded yet.
pub(crate) struct DataFile {
    format: Format,
    source: Box<dyn BufReadSeek>,
    len: u64,
    budget: Budget,
}

impl DataFile {
    pub(crate) fn open(path: &Path, budget: Budget) -> Result<Self> {
        let mut file = File::open(path)?;
        let mut start = format::read_start(&mut file)?;
        let format = Format::recognize(&start)?;

        let metadata = file.metadata()?;
        let (source, len): (Box<dyn BufReadSeek>, u64) = if metadata.is_file() {
            file.rewind()?;
            (Box::new(BufReader::new(file)), metadata.len())
        } else {
            // A pipe has no length, and cannot go back.
            file.take(budget.room().saturating_add(1)).read_to_end(&mut start)?;
            let len = start.len() as u64;
            budget.check(len, "the file")?;
            (Box::new(Cursor::new(start)), len)
        };
        Ok(Self { format, source, len, budget })
    }

    pub(crate) fn read(self) -> Result<Contents> {
        Ok(match self.format {
            Format::Npy => Contents::Array(npy::read(self.source, self.len, self.budget)?),
            Format::Image(format) => {
                Contents::Image(Image::decode(self.source, format, self.budget)?)
            }
            _ => Contents::Archive(self.into_archive()?),
        })
    }

    /// A file of one array counts as an archive too. That array may have an empty name.
    pub(crate) fn into_archive(self) -> Result<Box<dyn Archive>> {
        let Self { format, source, len, budget } = self;
        Ok(match format {
            Format::Npy => Box::new(npy::Npy { source, len }),
            Format::Npz => Box::new(npz::Npz::open(source, len)?),
            Format::Safetensors => Box::new(safetensors::Safetensors::open(source, len, budget)?),
            Format::Onnx => Box::new(onnx::OnnxTensor::open(source, len, budget)?),
            Format::Image(_) => bail!("the file is an image, but must hold an array"),
        })
    }
}

pub(crate) fn read(path: &Path, budget: Budget) -> Result<Contents> {
    DataFile::open(path, budget)?.read()
}
