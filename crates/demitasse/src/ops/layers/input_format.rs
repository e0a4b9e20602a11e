//! The forms in which a layer takes its input.

use demitasse_kernels::{Coding, Recipe};

use super::report::WhyFloat;

/// How many channels share a scale when an ONNX model's floats are rounded.
pub(crate) const ROUNDING_SPAN: usize = 32;

/// A model's permission for its layers with quantized weights to round their floats to 8 bits.
#[derive(Clone, Debug)]
pub(crate) struct InputRounding {
    /// The most channels that share a scale. No more do than share one of the weights.
    pub span: usize,
    /// The names of the nodes that must not.
    pub except: Vec<String>,
}

impl Default for InputRounding {
    fn default() -> Self {
        Self { span: ROUNDING_SPAN, except: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub(super) enum InputFormat {
    /// Floats, which are multiplied as floats.
    Float(WhyFloat),
    /// Levels on a grid that is known ahead.
    Levels { bits: u32, coding: Coding, recipe: Box<Recipe> },
    /// Eight bits, with scales that each run chooses.
    Dynamic(Span),
}

/// Which values of an input share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Span {
    /// All of them. The input comes as bytes, with its zero point.
    Tensor,
    /// So many neighbouring channels. The input comes as floats, which the kernel rounds.
    Block(usize),
}

impl InputFormat {
    pub(super) fn takes_floats(&self) -> bool {
        matches!(self, Self::Float(_) | Self::Dynamic(Span::Block(_)))
    }

    /// Whether weights that are packed for this serve the `other` too.
    pub(super) fn packs_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Float(_), Self::Float(_)) => true,
            (Self::Dynamic(own), Self::Dynamic(other)) => own == other,
            (
                Self::Levels { coding, recipe, .. },
                Self::Levels { coding: other, recipe: theirs, .. },
            ) => coding == other && recipe.name() == theirs.name(),
            _ => false,
        }
    }
}
