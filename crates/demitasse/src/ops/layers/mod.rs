//! Convolutions, matrix products and pools. Images are `[batch, height, width, channels]`,
//! or `[batch, width, channels]`. An importer reduces a 3-D layer to these.

mod attention;
mod block_product;
mod conv;
mod geometry;
mod im2col;
mod integer_layer;
mod integer_product;
mod layer;
mod matmul;
mod overlap_add;
mod pool;
mod product;
mod report;
mod stack_depth;
mod unpacked;
mod weights;
mod window;

pub(crate) use attention::Attention;
pub(crate) use block_product::MatMulBlocks;
pub(crate) use conv::Conv;
pub(crate) use geometry::Geometry;
pub(crate) use im2col::Im2Col;
pub(crate) use integer_layer::{IntegerLayer, Stage};
pub(crate) use integer_product::IntegerProduct;
pub(crate) use layer::{Finish, Layer};
pub(crate) use matmul::{MatMul, MatMulTransposed};
pub(crate) use overlap_add::OverlapAdd;
pub(crate) use pool::{AveragePool, MaxPool};
pub(super) use product::{Matrices, Packed};
pub(crate) use report::Report;
pub(crate) use stack_depth::{DepthPads, StackDepth};
pub(crate) use weights::Weights;
pub(crate) use window::{Padding, Window};
