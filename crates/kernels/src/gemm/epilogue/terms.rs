//! What an epilogue computes.

use once_cell::race::OnceBox;

use super::per_channel::PerChannel;
use super::quantizer::Quantizer;
use super::requantize::Lines;
use crate::activations::ActivationsMut;

/// One channel's `sum * scale + bias + residual * residual_scale`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the formula says it")]
pub struct Affine {
    pub scale: f32,
    pub bias: f32,
    pub residual_scale: f32,
}

impl Affine {
    /// Gives the sum.
    pub const IDENTITY: Self = Self { scale: 1.0, bias: 0.0, residual_scale: 0.0 };
}

/// The last step of an epilogue.
#[derive(Clone, Debug)]
pub enum Activation {
    /// Keeps a value between two bounds, and passes NaN on.
    Clamp(f32, f32),
    /// Multiplies negative values by a slope, as PReLU does, and passes NaN on.
    Bend(Box<Bend>),
    /// Replaces a value by its level. NaN gets level 0.
    Quantize(Quantizer),
    /// Stores an integer sum and its offset as they are, in place of the value.
    KeepInteger,
}

/// A slope for negative values, and then a second scale and bias, for each channel.
#[derive(Clone, Debug)]
pub struct Bend {
    pub(super) slope: PerChannel,
    pub(super) scale: PerChannel,
    pub(super) bias: PerChannel,
    pub(super) precedes_residual: bool,
}

impl Bend {
    /// Takes finite numbers. With `precedes_residual`, the residual is added last of all.
    pub fn new(slopes: &[f32], scales: &[f32], biases: &[f32], precedes_residual: bool) -> Self {
        let [slope, scale, bias] =
            [slopes, scales, biases].map(|numbers| PerChannel::new(numbers.iter().copied(), 0.0));
        Self { slope, scale, bias, precedes_residual }
    }
}

impl Activation {
    /// Changes nothing.
    pub const NONE: Self = Self::Clamp(f32::NEG_INFINITY, f32::INFINITY);
}

/// Scales each channel's sums, adds a bias and any residual, and applies an [`Activation`].
#[derive(Clone, Debug)]
pub struct Epilogue {
    pub(super) channels: usize,
    pub(super) offset: PerChannel<i32>,
    pub(super) scale: PerChannel,
    pub(super) bias: PerChannel,
    pub(super) residual_scale: PerChannel,
    pub(super) activation: Activation,
    /// For a quantizer, once it has been given sums of integers. No thread waits for another to make
    /// them, since a forked process would wait forever.
    lines: OnceBox<Lines>,
}

impl Epilogue {
    /// Takes the terms of each channel.
    pub fn new(channels: &[Affine], activation: Activation) -> Self {
        let field = |get: fn(&Affine) -> f32| PerChannel::new(channels.iter().map(get), 0.0);
        Self {
            channels: channels.len(),
            offset: PerChannel::new([0], 0),
            scale: field(|terms| terms.scale),
            bias: field(|terms| terms.bias),
            residual_scale: field(|terms| terms.residual_scale),
            activation,
            lines: OnceBox::new(),
        }
    }

    /// First adds a number to each channel's sums, which are integers. No quantizer may follow.
    pub fn with_offsets(self, offsets: impl IntoIterator<Item = i32>) -> Self {
        assert!(!matches!(self.activation, Activation::Quantize(_)));
        Self { offset: PerChannel::new(offsets, 0), ..self }
    }

    /// Replaces each channel's scale. No quantizer may follow.
    pub fn with_scales(self, scales: impl IntoIterator<Item = f32>) -> Self {
        assert!(!matches!(self.activation, Activation::Quantize(_)));
        Self { scale: PerChannel::new(scales, 0.0), ..self }
    }

    /// Stores the sums of so many channels as they are.
    pub fn identity(channels: usize) -> Self {
        Self::shared(channels, Affine::IDENTITY, Activation::NONE)
    }

    /// Treats so many channels alike.
    pub fn shared(channels: usize, terms: Affine, activation: Activation) -> Self {
        Self { channels, ..Self::new(&[terms], activation) }
    }

    /// `None` for so many thresholds that hardly any channel would have an exact line.
    pub(super) fn lines(&self, quantizer: &Quantizer) -> Option<&Lines> {
        const MAX_THRESHOLDS: usize = 31;

        let terms = |at| (self.scale.get(at), self.bias.get(at), quantizer.row(at));
        let make = || Box::new(Lines::new((0..self.channels).map(terms)));
        (quantizer.len() <= MAX_THRESHOLDS).then(|| self.lines.get_or_init(make))
    }

    /// The size of one value of the output.
    pub(super) fn value_bytes(&self) -> usize {
        match self.activation {
            Activation::Clamp(..) | Activation::Bend(_) | Activation::KeepInteger => {
                size_of::<f32>()
            }
            Activation::Quantize(_) => 1,
        }
    }

    pub(super) fn bytes_of<'a>(&self, out: ActivationsMut<'a>) -> &'a mut [u8] {
        match (&self.activation, out) {
            (Activation::Clamp(..) | Activation::Bend(_), ActivationsMut::Floats(out)) => {
                bytemuck::cast_slice_mut(out)
            }
            (Activation::Quantize(_), ActivationsMut::Levels(out)) => out,
            (Activation::KeepInteger, ActivationsMut::Integers(out)) => {
                bytemuck::cast_slice_mut(out)
            }
            _ => panic!("the output does not match the activation"),
        }
    }
}
