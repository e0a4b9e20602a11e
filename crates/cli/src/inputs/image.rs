//! Turning an image into the tensor that a model's input takes.

use anyhow::{Context, Result, bail, ensure};
use demitasse::{DType, Port, Tensor};

use super::stand_in::placeholder;
use crate::arguments::{Background, InputFiles, Normalization};
use crate::budget::Budget;
use crate::files::Image;
use crate::numbers::{self, Number};
use crate::remarks::note_once;

pub(crate) fn fit(
    image: &Image,
    port: &Port,
    arguments: &InputFiles,
    budget: Budget,
    notes: &mut Vec<String>,
) -> Result<Tensor> {
    let dtype = element_type(port);
    ensure!(
        dtype.is_float() || dtype == DType::U8,
        "an image needs an input of floats or of uint8, but the model takes {port}"
    );
    ensure!(
        dtype.is_float() || !arguments.normalizes(),
        "--mean and --std do not apply: the model takes raw pixels, as {port}"
    );
    let (resize, crop) = (arguments.normalization.resize, arguments.normalization.crop);
    let size = [image.height(), image.width()];
    let scaled = resize.map_or(size, |side| with_shorter_side(size, side.get()));
    let cropped = crop.map_or(scaled, |side| [side.get(); 2]);
    let own = [image.channels(), cropped[0], cropped[1]];
    let hinted: Option<Vec<_>> =
        placeholder(port).map(|like| like.shape().iter().copied().map(Some).collect());
    let layout = Layout::choose(port.shape().or(hinted.as_deref()), own)
        .with_context(|| format!("the model takes {port}, which is not the shape of an image"))?;
    let [channels, height, width] = layout.size;
    ensure!(
        crop.is_none() || cropped == [height, width],
        "--crop is {}, but the model takes {port}",
        cropped[0]
    );
    let [full_height, full_width] = if arguments.crops() { scaled } else { [height, width] };
    ensure!(
        full_height >= height && full_width >= width,
        "the image is {full_width} by {full_height} pixels before it is cropped, but must cover \
         {width} by {height}; give a larger --resize"
    );
    let (top, left) = (margin(full_height, height), margin(full_width, width));
    let mean = per_channel("--mean", &arguments.normalization.mean, 0.0, channels)?;
    let std = per_channel("--std", &arguments.normalization.std, 1.0, channels)?;
    // Rounding a scaled side to whole pixels is no stretch.
    if size[0].saturating_mul(width).abs_diff(size[1].saturating_mul(height))
        >= size[0].max(size[1])
        && !arguments.crops()
    {
        let note = format!(
            "stretched images to {width} by {height} pixels, which changed their proportions; \
             --resize scales and crops them instead"
        );
        note_once(notes, note);
    }
    let background = match arguments.normalization.background {
        _ if channels == 4 => None,
        Some(Background::White) => Some(1.0),
        Some(Background::Black) => Some(0.0),
        None if !image.is_opaque() => bail!(
            "the image has transparent pixels, but the model takes {port}, which has no alpha; \
             give --background white or black, or none to use the colours that are stored under them"
        ),
        None | Some(Background::None) => None,
    };

    let planes = image.planes(channels, full_height, full_width, background, budget)?;
    budget.check_tensor(dtype, &layout.shape)?;
    let pixels = height * width;
    let values = (0..channels * pixels).map(|index| {
        let (channel, pixel) = match layout.channels_last {
            true => (index % channels, index / channels),
            false => (index / pixels, index % pixels),
        };
        let value = planes[channel][(top + pixel / width) * full_width + left + pixel % width];
        match dtype {
            DType::U8 => Number::Integer((value * 255.0).round() as i128),
            _ => Number::Float(((value - mean[channel]) / std[channel]).into()),
        }
    });
    numbers::collect(dtype, &layout.shape, values)
}

/// What [`fit`] does to the images for this input, in words.
pub(crate) fn describe(port: &Port, arguments: &InputFiles) -> String {
    let Normalization { resize, crop, mean, std, background, .. } = &arguments.normalization;
    let size = match (resize, crop) {
        (Some(side), None) => format!("shorter side scaled to {side}, centre cropped to fit"),
        (Some(side), Some(crop)) => {
            format!("shorter side scaled to {side}, centre cropped to {crop}")
        }
        (None, Some(crop)) => format!("centre cropped to {crop}"),
        (None, None) => "whole image scaled to fit (no --resize)".into(),
    };
    let list = |values: &[f32], default: &str| match values {
        [] => default.into(),
        _ => Vec::from_iter(values.iter().map(f32::to_string)).join(","),
    };
    let values = match element_type(port) {
        DType::U8 => "pixels from 0 to 255".into(),
        _ => format!("pixels from 0 to 1, --mean {} --std {}", list(mean, "0"), list(std, "1")),
    };
    let background = match background {
        Some(Background::White) => "on white; ",
        Some(Background::Black) => "on black; ",
        Some(Background::None) => "alpha dropped; ",
        None => "",
    };
    format!("{background}{size}; {values}; as {port}")
}

fn element_type(port: &Port) -> DType {
    port.dtype().or(placeholder(port).map(Tensor::dtype)).unwrap_or(DType::F32)
}

/// The longer side is rounded down, as torchvision does.
fn with_shorter_side(size: [usize; 2], side: usize) -> [usize; 2] {
    size.map(|own| own.saturating_mul(side) / size[0].min(size[1]))
}

/// Where a centred crop starts. Half a pixel is rounded to even, as torchvision does.
fn margin(whole: usize, part: usize) -> usize {
    ((whole - part) as f64 / 2.0).round_ties_even() as usize
}

pub(crate) fn per_channel(
    flag: &str,
    values: &[f32],
    default: f32,
    channels: usize,
) -> Result<Vec<f32>> {
    match *values {
        [] => Ok(vec![default; channels]),
        [value] => Ok(vec![value; channels]),
        _ if values.len() == channels => Ok(values.to_vec()),
        _ => bail!(
            "{flag} has {} values, but must have one, or one for each of the image's channels \
             ({channels})",
            values.len()
        ),
    }
}

/// How one image is arranged in a tensor.
struct Layout {
    /// Channels, height and width.
    size: [usize; 3],
    channels_last: bool,
    shape: Vec<usize>,
}

impl Layout {
    /// Reads a declared shape as that of an image. Open sizes are taken from `own`.
    fn choose(declared: Option<&[Option<usize>]>, own: [usize; 3]) -> Option<Self> {
        let [own_channels, own_height, own_width] = own;
        let planar = |c: Option<usize>, h: Option<usize>, w: Option<usize>| {
            let size = [c.unwrap_or(own_channels), h.unwrap_or(own_height), w.unwrap_or(own_width)];
            Self { size, channels_last: false, shape: size.to_vec() }
        };
        let interleaved = |h, w, c| {
            let mut layout = Self { channels_last: true, ..planar(c, h, w) };
            layout.shape.rotate_left(1);
            layout
        };
        let grey = |h, w| {
            let mut layout = planar(Some(1), h, w);
            layout.shape.remove(0);
            layout
        };
        Some(match *declared.unwrap_or(&[None; 4]) {
            [_, c @ Some(1 | 3), h, w] => planar(c, h, w).batched(),
            [_, h, w, c @ Some(1 | 3)] => interleaved(h, w, c).batched(),
            [_, c @ Some(4), h, w] => planar(c, h, w).batched(),
            [_, h, w, c @ Some(4)] => interleaved(h, w, c).batched(),
            [_, None, h, w] => planar(None, h, w).batched(),
            [c @ Some(3), h, w] => planar(c, h, w),
            [h, w, c @ Some(1 | 3)] => interleaved(h, w, c),
            [None | Some(1), h, w] => grey(h, w).batched(),
            [h @ Some(_), w] if h == w || (h, w) == (Some(own_height), Some(own_width)) => {
                grey(h, w)
            }
            [_, Some(len)] => Self::flat(len, own)?.batched(),
            [Some(len)] => Self::flat(len, own)?,
            _ => return None,
        })
    }

    /// Planes in a row: of the image's own size if that gives `len` values, and otherwise square.
    fn flat(len: usize, [_, height, width]: [usize; 3]) -> Option<Self> {
        let square =
            |channels: usize| [channels, (len / channels).isqrt(), (len / channels).isqrt()];
        let sizes = [[1, height, width], [3, height, width], square(1), square(3)];
        let size = sizes.into_iter().find(|size| size.iter().product::<usize>() == len)?;
        Some(Self { size, channels_last: false, shape: vec![len] })
    }

    fn batched(mut self) -> Self {
        self.shape.insert(0, 1);
        self
    }
}
