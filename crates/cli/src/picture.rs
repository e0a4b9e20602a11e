//! Turning an output back into an image's pixels.

use anyhow::{Result, bail, ensure};
use demitasse::{DType, Tensor};

use crate::arguments::Normalization;
use crate::inputs::image::per_channel;
use crate::numbers::{Number, numbers};

/// A model may overshoot black or white a little. If over this share of the values overshoot by over
/// this share of the range, the output is on another scale.
const OVERSHOOT: f64 = 0.1;

/// The output as bytes of the shape `[height, width, channels]`. Floats are taken to be on the
/// scale of the input, so its normalization is undone.
pub(crate) fn pixels(
    output: &Tensor,
    normalization: &Normalization,
    notes: &mut Vec<String>,
) -> Result<Tensor> {
    let dtype = output.dtype();
    ensure!(
        dtype.is_float() || matches!(dtype, DType::U8 | DType::Bool),
        "it is {dtype}, but a picture needs floats, uint8 or bool; save it as .npy"
    );
    let (channels, height, width, is_planar) = match *output.shape() {
        [1, c @ (1 | 3), h, w] | [c @ (1 | 3), h, w] => (c, h, w, true),
        [1, h, w, c @ (1 | 3 | 4)] | [h, w, c @ (1 | 3 | 4)] => (c, h, w, false),
        [1, 4, h, w] | [4, h, w] => (4, h, w, true),
        [h, w] if h > 1 => (1, h, w, true),
        ref shape => bail!(
            "its shape is {shape:?}, but a picture is one image with 1, 3 or 4 channels; save it as .npy"
        ),
    };
    let mean = per_channel("--mean", &normalization.mean, 0.0, channels)?;
    let std = per_channel("--std", &normalization.std, 1.0, channels)?;

    let (area, mut clipped, mut far_out) = (height * width, 0, 0);
    let mut bytes = vec![0u8; output.len()];
    for (index, number) in numbers(output).enumerate() {
        let (channel, pixel) = match is_planar {
            true => (index / area, index % area),
            false => (index % channels, index / channels),
        };
        let level = match number {
            Number::Bool(value) => 255.0 * f64::from(value),
            Number::Integer(value) => value as f64,
            Number::Float(value) => {
                (255.0 * (value * f64::from(std[channel]) + f64::from(mean[channel]))).round()
            }
        };
        ensure!(
            !level.is_nan(),
            "element {index} is NaN, which no pixel can show; save it as .npy"
        );
        clipped += usize::from(!(0.0..=255.0).contains(&level));
        far_out += usize::from(!(-OVERSHOOT..=1.0 + OVERSHOOT).contains(&(level / 255.0)));
        bytes[pixel * channels + channel] = level as u8;
    }
    ensure!(
        far_out as f64 <= OVERSHOOT * bytes.len() as f64,
        "{far_out} of its {} values lie far beyond black or white, so it is not on the input's \
         scale; save it as .npy",
        bytes.len()
    );
    if clipped > 0 {
        notes.push(format!(
            "clipped {clipped} of the picture's {} values, which lay beyond black or white",
            bytes.len()
        ));
    }
    Ok(Tensor::new(&[height, width, channels], bytes)?)
}
