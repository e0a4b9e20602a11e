//! The inner loops of demitasse: slices in, slices out.
//!
//! A kernel is written once for all instruction sets and takes an [`Isa`] as its first argument.
//! Kernels start no threads and return no errors: the caller has checked the arguments, and a
//! mismatch here is a bug, which panics. The caller spreads them over a [`Team`], which is in this
//! crate because it needs `unsafe`.
//!
//! This crate is an implementation detail, and its interface may change in any release.

mod activations;
mod attention;
mod axis;
mod bags;
mod codebook;
mod conv;
mod cpu;
mod fused_gelu;
mod gemm;
mod heap;
mod indices;
mod interleave;
mod map;
mod poll;
mod pool;
mod prefetch;
mod quad;
mod quant;
mod reduce;
mod rounding;
mod scatter;
mod shard;
mod simd;
mod softmax;
mod stream;
mod strided;
mod sum;
mod tables;
mod team;
#[cfg(test)]
mod testing;
mod transcendental;
mod translate;
mod vectorizer;

pub use activations::{Activations, ActivationsMut};
pub use attention::{
    Attention, AttentionScratch, FloatMap, HeadCache, KEY_TILE, KeysAndValues, Mix, Query, Strided,
};
pub use axis::Axis;
pub use bags::{Bags, Real};
pub use codebook::{decode, sum_by_code};
pub use conv::{Convolution, Filters, Recipe, Share};
pub use cpu::Isa;
pub use fused_gelu::fused_gelu;
pub use gemm::byte_matrix::ByteMatrix;
pub use gemm::epilogue::{
    Activation, Affine, Bend, Epilogue, Expression, Quantizer, Scaled, SharedQuantizer,
};
pub use gemm::kernel::{Method, TABLE_ROWS};
pub use gemm::problem::{Coding, FilterShape, Outputs, WeightRange};
pub use heap::trim_heap;
pub use indices::{Codes, Keys};
pub use interleave::interleave;
pub use map::{map1, map2, map3, map4};
pub use poll::Poll;
pub use pool::Pool;
pub use prefetch::{prefetch, prefetch_row};
pub use quant::{
    Numbers, Order, Part, Precision, QuantMatrix, Row, Scales, Scheme, Values, largest_magnitude,
};
pub use reduce::reduce;
pub use rounding::ROUNDER;
pub use scatter::{Stripe, gather_rows};
pub use shard::{ShardIds, ShardIdsMut, route};
pub use softmax::Softmax;
pub use stream::{Stores, Stream};
pub use sum::Summand;
pub use tables::{BlockScales, RowFormat, Table, ZeroPoints, encode_row, finite_range};
pub use team::Team;
pub use transcendental::{elu, erf, exp, gelu, gelu_tanh, log, sigmoid, swish, tanh};
pub use translate::translate;
