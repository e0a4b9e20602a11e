//! Operators that round values onto a grid.
//!
//! Arithmetic is in the operands' precision, one operation at a time and in the order of each
//! formula: a value on the edge between two levels must fall on the side where the training
//! framework put it.

mod block_scales;
mod dynamic;
mod float;
mod grid;
mod integer;
mod linear;
mod multi_threshold;
mod truncate;
mod wide;

pub(crate) use self::block_scales::RepeatOverBlocks;
pub(crate) use self::float::{FloatQuant, Overflow};
pub(crate) use self::grid::{CodeRange, Rounding, check_bits};
pub(crate) use self::integer::{BipolarQuant, Quant};
pub(crate) use self::linear::{DequantizeLinear, QuantizeLinear};
pub(crate) use self::multi_threshold::MultiThreshold;
pub(crate) use self::truncate::{Trunc, TruncToScale};
pub(crate) use self::wide::{RoundUpToFloat32, is_wide};
pub(crate) use dynamic::DynamicRange;
