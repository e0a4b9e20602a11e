//! What an operator is, for the rewrites that look for particular ones.

use super::control::Control;
use super::elementwise::Comparison;
use super::embedding::DecodeRows;
use super::layers::{
    AveragePool, Conv, Im2Col, IntegerProduct, Layer, Linear, OverlapAdd, ScaledProduct,
};
use super::levels::{Grid, SumLevels, Thresholds};
use super::lowbit::QConvOperator;
use super::normalize::Softmax;
use super::quant::Unpack;
use super::quantize::RepeatOverBlocks;
use super::recurrent::Recurrent;
use super::reduce::{Reduce, Reduction};
use super::resize::Resize;
use super::shape::{Pad, PixelBlock, Reshape, Transpose};

/// Most operators are `Other`. What a whole class of them has in common is a [`Role`](super::Role).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind<'a> {
    Other,

    Add,
    Sub,
    Neg,
    Mul,
    Div,
    Pow,
    Sqrt,
    Erf,
    Relu,
    LeakyRelu(f32),
    PRelu,
    Clip,
    Compare(Comparison),
    Where,
    IsNan,
    Cast,
    CastLike,
    /// To a float of 16 bits, or else of 8.
    RoundTo {
        is_half: bool,
    },

    QuantizeLinear,
    DequantizeLinear,
    RepeatOverBlocks(&'a RepeatOverBlocks),
    MultiThreshold,
    /// Any other function that rounds floats to a few floats.
    Rounding,

    /// Of all the axes.
    Shape,
    Reshape(Reshape),
    Unsqueeze,
    Transpose(&'a Transpose),
    Concat {
        axis: i64,
    },
    Gather {
        axis: i64,
    },
    Slice,
    Expand,
    Pad(&'a Pad),
    DepthToSpace(PixelBlock),
    Resize(&'a Resize),
    OverlapAdd(&'a OverlapAdd),

    MaxPool,
    AveragePool(&'a AveragePool),
    GlobalPool(Reduction),
    Reduce(&'a Reduce),
    Softmax(&'a Softmax),
    LayerNorm {
        axis: i64,
    },

    Conv(&'a Conv),
    MatMul,
    Linear(&'a Linear),
    Unpack(&'a Unpack),
    IntegerProduct(&'a IntegerProduct),
    Im2Col(&'a Im2Col),
    QConv(&'a QConvOperator),
    Recurrent(&'a Recurrent),
    Control(&'a Control),

    // The passes make these.
    DecodeRows(&'a DecodeRows),
    Layer(&'a Layer),
    ScaledProduct(&'a ScaledProduct),
    ToLevels(&'a Thresholds),
    FromLevels(&'a Grid),
    SumLevels(&'a SumLevels),
    SumSlices {
        mean: bool,
    },
}
