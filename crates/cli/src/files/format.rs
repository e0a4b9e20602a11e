//! Telling a file's format by its first bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail};
use image::ImageFormat;

use super::npy_header;

/// Enough for the sizes that an ONNX tensor starts with.
const SIGNATURE_BYTES: u64 = 256;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

#[derive(Clone, Copy)]
pub(super) enum Format {
    Npy,
    Npz,
    Safetensors,
    Onnx,
    Image(ImageFormat),
}

impl Format {
    pub(super) fn of_file(path: &Path) -> Result<Self> {
        Self::recognize(&read_start(&mut File::open(path)?)?)
    }

    pub(super) fn recognize(start: &[u8]) -> Result<Self> {
        Ok(match start {
            [] => bail!("the file is empty"),
            _ if start.starts_with(npy_header::MAGIC) => Self::Npy,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Npz,
            [0x89, b'P', b'N', b'G', ..] => Self::Image(ImageFormat::Png),
            // The header's length is far below 2^32, and may begin like any format below.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [0xff, 0xd8, 0xff, ..] => Self::Image(ImageFormat::Jpeg),
            // Text may start with "BM" too, but has no small header size after that.
            [b'B', b'M', ..] if start.get(15..18) == Some(&[0; 3]) => Self::Image(ImageFormat::Bmp),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => {
                Self::Image(ImageFormat::WebP)
            }
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => {
                Self::Image(ImageFormat::Tiff)
            }
            _ if is_netpbm(start) => Self::Image(ImageFormat::Pnm),
            _ if is_onnx_tensor(start) => Self::Onnx,
            [0x80, 2..=5, ..] => bail!("the file is pickled; save its array with numpy.save"),
            _ if start.starts_with(LFS_POINTER) => {
                bail!("the file is a Git LFS pointer; fetch its contents with `git lfs pull`")
            }
            _ => bail!(
                "the file is not a .npy, .npz, .safetensors or ONNX tensor file, nor a PNG, JPEG, \
                 BMP, WebP, TIFF, PBM, PGM or PPM image"
            ),
        })
    }
}

pub(super) fn read_start(file: &mut File) -> io::Result<Vec<u8>> {
    let mut start = Vec::with_capacity(SIGNATURE_BYTES as usize);
    file.take(SIGNATURE_BYTES).read_to_end(&mut start)?;
    Ok(start)
}

/// Whether a regular file starts like one of arrays or an image.
pub(crate) fn is_data(path: &Path) -> io::Result<bool> {
    Ok(Format::recognize(&read_start(&mut File::open(path)?)?).is_ok())
}

/// Text may start with "P1" too, but does not go on with a width and a height.
fn is_netpbm(start: &[u8]) -> bool {
    let [b'P', b'1'..=b'6', b' ' | b'\t' | b'\r' | b'\n' | b'#', ..] = start else { return false };
    let lines = start[2..].split(|byte| b"\r\n".contains(byte));
    let words = lines
        .filter_map(|line| line.split(|&byte| byte == b'#').next())
        .flat_map(|line| line.split(u8::is_ascii_whitespace));
    let sizes = Vec::from_iter(words.filter(|word| !word.is_empty()).take(2));
    // A long comment may push them out of sight.
    (sizes.len() == 2 || start.len() as u64 == SIGNATURE_BYTES)
        && sizes.concat().iter().all(u8::is_ascii_digit)
}

/// The format has no signature. Writers put the sizes first, and then the element type.
fn is_onnx_tensor(mut start: &[u8]) -> bool {
    const SIZE: u8 = 0x08;
    const PACKED_SIZES: u8 = 0x0a;
    const ELEMENT_TYPE: u8 = 0x10;
    loop {
        let (rest, len) = match *start {
            [ELEMENT_TYPE, 1..32, ..] => return true,
            [SIZE, ref rest @ ..] => {
                (rest, rest.iter().take_while(|&&byte| byte >= 0x80).count() + 1)
            }
            [PACKED_SIZES, len, ref rest @ ..] => (rest, len.into()),
            _ => return false,
        };
        start = rest.get(len..).unwrap_or_default();
    }
}
