//! The kernels, each generic over its target. `NR` counts the vectors of weights in a step.
//!
//! | Kernel | Operands | Products in a vector | Operations for them |
//! |---|---|---|---|
//! | [`popcount`] | binary or ternary weights, up to 4 levels of input | 512 or 256 | 3, or 6 for 4 levels |
//! | [`lookup`] | 1- or 2-bit weights, a few bits of input | 128 to 384 | 2 |
//! | [`matrix`] | up to 8 bits each | 128 | 1 |
//! | [`dot`] | up to 8 bits each | 64 | 1 |
//! | [`int8`] | products that can be summed in 16 bits | 64 | 2 |
//! | [`int16`] | up to 8 bits each | 32 | 2 |
//! | [`block_scaled`] | the same bytes, with a scale for each block of weights | 64 | 1 or 2, and 3 for a block |
//! | [`rounded`] | codes in blocks, and floats that it rounds to bytes | 64 | 1 or 2, and 4 for a block |
//! | [`float`] | anything | 16 | 1 |
//! | [`sliding`] | up to 8 bits each, one filter for each channel | 48 | 1, and a share of a shuffle |
//! | [`depthwise`] | anything, one filter for each channel | 32 or 16 | 2 or 1 |

pub(super) mod block_scaled;
pub(super) mod byte_sums;
pub(super) mod depthwise;
pub(super) mod dot;
pub(super) mod float;
pub(super) mod int16;
pub(super) mod int8;
mod long_codebook;
#[cfg(target_arch = "aarch64")]
pub(super) mod long_pairs;
pub(super) mod lookup;
mod low_bit;
#[cfg(target_arch = "aarch64")]
pub(super) mod matrix;
pub(super) mod popcount;
pub(super) mod rounded;
pub(super) mod sliding;
pub(super) mod tables;
mod to_floats;
mod widen;
