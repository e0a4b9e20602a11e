//! The sliding window that convolutions and pools share.

use demitasse_kernels::Axis;

use crate::error::{Result, bail, ensure};
use crate::tensor::Shape;

/// Keeps every sum and product of a window's numbers far from overflow.
const MAX_SETTING: usize = 1 << 24;

/// How a window moves. An empty list means the default for every axis.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub strides: Shape,
    pub dilations: Shape,
    pub padding: Padding,
    /// Whether a last window that runs past the padding counts, provided that it starts before the input's end.
    pub rounds_up: bool,
    /// Whether a setting that repeats one number for two axes also serves a 1-D image.
    pub serves_1d: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Padding {
    /// The padding before each axis, and then the padding after each.
    Explicit(Shape),
    /// Enough for `ceil(input / stride)` positions, split evenly but for an odd element.
    Same { odd_goes_first: bool },
    /// Caffe's rule, for pads listed as in `Explicit`. Both ends of an axis get its leading pad, and
    /// the far end gets a stride more if the windows leave some of that over. But if the axis is
    /// padded, that last window must start before the input's end.
    RoundingUp(Shape),
}

impl Padding {
    /// The pads that were given as numbers, if any were.
    pub(crate) fn stated(&self) -> &[usize] {
        match self {
            Self::Explicit(pads) | Self::RoundingUp(pads) => pads,
            Self::Same { .. } => &[],
        }
    }
}

impl Default for Padding {
    fn default() -> Self {
        Self::Explicit(Shape::new())
    }
}

impl Window {
    /// Whether a window may reach outside some image.
    pub(crate) fn may_pad(&self) -> bool {
        !matches!(&self.padding, Padding::Explicit(pads) if pads.iter().all(|&pad| pad == 0))
    }

    /// A `setting` as it applies to the channels-last `image`, which needs `count` numbers if it is 1-D.
    pub(crate) fn fit<'a>(
        &self,
        setting: &'a [usize],
        image: &[usize],
        count: usize,
    ) -> &'a [usize] {
        let repeats = setting.len() == 2 * count && setting.iter().all(|&it| it == setting[0]);
        if self.serves_1d && image.len() == 3 && repeats { &setting[..count] } else { setting }
    }

    /// Places a `kernel` on the spatial axes of the channels-last `image`, as a height and a width.
    /// A 1-D image is one row.
    pub(crate) fn place(&self, image: &[usize], kernel: &[usize]) -> Result<[Axis; 2]> {
        self.place_up_to(image, kernel)
    }

    /// Like [`Self::place`], for an image of up to `N` dimensions.
    pub(crate) fn place_up_to<const N: usize>(
        &self,
        image: &[usize],
        kernel: &[usize],
    ) -> Result<[Axis; N]> {
        let [_, spatial @ .., _] = image else {
            bail!(Value, "the image has shape {image:?}, but needs a batch and channels");
        };
        let rank = spatial.len();
        ensure!(kernel.len() == rank, Value, "the kernel is {kernel:?}, but the image is {rank}-D");
        ensure!(
            (1..=N).contains(&rank),
            Value,
            "the image is {rank}-D, but this window slides over at least 1 axis and at most {N}"
        );
        let kernel = settings("kernel", kernel, rank, 1)?;
        let strides = settings("strides", self.fit(&self.strides, image, 1), rank, 1)?;
        let dilations = settings("dilations", self.fit(&self.dilations, image, 1), rank, 1)?;

        let mut axes = [Axis::pointwise(1); N];
        for (index, axis) in axes[N - rank..].iter_mut().enumerate() {
            let (input, kernel, stride, dilation) =
                (spatial[index], kernel[index], strides[index], dilations[index]);
            let extent = (kernel - 1) * dilation + 1;
            let (pad_before, pad_after) = match &self.padding {
                Padding::Explicit(pads) => {
                    let pads = settings("pads", self.fit(pads, image, 2), 2 * rank, 0)?;
                    (pads[index], pads[rank + index])
                }
                Padding::RoundingUp(pads) => {
                    let pad = settings("pads", self.fit(pads, image, 2), 2 * rank, 0)?[index];
                    let gains_window = match (input + 2 * pad).checked_sub(extent) {
                        Some(room) => {
                            room % stride != 0
                                && (pad == 0 || room.next_multiple_of(stride) < pad + input)
                        }
                        None => extent < input + 2 * pad + stride,
                    };
                    (pad, pad + if gains_window { stride } else { 0 })
                }
                &Padding::Same { odd_goes_first } => {
                    let total =
                        (input.saturating_sub(1) / stride * stride + extent).saturating_sub(input);
                    let before = (total + usize::from(odd_goes_first)) / 2;
                    (before, total - before)
                }
            };
            let padded = pad_before + input + pad_after;
            let overhang = if self.rounds_up { stride - 1 } else { 0 };
            let Some(room) = (padded + overhang).checked_sub(extent) else {
                bail!(
                    Value,
                    "the kernel spans {extent} along spatial axis {index}, but the padded input has only {padded}"
                );
            };
            let mut output = room / stride + 1;
            if self.rounds_up && (output - 1) * stride >= pad_before + input {
                output -= 1;
            }
            *axis = Axis { input, output, kernel, stride, dilation, pad_before, pad_after };
        }
        Ok(axes)
    }

    /// Refuses settings that no image could make right.
    pub(crate) fn check(&self, kernel: &[usize]) -> Result<()> {
        let rank = kernel.len();
        settings("strides", &self.strides, rank, 1)?;
        settings("dilations", &self.dilations, rank, 1)?;
        settings("pads", self.padding.stated(), 2 * rank, 0).map(drop)
    }

    /// How a 3-D window moves along two of its axes. For `None`, it takes each position alone.
    /// The window must have passed [`Self::check`].
    pub(crate) fn along(&self, axes: [Option<usize>; 2]) -> Self {
        let pick = |list: &[usize], first: usize, default: usize| {
            axes.map(|axis| axis.and_then(|axis| list.get(first + axis)).map_or(default, |&it| it))
        };
        let sides = |pads: &[usize]| [pick(pads, 0, 0), pick(pads, 3, 0)].as_flattened().into();
        Self {
            strides: pick(&self.strides, 0, 1)[..].into(),
            dilations: pick(&self.dilations, 0, 1)[..].into(),
            padding: match &self.padding {
                Padding::Explicit(pads) => Padding::Explicit(sides(pads)),
                Padding::RoundingUp(pads) => Padding::RoundingUp(sides(pads)),
                same @ Padding::Same { .. } => same.clone(),
            },
            rounds_up: self.rounds_up,
            serves_1d: false,
        }
    }

    /// The shape of the result of [`Self::place`], with `channels` values at each position.
    pub(crate) fn output_shape(image: &[usize], axes: &[Axis; 2], channels: usize) -> Shape {
        let spatial = axes[4 - image.len()..].iter().map(|axis| axis.output);
        [image[0]].into_iter().chain(spatial).chain([channels]).collect()
    }
}

/// `count` numbers, each at least `least`, which is also their default.
pub(super) fn settings(name: &str, given: &[usize], count: usize, least: usize) -> Result<Shape> {
    if given.is_empty() {
        return Ok(Shape::from_elem(least, count));
    }
    ensure!(given.len() == count, Value, "{name} is {given:?}, but must have {count} numbers");
    let in_range = given.iter().all(|number| (least..=MAX_SETTING).contains(number));
    ensure!(
        in_range,
        Value,
        "{name} is {given:?}, but each number must be from {least} to {MAX_SETTING}"
    );
    Ok(Shape::from_slice(given))
}
