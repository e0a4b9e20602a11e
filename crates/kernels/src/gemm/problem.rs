//! What is known about a layer before its weights are packed.

use super::byte_values::ByteValues;
use crate::axis::Axis;
use crate::quant::{MAX_SPAN, QuantMatrix, UNIT};

/// What a kernel is chosen for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub shape: FilterShape,
    pub operands: Operands,
    /// Whether there is one output pixel, so that each weight is used once.
    pub is_one_row: bool,
}

impl Problem {
    /// That of rounding floats with a scale for each `span`, to multiply them by `matrix`. `None` if some
    /// span would lie in two taps, or in two blocks that are not under one outer scale, or if the matrix's
    /// values are not bytes.
    pub(crate) fn rounded(shape: FilterShape, matrix: &QuantMatrix, span: usize) -> Option<Self> {
        assert!(span.is_power_of_two() && (UNIT / 2..=MAX_SPAN).contains(&span));
        let (values, block) = (ByteValues::new(matrix)?, matrix.scheme().block);
        let is_even = |len: usize| len.is_multiple_of(span);
        let blocks = if matrix.blocks() == 1 || is_even(block) { 1 } else { span / block };
        let has_whole_steps = match blocks {
            1 if is_even(block) || matrix.blocks() == 1 => {
                shape.taps() == 1 && span <= UNIT || is_even(shape.channels)
            }
            2.. => values.sums_in_integers(matrix, span) && is_even(shape.channels),
            _ => false,
        };
        let operands = Operands::Rounded { values, span, blocks };
        has_whole_steps.then_some(Self { shape, operands, is_one_row: false })
    }

    /// Roughly how many pixels of the input are packed for each one of the output.
    pub(crate) fn input_pixels(&self) -> f32 {
        let FilterShape { kernel, stride, .. } = self.shape;
        let new = |axis: usize| match self.is_one_row {
            true => kernel[axis],
            false => kernel[axis].min(stride[axis]),
        };
        new(0) as f32 * new(1) as f32
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operands {
    Floats,
    /// Levels against whole numbers of up to 9 bits. Every sum fits 32 bits.
    Levels(Coding, WeightRange),
    /// Levels against signed bytes, with a scale for each block of so many channels. Sums are floats.
    Blocks(Coding, WeightRange, usize),
    /// Floats that are rounded to bytes, `span` at a time, against weights that stay as codes. Sums are floats.
    Rounded {
        values: ByteValues,
        span: usize,
        /// How many of the weights' blocks a span meets.
        blocks: usize,
    },
    /// 16-bit integers on both sides, with sums modulo 2³². The caller packs the input.
    Words,
}

impl Operands {
    /// Those of [`Self::Levels`], if every weight fits a signed byte.
    pub(crate) fn bytes(self) -> Option<(Coding, WeightRange)> {
        match self {
            Self::Levels(input, weights) if weights.fits_bytes => Some((input, weights)),
            _ => None,
        }
    }
}

/// The values that a layer's whole-number weights take.
#[derive(Clone, Copy, Debug)]
pub struct WeightRange {
    /// The largest magnitude.
    pub(crate) largest: usize,
    pub(crate) fits_bytes: bool,
    /// Present if the weights fit four evenly spaced values.
    pub(crate) digits: Option<Digits>,
    pub(crate) typical: Typical,
    /// `largest` and `typical` at Winograd's points, if the layer has such and its weights fit bytes there.
    pub(crate) at_points: Option<(usize, Typical)>,
}

/// What most of a layer's weights are like. It decides only costs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Typical {
    /// The mean magnitude in one of the filters with the largest weights.
    pub magnitude: f32,
    /// The share of neighbouring pairs that leave a [remainder](super::remainders).
    pub large_pairs: f32,
}

/// Whether the two weights' products with unsigned bytes could pass 16 bits.
pub(crate) fn is_large_pair([a, b]: [i16; 2]) -> bool {
    (a + b).abs() > i16::MAX / i16::from(u8::MAX)
}

/// Low-bit weights as digits from 0 to `top`: `weight = least + gap * digit`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Digits {
    pub least: i32,
    pub gap: i32,
    pub top: usize,
}

impl WeightRange {
    /// Takes each value that occurs. Until it is [measured](Self::measured), all count as the largest.
    pub fn of(values: &[i16]) -> Self {
        let least = i32::from(values.iter().copied().min().unwrap_or(0));
        let most = i32::from(values.iter().copied().max().unwrap_or(0));
        let span = (most - least).max(1);
        let fits_bytes = i8::try_from(least).and(i8::try_from(most)).is_ok();
        let fits = |&top: &i32| {
            let is_allowed = |&value: &i16| (i32::from(value) - least) % (span / top) == 0;
            fits_bytes && span % top == 0 && values.iter().all(is_allowed)
        };
        let digits =
            (1..=3).find(fits).map(|top| Digits { least, gap: span / top, top: top as usize });
        let largest = most.max(-least) as usize;
        let large_pairs = is_large_pair([largest as i16; 2]).into();
        let typical = Typical { magnitude: largest as f32, large_pairs };
        Self { largest, fits_bytes, digits, typical, at_points: None }
    }

    pub(crate) fn at_points(self) -> Option<Self> {
        let (largest, typical) = self.at_points?;
        Some(Self { largest, fits_bytes: true, digits: None, typical, at_points: None })
    }

    /// The range of these weights once each filter has been moved to fit signed bytes.
    pub(crate) fn centred(self) -> Self {
        Self { largest: 128, fits_bytes: true, digits: None, ..self }
    }

    /// The range of these weights and some zeros.
    pub(crate) fn with_zero(self) -> Self {
        let Some(Digits { least, gap, top }) = self.digits else { return self };
        let values = (0..=top as i32).map(|digit| (least + gap * digit) as i16);
        Self { digits: Self::of(&Vec::from_iter(values.chain([0]))).digits, ..self }
    }
}

impl Digits {
    /// How many bits a digit has.
    pub(crate) fn bits(self) -> usize {
        if self.top == 1 { 1 } else { 2 }
    }

    /// The digit of each weight, indexed by the weight's low byte.
    pub(crate) fn table(self) -> [u8; 256] {
        std::array::from_fn(|byte| ((i32::from(byte as i8) - self.least) / self.gap) as u8)
    }
}

/// The shape of a layer's weights, which are `[filters, height, width, channels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterShape {
    /// How many filters there are, in all groups together.
    pub filters: usize,
    /// The kernel's height and width.
    pub kernel: [usize; 2],
    /// How many channels one filter reads.
    pub channels: usize,
    /// Into how many groups the channels and the filters are split.
    pub groups: usize,
    /// The distance between windows, down and across.
    pub stride: [usize; 2],
    /// Whether the taps of a kernel row are apart.
    pub is_dilated: bool,
}

impl FilterShape {
    /// The shape of a dense layer.
    pub fn dense(filters: usize, channels: usize) -> Self {
        Self { filters, kernel: [1, 1], channels, groups: 1, stride: [1, 1], is_dilated: false }
    }

    /// How many weights one filter has.
    pub fn filter_len(&self) -> usize {
        self.kernel[0] * self.kernel[1] * self.channels
    }

    pub(crate) fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    pub(crate) fn is_depthwise(&self) -> bool {
        self.channels == 1 && self.groups > 1 && self.filters == self.groups
    }
}

/// The whole numbers that a layer's input stands for: level `l` is `first + l * gap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    /// How many levels there are.
    pub levels: usize,
    /// The code of level 0.
    pub first: i32,
    /// The distance between codes: 2 for bipolar values, and negative if they fall.
    pub gap: i32,
    /// The code outside the image. It need not be a level's: bipolar values are padded with 0.
    pub pad: i32,
}

/// What is known about a layer's outputs when its weights are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    /// Nothing that helps.
    Any,
    /// There is one pixel, as when a dense layer is given one row.
    OnePixel,
    /// An image has this height and this width, from windows without dilation.
    Image([usize; 2]),
}

impl Outputs {
    /// For an output of so many `pixels` in all, whose images have these axes.
    pub fn of(pixels: usize, [height, width]: [Axis; 2]) -> Self {
        match pixels {
            1 => Self::OnePixel,
            _ if height.dilation == 1 => Self::Image([height.output, width.output]),
            _ => Self::Any,
        }
    }
}
