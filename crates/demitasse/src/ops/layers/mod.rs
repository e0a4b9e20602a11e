//! The layers of a network. Images are `[batch, height, width, channels]`, or `[batch, width, channels]`.

mod conv;
mod cumulative;
mod geometry;
mod im2col;
mod layer;
mod layer_norm;
mod lrn;
mod matmul;
mod overlap_add;
mod pool;
mod ranking;
mod reduce;
mod resize;
mod softmax;
mod weights;
mod window;

pub(crate) use conv::Conv;
pub(crate) use cumulative::CumSum;
pub(crate) use geometry::Geometry;
pub(crate) use im2col::Im2Col;
pub(crate) use layer::{Finish, Layer, Report};
pub(crate) use layer_norm::LayerNorm;
pub(crate) use lrn::Lrn;
pub(crate) use matmul::MatMul;
pub(crate) use overlap_add::OverlapAdd;
pub(crate) use pool::{AveragePool, MaxPool};
pub(crate) use ranking::{ArgMax, TopK};
pub(crate) use reduce::{GlobalPool, Reduce, Reduction};
pub(crate) use resize::{Alignment, Aspect, Filter, Method, Nearest, Resize};
pub(crate) use softmax::Softmax;
pub(crate) use weights::{Codes, Weights};
pub(crate) use window::{Padding, Window};
