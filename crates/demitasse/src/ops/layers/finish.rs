//! What a layer does to its sums, and how the kernels are told so.

use demitasse_kernels::{Activation, Affine, Epilogue};

use crate::ops::levels::Thresholds;

/// The numbers of one filter. In double precision, folding several operators rounds only once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub scale: f64,
    pub bias: f64,
    pub residual_scale: f64,
}

impl Terms {
    pub(super) const IDENTITY: Self = Self { scale: 1.0, bias: 0.0, residual_scale: 0.0 };
}

/// The last thing that a layer does to a value.
#[derive(Clone, Debug)]
pub(crate) enum Finish {
    /// Gives the sums as they are, in int32.
    KeepIntegers,
    Clamp(f32, f32),
    Bend(Bend),
    Quantize(Thresholds),
}

/// A PReLU, and the terms that follow it. Both have one item for each filter.
#[derive(Clone, Debug)]
pub(crate) struct Bend {
    pub(super) slopes: Vec<f32>,
    /// Their residual scales are not used: the layer's own terms have those.
    pub(super) terms: Vec<Terms>,
    pub(super) precedes_residual: bool,
}

impl Bend {
    fn activation(&self) -> Activation {
        let (scales, biases): (Vec<_>, Vec<_>) =
            self.terms.iter().map(|terms| (terms.scale as f32, terms.bias as f32)).unzip();
        let bend =
            demitasse_kernels::Bend::new(&self.slopes, &scales, &biases, self.precedes_residual);
        Activation::Bend(bend.into())
    }
}

pub(super) fn epilogue(
    terms: impl ExactSizeIterator<Item = Terms>,
    finish: Option<&Finish>,
) -> Epilogue {
    let (activation, thresholds) = match finish {
        None => (Activation::NONE, None),
        Some(Finish::KeepIntegers) => (Activation::KeepInteger, None),
        Some(&Finish::Clamp(low, high)) => (Activation::Clamp(low, high), None),
        Some(Finish::Bend(bend)) => (bend.activation(), None),
        Some(Finish::Quantize(thresholds)) => {
            (thresholds.activation(terms.len()), Some(thresholds))
        }
    };
    let affine = |(filter, terms): (usize, Terms)| {
        let sign = thresholds.map_or(1.0, |thresholds| thresholds.sign(filter));
        let [scale, bias, residual_scale] =
            [terms.scale, terms.bias, terms.residual_scale].map(|term| term as f32 * sign);
        Affine { scale, bias, residual_scale }
    };
    Epilogue::new(&terms.enumerate().map(affine).collect::<Vec<_>>(), activation)
}
