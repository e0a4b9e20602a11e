//! Convolutions, matrix products and pools. Images are `[batch, height, width, channels]`,
//! or `[batch, width, channels]`. An importer reduces a 3-D layer to these.

mod byte_product;
mod conv;
mod finish;
mod fusion;
mod geometry;
mod im2col;
mod input_format;
mod integer_product;
mod layer;
mod matmul;
mod overlap_add;
mod pool;
mod product;
mod report;
mod scaled_product;
mod stack_depth;
mod weights;
mod window;
mod zero_point;

pub(crate) use conv::Conv;
pub(crate) use finish::Finish;
pub(crate) use geometry::Geometry;
pub(crate) use im2col::Im2Col;
pub(crate) use input_format::{InputRounding, ROUNDING_SPAN};
pub(crate) use integer_product::IntegerProduct;
pub(crate) use layer::Layer;
pub(crate) use matmul::{Linear, MatMul, MatMulTransposed};
pub(crate) use overlap_add::OverlapAdd;
pub(crate) use pool::{AveragePool, MaxPool};
pub(super) use product::{Matrices, permuted};
pub(crate) use report::Report;
pub(crate) use scaled_product::ScaledProduct;
pub(crate) use stack_depth::{DepthPads, StackDepth};
pub(crate) use weights::Weights;
pub(crate) use window::{Padding, Window};
