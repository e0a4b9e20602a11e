//! Convolutions, matrix products and pools. Images are `[batch, height, width, channels]`,
//! or `[batch, width, channels]`.

mod conv;
mod geometry;
mod im2col;
mod layer;
mod matmul;
mod overlap_add;
mod pool;
mod weights;
mod window;

pub(crate) use conv::Conv;
pub(crate) use geometry::Geometry;
pub(crate) use im2col::Im2Col;
pub(crate) use layer::{Finish, Layer, Report};
pub(crate) use matmul::MatMul;
pub(crate) use overlap_add::OverlapAdd;
pub(crate) use pool::{AveragePool, MaxPool};
pub(crate) use weights::{Codes, Weights};
pub(crate) use window::{Padding, Window};
