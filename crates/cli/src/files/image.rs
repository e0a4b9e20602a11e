//! PNG, JPEG, BMP, WebP, TIFF and Netpbm images.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use demitasse::Tensor;
use image::codecs::png::{PngDecoder, PngEncoder};
use image::codecs::webp::WebPDecoder;
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageBuffer, ImageDecoder, ImageEncoder, ImageFormat, ImageReader,
    Limits, Luma, Rgba,
};
use tiff::tags::{ExtraSamples, Tag};

use super::archive::BufReadSeek;
use crate::budget::Budget;

const MAX_SIDE: usize = 1 << 16;
const MAX_PIXELS: usize = 1 << 27;
/// The shares of red, green and blue in grey, by ITU-R BT.601, as in Pillow and OpenCV.
const GREY_WEIGHTS: [f64; 3] = [0.299, 0.587, 0.114];

/// An upright image.
pub(crate) struct Image {
    /// Every colour type and depth fits in this one without loss.
    pixels: ImageBuffer<Rgba<u16>, Vec<u16>>,
    has_color: bool,
}

impl Image {
    pub(super) fn decode(
        mut source: Box<dyn BufReadSeek>,
        format: ImageFormat,
        budget: Budget,
    ) -> Result<Self> {
        let damaged = "the image cannot be decoded";
        if format == ImageFormat::Jpeg {
            // The decoder would fill in whatever is missing.
            skip_jpeg(&mut source).context("it is cut off").context(damaged)?;
            source.rewind()?;
        }
        let Properties { has_several_frames, is_premultiplied } =
            Properties::read(&mut source, format).context(damaged)?;
        ensure!(
            !has_several_frames,
            "the file has several frames or pages; save each one that you mean as an image"
        );
        source.rewind()?;
        let mut decoder =
            ImageReader::with_format(source, format).into_decoder().context(damaged)?;
        let (width, height) = decoder.dimensions();
        check_size(height as usize, width as usize)?;
        ensure!(
            !matches!(decoder.color_type(), ColorType::Rgb32F | ColorType::Rgba32F),
            "the image's pixels are floats, whose scale only you know; save them as an array"
        );
        let pixels = u64::from(width) * u64::from(height);
        let bytes = 2 * decoder.total_bytes() + pixels * size_of::<Rgba<u16>>() as u64;
        budget.check(bytes, &format!("an image of {width} by {height} pixels"))?;
        // Viewers, too, show an image whose EXIF data is damaged.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).context(damaged)?;
        image.apply_orientation(orientation);
        let (has_color, mut pixels) = (image.color().has_color(), image.into_rgba16());
        if is_premultiplied {
            pixels.pixels_mut().for_each(unpremultiply);
        }
        Ok(Self { pixels, has_color })
    }

    pub(crate) fn height(&self) -> usize {
        self.pixels.height() as usize
    }

    pub(crate) fn width(&self) -> usize {
        self.pixels.width() as usize
    }

    /// 1 or 3: alpha is not counted.
    pub(crate) fn channels(&self) -> usize {
        if self.has_color { 3 } else { 1 }
    }

    pub(crate) fn is_opaque(&self) -> bool {
        self.pixels.pixels().all(|&Rgba([.., alpha])| alpha == u16::MAX)
    }

    /// The image as 1 (grey), 3 (RGB) or 4 (RGBA) planes of the given size, with values in 0..=1.
    /// With a `background`, a shade of grey in the same range, the colours are blended over it.
    pub(crate) fn planes(
        &self,
        channels: usize,
        height: usize,
        width: usize,
        background: Option<f64>,
        budget: Budget,
    ) -> Result<Vec<Vec<f32>>> {
        check_size(height, width).context("cannot resize it")?;
        // Resizing changes the height first, and holds four floats for each pixel in between.
        let floats = (channels * width + 4 * self.width()) as u64 * height as u64;
        let what = format!("resizing the image to {width} by {height} pixels");
        budget.check(floats * size_of::<f32>() as u64, &what)?;
        let plane = |channel: usize| {
            let plane = ImageBuffer::from_fn(self.pixels.width(), self.pixels.height(), |x, y| {
                let pixel = self.pixels.get_pixel(x, y).0.map(f64::from);
                let value: f64 = match channels {
                    1 => pixel.iter().zip(GREY_WEIGHTS).map(|(value, weight)| value * weight).sum(),
                    _ => pixel[channel],
                };
                let [value, alpha] = [value, pixel[3]].map(|value| value / f64::from(u16::MAX));
                Luma([
                    background.map_or(value, |shade| value * alpha + shade * (1.0 - alpha)) as f32
                ])
            });
            if (self.height(), self.width()) == (height, width) {
                return plane.into_raw();
            }
            imageops::resize(&plane, width as u32, height as u32, FilterType::Triangle).into_raw()
        };
        Ok((0..channels).map(plane).collect())
    }
}

/// What a file's header says, but `ImageDecoder` does not report.
#[derive(Default)]
struct Properties {
    /// A TIFF's pages count as frames.
    has_several_frames: bool,
    /// The colours are stored multiplied by alpha.
    is_premultiplied: bool,
}

impl Properties {
    fn read(source: &mut Box<dyn BufReadSeek>, format: ImageFormat) -> Result<Self> {
        let has_several_frames = match format {
            ImageFormat::Tiff => return Self::of_tiff(source),
            ImageFormat::Png => PngDecoder::with_limits(source, Limits::default())?.is_apng()?,
            ImageFormat::WebP => WebPDecoder::new(source)?.has_animation(),
            _ => false,
        };
        Ok(Self { has_several_frames, ..Self::default() })
    }

    fn of_tiff(source: &mut Box<dyn BufReadSeek>) -> Result<Self> {
        /// The bits of `NewSubfileType` that mark a smaller copy or a mask of another page.
        const AUXILIARY: u32 = 0b101;

        let mut decoder = tiff::decoder::Decoder::new(source)?;
        let extra = decoder.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?.unwrap_or_default();
        let is_premultiplied = extra.first() == Some(&ExtraSamples::AssociatedAlpha.to_u16());
        let mut has_several_frames = false;
        while !has_several_frames && decoder.more_images() {
            decoder.next_image()?;
            let kind = decoder.find_tag_unsigned::<u32>(Tag::NewSubfileType)?.unwrap_or(0);
            has_several_frames = kind & AUXILIARY == 0;
        }
        Ok(Self { has_several_frames, is_premultiplied })
    }
}

fn unpremultiply(Rgba([color @ .., alpha]): &mut Rgba<u16>) {
    let alpha = u32::from(*alpha);
    for value in color {
        let straight = (u32::from(*value) * u32::from(u16::MAX) + alpha / 2).checked_div(alpha);
        *value = straight.unwrap_or(0).try_into().unwrap_or(u16::MAX);
    }
}

/// Writes bytes of the shape `[height, width, channels]`.
pub(super) fn write_png(target: impl Write, pixels: &Tensor) -> Result<()> {
    let (height, width, color) = match *pixels.shape() {
        [height, width, 1] => (height, width, ColorType::L8),
        [height, width, 3] => (height, width, ColorType::Rgb8),
        [height, width, 4] => (height, width, ColorType::Rgba8),
        _ => bail!("the shape {:?} is not that of an image", pixels.shape()),
    };
    check_size(height, width)?;
    Ok(PngEncoder::new(target).write_image(
        pixels.as_bytes(),
        width as u32,
        height as u32,
        color.into(),
    )?)
}

/// Reads up to the marker that ends a JPEG. Segments are stepped over, as one may hold a thumbnail.
fn skip_jpeg(source: &mut impl BufRead) -> io::Result<()> {
    const MARKER: u8 = 0xff;
    loop {
        source.skip_until(MARKER)?;
        let mut code = [MARKER];
        while code == [MARKER] {
            source.read_exact(&mut code)?;
        }
        match code {
            [0xd9] => return Ok(()),
            // An escaped byte of data, or a marker that has no segment.
            [0x00 | 0x01 | 0xd0..=0xd8] => {}
            _ => {
                let mut len = [0; 2];
                source.read_exact(&mut len)?;
                let rest = u16::from_be_bytes(len).saturating_sub(2);
                io::copy(&mut source.take(rest.into()), &mut io::sink())?;
            }
        }
    }
}

fn check_size(height: usize, width: usize) -> Result<()> {
    let side_fits = |side| (1..=MAX_SIDE).contains(&side);
    ensure!(
        side_fits(height) && side_fits(width) && height.saturating_mul(width) <= MAX_PIXELS,
        "the image is {width} by {height} pixels, but must have from 1 to {MAX_SIDE} on a side \
         and at most {MAX_PIXELS} in all"
    );
    Ok(())
}
