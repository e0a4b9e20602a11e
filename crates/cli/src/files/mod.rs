//! Files of arrays and images. Those that are read are recognized by content, not by name.

mod image;
mod npy;
mod npy_header;
mod npz;
mod output;
mod safetensors;

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use ::image::ImageFormat;
use anyhow::{Result, bail};
use demitasse::Tensor;

use crate::budget::Budget;

pub(crate) use self::image::Image;
pub(crate) use output::OutputFile;

/// Enough of a file's start to tell its format.
const SIGNATURE_BYTES: u64 = 32;

pub(crate) enum Contents {
    Array(Tensor),
    Archive(Box<dyn Archive>),
    Image(Image),
}

/// Named arrays. Each is decoded on request, so that one which is not needed cannot cause an error.
pub(crate) trait Archive {
    fn names(&self) -> Vec<String>;

    /// The array that has this position among the names.
    fn read(&mut self, index: usize, budget: Budget) -> Result<Tensor>;
}

trait Source: BufRead + Seek {}

impl<T: BufRead + Seek> Source for T {}

#[derive(Clone, Copy)]
enum Format {
    Npy,
    Npz,
    Safetensors,
    Image(ImageFormat),
}

impl Format {
    fn recognize(start: &[u8]) -> Result<Self> {
        Ok(match start {
            [] => bail!("the file is empty"),
            _ if start.starts_with(npy_header::MAGIC) => Self::Npy,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Npz,
            [0x89, b'P', b'N', b'G', ..] => Self::Image(ImageFormat::Png),
            // The header's length is far below 2^32, and may begin like a JPEG or a pickle.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [0xff, 0xd8, 0xff, ..] => Self::Image(ImageFormat::Jpeg),
            [0x80, 2..=5, ..] => bail!("the file is pickled; save its array with numpy.save"),
            _ if start.starts_with(b"version https://git-lfs") => {
                bail!("the file is a Git LFS pointer; fetch its contents with `git lfs pull`")
            }
            _ => bail!("the file is not a .npy, .npz, .safetensors, PNG or JPEG file"),
        })
    }
}

pub(crate) fn read(path: &Path, budget: Budget) -> Result<Contents> {
    let (mut file, mut start) = (File::open(path)?, Vec::new());
    (&mut file).take(SIGNATURE_BYTES).read_to_end(&mut start)?;
    let format = Format::recognize(&start)?;

    let metadata = file.metadata()?;
    let (source, len): (Box<dyn Source>, u64) = if metadata.is_file() {
        file.rewind()?;
        (Box::new(BufReader::new(file)), metadata.len())
    } else {
        // A pipe has no length, and cannot go back.
        file.take(budget.room().saturating_add(1)).read_to_end(&mut start)?;
        let len = start.len() as u64;
        budget.check(len, "the file")?;
        (Box::new(Cursor::new(start)), len)
    };
    Ok(match format {
        Format::Npy => Contents::Array(npy::read(source, len, budget)?),
        Format::Npz => Contents::Archive(Box::new(npz::Npz::open(source, len)?)),
        Format::Safetensors => {
            budget.check(len, "the file")?;
            Contents::Archive(Box::new(safetensors::Safetensors::open(source)?))
        }
        Format::Image(format) => Contents::Image(Image::decode(source, format, budget)?),
    })
}

/// Makes every true element 1. NumPy takes any byte but 0 as true.
fn normalize_bools(tensor: &mut Tensor) {
    if tensor.dtype() == demitasse::DType::Bool {
        tensor.view_mut().as_bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}
