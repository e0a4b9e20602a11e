//! Choosing a method for a layer, and rearranging its weights for that method ahead of time.
//!
//! Packed weights are ordered by group, block of filters, run and step, and each step is one
//! [`Line`]. The layout is the same for every instruction set.

use bytemuck::{Pod, Zeroable};

use super::depthwise::{self, Lane};
use super::layer::{Coding, FilterShape, Outputs};
use super::lookup::Lookup;
use super::multiply::WordProducts;
use super::paired::Paired;
use super::{Line, PANEL, winograd};
use crate::stage::LANES;

/// How codes are shifted to start at 0, as the kernels need them to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staging {
    /// Modulo 256, like all arithmetic on staged codes.
    pub gap: u8,
    pub first: u8,
    pub pad: u8,
    pub max: u8,
    /// What was subtracted from each code.
    pub shift: i32,
}

impl Staging {
    fn new(coding: Coding) -> Option<Self> {
        let last = coding
            .first
            .checked_add(coding.gap.checked_mul(i32::try_from(coding.levels).ok()? - 1)?)?;
        let shift = coding.first.min(last).min(coding.pad);
        let staged = |code: i32| u8::try_from(code.checked_sub(shift)?).ok();
        let max = staged(coding.first.max(last).max(coding.pad))?;
        let (first, pad) = (staged(coding.first)?, staged(coding.pad)?);
        Some(Self { gap: coding.gap as u8, first, pad, max, shift })
    }
}

/// What the band holds before any method-specific expansion.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Levels(Staging),
    Floats { pad: f32 },
}

/// The family of inner loop that runs a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Table lookup, for 1- and 2-bit weights.
    Lookup,
    /// Integer multiplication.
    Integer,
    /// One filter for each channel.
    Depthwise,
    /// Float multiplication.
    Float,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Packing {
    Lookup(Lookup),
    Bytes,
    Words,
    Floats,
    DepthwiseWords,
    DepthwiseFloats,
}

impl Packing {
    /// How many channels one step consumes.
    fn step_channels(self) -> usize {
        match self {
            Self::Lookup(lookup) => lookup.weights_per_index,
            Self::Bytes => 4,
            Self::Words => 2,
            Self::Floats | Self::DepthwiseWords | Self::DepthwiseFloats => 1,
        }
    }
}

/// A layer's weights, ready for [`Convolution`](super::Convolution).
#[derive(Clone)]
pub struct Filters {
    pub(super) shape: FilterShape,
    pub(super) packing: Packing,
    /// Whether a line holds two of the packing's steps, which then count as one.
    pub(super) is_paired: bool,
    pub(super) source: Source,
    /// How many steps the narrowest sums can take before they must be widened.
    pub(super) burst: usize,
    /// How many steps the widened sums can take before they must be stored.
    pub(super) pass: usize,
    pub(super) lines: Vec<Line>,
    /// For each filter, what the shift of the codes takes from its sum, with spare values at the end.
    pub(super) offsets: Vec<i32>,
    /// For Winograd's method, the weights that take the place of `lines`.
    pub(super) at_points: Option<Box<Filters>>,
}

impl Filters {
    /// Packs float weights, for a float input that is padded with `pad`. `weight(filter, index)`
    /// gives the weights, with a filter's in the order height, width, channel.
    pub fn from_floats(shape: FilterShape, pad: f32, weight: impl Fn(usize, usize) -> f32) -> Self {
        let packing = if shape.is_depthwise() { Packing::DepthwiseFloats } else { Packing::Floats };
        let mut filters = Self::unpacked(shape, packing, Source::Floats { pad });
        filters.lines = match packing {
            Packing::DepthwiseFloats => depthwise::pack(shape, weight),
            _ => filters.pack::<f32, 1>(
                |filter, [index]| index.map_or(0.0, |index| weight(filter, index)),
                |lane| lane,
            ),
        };
        filters
    }

    /// Packs whole-number weights, `[filters, height, width, channels]`, for an input of levels.
    /// Sums are exact. `None` if the input's codes span more than a byte, or a sum could overflow.
    pub fn from_codes(
        shape: FilterShape,
        codes: &[i8],
        input: Coding,
        outputs: Outputs,
    ) -> Option<Self> {
        /// With shorter passes, storing the sums costs more than multiplying bytes saves.
        const MIN_BYTE_PASS: usize = 8;
        /// Fewer weights stay in the second-level cache, where unpacking pairs would save nothing.
        const MIN_BYTES_TO_PAIR: usize = 256 << 10;

        let len = shape.filter_len();
        assert_eq!(codes.len(), shape.filters * len);
        let staging = Staging::new(input)?;
        let largest = usize::from(codes.iter().map(|code| code.unsigned_abs()).max().unwrap_or(0));
        let reach = usize::from(staging.max) + staging.shift.unsigned_abs() as usize;
        let bound = i32::try_from(len.checked_mul(largest * reach)?).ok()?;
        let byte_pass = i16::MAX as usize / (2 * largest * usize::from(staging.max)).max(1);
        let code = |filter: usize, index: Option<usize>| {
            index.map_or(0, |index| codes[filter * len + index])
        };
        let unpacked = |packing| Self::unpacked(shape, packing, Source::Levels(staging));

        if shape.is_depthwise() && bound.max(reach as i32) <= i16::MAX.into() {
            let lines =
                depthwise::pack(shape, |filter, index| i16::from(codes[filter * len + index]));
            return Some(Self { lines, ..unpacked(Packing::DepthwiseWords) });
        }
        if shape.is_depthwise() && bound <= 1 << f32::MANTISSA_DIGITS {
            let lines =
                depthwise::pack(shape, |filter, index| f32::from(codes[filter * len + index]));
            return Some(Self { lines, ..unpacked(Packing::DepthwiseFloats) });
        }
        if let Some((shape, codes)) = merge_narrow_groups(shape, codes) {
            return Self::from_codes(shape, &codes, input, outputs);
        }
        // Tables pay for themselves only if enough filters share them.
        let shares_tables = shape.groups == 1 || shape.filters / shape.groups > LANES;
        let mut filters;
        if let Some((lookup, largest_entry)) =
            Lookup::new(codes, staging.max).filter(|_| shares_tables)
        {
            filters = unpacked(Packing::Lookup(lookup));
            (filters.burst, filters.pass) =
                (usize::from(u8::MAX) / largest_entry, i16::MAX as usize / largest_entry);
            let digits = lookup.digits();
            let digit = |filter, index: Option<usize>| {
                index.map_or(0, |_| digits[usize::from(code(filter, index) as u8)])
            };
            filters.lines = match lookup.weights_per_index {
                4 => filters.pack::<u8, 4>(
                    |filter, at| (0..4).map(|i| digit(filter, at[i]) << i).sum(),
                    Lookup::lane,
                ),
                _ => filters.pack::<u8, 2>(
                    |filter, [a, b]| digit(filter, a) | digit(filter, b) << 2,
                    Lookup::lane,
                ),
            };
        } else if byte_pass >= MIN_BYTE_PASS {
            filters = Self { pass: byte_pass, ..unpacked(Packing::Bytes) };
            filters.lines =
                filters.pack::<_, 4>(|filter, at| at.map(|index| code(filter, index)), |lane| lane);
        } else if let Outputs::ManyRows { stride } = outputs
            && let Some(at_points) = winograd::shape_at_points(shape, stride, bound)
        {
            let mut at_points = Self::unpacked(at_points, Packing::Words, Source::Levels(staging));
            let weight = |filter, index| winograd::weight(shape, stride, codes, filter, index);
            at_points.lines = at_points.pack::<_, 2>(
                |filter, at| at.map(|index| index.map_or(0, |index| weight(filter, index))),
                |lane| lane,
            );
            filters = Self { at_points: Some(at_points.into()), ..unpacked(Packing::Words) };
        } else {
            filters = unpacked(Packing::Words);
            filters.lines = filters.pack::<_, 2>(
                |filter, at| at.map(|index| i16::from(code(filter, index))),
                |lane| lane,
            );
        }
        for (filter, offset) in filters.offsets[..shape.filters].iter_mut().enumerate() {
            *offset = staging.shift
                * codes[filter * len..][..len].iter().map(|&code| i32::from(code)).sum::<i32>();
        }
        let is_large = size_of_val(&filters.lines[..]) >= MIN_BYTES_TO_PAIR;
        Some(if outputs == Outputs::OnePixel && is_large { filters.paired() } else { filters })
    }

    /// These weights with two steps in each line, if there is room.
    pub(super) fn paired(self) -> Self {
        let lines = match self.packing {
            _ if !self.run_steps().is_multiple_of(2) => return self,
            Packing::Lookup(_) => Paired::<Lookup>::pack(&self.lines),
            Packing::Words => Paired::<WordProducts>::pack(&self.lines),
            _ => return self,
        };
        Self { is_paired: true, burst: self.burst / 2, pass: self.pass / 2, lines, ..self }
    }

    /// The shape of the weights, after any groups have been joined.
    pub fn shape(&self) -> FilterShape {
        self.shape
    }

    /// The inner loop that will run them.
    pub fn method(&self) -> Method {
        match self.packing {
            Packing::Lookup(_) => Method::Lookup,
            Packing::Bytes | Packing::Words => Method::Integer,
            Packing::Floats => Method::Float,
            Packing::DepthwiseWords | Packing::DepthwiseFloats => Method::Depthwise,
        }
    }

    /// The bytes that one input pixel takes once it is staged.
    pub fn staged_pixel_bytes(&self) -> usize {
        let channels = self.staged_channels();
        match self.packing {
            Packing::Lookup(lookup) => channels / lookup.weights_per_index * Lookup::TABLE_BYTES,
            Packing::Bytes => channels,
            Packing::Words | Packing::DepthwiseWords => channels * size_of::<i16>(),
            Packing::Floats | Packing::DepthwiseFloats => channels * size_of::<f32>(),
        }
    }

    /// Roughly how long one output pixel takes, in nanoseconds.
    pub fn pixel_nanos(&self) -> usize {
        let steps =
            self.at_points.as_ref().map_or(self.lines.len(), |at| at.lines.len() / winograd::ROWS);
        (3 * steps + 2 * self.shape.filters).div_ceil(6)
    }

    fn unpacked(shape: FilterShape, packing: Packing, source: Source) -> Self {
        let offsets = vec![0; shape.filters + PANEL];
        Self {
            shape,
            packing,
            is_paired: false,
            source,
            burst: usize::MAX,
            pass: usize::MAX,
            lines: Vec::new(),
            offsets,
            at_points: None,
        }
    }

    /// The shape as the band sees it. Depthwise layers stage all of their groups at once.
    pub(super) fn staged_shape(&self) -> FilterShape {
        match self.method() {
            Method::Depthwise => {
                FilterShape { channels: self.shape.groups, groups: 1, ..self.shape }
            }
            _ => self.shape,
        }
    }

    /// The channels of a staged pixel, with any zeros that round their number up.
    pub(super) fn staged_channels(&self) -> usize {
        self.staged_shape().channels.next_multiple_of(match self.packing {
            Packing::Lookup(lookup) => lookup.weights_per_index,
            Packing::DepthwiseWords => i16::COUNT,
            Packing::DepthwiseFloats => f32::COUNT,
            // A step may straddle pixels, so that an image's three colours waste nothing.
            Packing::Bytes | Packing::Words | Packing::Floats => 1,
        })
    }

    /// The staged bytes that one step reads for a pixel.
    pub(super) fn step_bytes(&self) -> usize {
        let bytes = if let Packing::Lookup(_) = self.packing { Lookup::TABLE_BYTES } else { 4 };
        bytes << u8::from(self.is_paired)
    }

    /// The channels that one step consumes.
    pub(super) fn step_channels(&self) -> usize {
        self.packing.step_channels() << u8::from(self.is_paired)
    }

    /// The steps in a run. The last may reach past the run, with weights of zero.
    pub(super) fn run_steps(&self) -> usize {
        (self.shape.taps_in_run() * self.staged_channels()).div_ceil(self.step_channels())
    }

    /// Lays out the lines. `weights(filter, indices)` gives a filter's part of a step that consumes
    /// the weights at `indices`, and `lane` gives the place of a block's filter in a line.
    fn pack<T: Pod, const N: usize>(
        &self,
        weights: impl Fn(usize, [Option<usize>; N]) -> T,
        lane: impl Fn(usize) -> usize,
    ) -> Vec<Line> {
        let FilterShape { filters, kernel, channels, groups, .. } = self.shape;
        let (taps, staged, run_steps) =
            (self.shape.taps_in_run(), self.staged_channels(), self.run_steps());
        let index = |run: usize, at: usize| {
            let (tap, channel) = (at / staged, at % staged);
            (tap < taps && channel < channels).then_some((run * taps + tap) * channels + channel)
        };
        let steps = (0..kernel[0] * kernel[1] / taps)
            .flat_map(|run| (0..run_steps).map(move |step| (run, step)));
        let steps: Vec<[Option<usize>; N]> =
            steps.map(|(run, step)| std::array::from_fn(|i| index(run, step * N + i))).collect();

        let (block, group_filters) = (size_of::<Line>() / size_of::<T>(), filters / groups);
        let blocks = group_filters.div_ceil(block);
        let mut lines = vec![Line::zeroed(); groups * blocks * steps.len()];
        for (number, lines) in lines.chunks_mut(steps.len().max(1)).enumerate() {
            let (group, first) = (number / blocks, number % blocks * block);
            for (line, &indices) in lines.iter_mut().zip(&steps) {
                let slots: &mut [T] = bytemuck::cast_slice_mut(&mut line.0);
                for filter in 0..block.min(group_filters - first) {
                    slots[lane(filter)] = weights(group * group_filters + first + filter, indices);
                }
            }
        }
        lines
    }
}

/// Joins neighbouring groups whose filters would leave most of a vector empty. A filter gets
/// weights of zero for the channels that it gains.
fn merge_narrow_groups(shape: FilterShape, codes: &[i8]) -> Option<(FilterShape, Vec<i8>)> {
    let FilterShape { channels, groups, .. } = shape;
    let group_filters = shape.filters / groups;
    let joined = (2..=LANES.checked_div(group_filters)?)
        .rfind(|&joined| groups.is_multiple_of(joined) && channels > 0)?;
    let mut merged = vec![0; codes.len() * joined];
    for (tap, (from, to)) in
        codes.chunks(channels).zip(merged.chunks_mut(channels * joined)).enumerate()
    {
        let group = tap / (shape.kernel[0] * shape.kernel[1] * group_filters);
        to[group % joined * channels..][..channels].copy_from_slice(from);
    }
    Some((FilterShape { channels: channels * joined, groups: groups / joined, ..shape }, merged))
}

impl std::fmt::Debug for Filters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} for {:?}", self.shape, self.packing)
    }
}
