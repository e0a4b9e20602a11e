//! Quantized activations, held as one byte each: the number of the value's level.
//!
//! Files have no such tensors. The passes put these operators in place of a file's quantizers.

mod combine;
mod exact;
mod grid;
mod image;
mod sum;
mod table;
mod thresholds;

pub(crate) use combine::CombineLevels;
pub(crate) use exact::ExactLevels;
pub(crate) use grid::{Grid, bits_for, find_step, lattice, whole_multiple};
pub(crate) use image::ImageToLevels;
pub(crate) use sum::SumLevels;
pub(crate) use table::Table;
pub(crate) use thresholds::{Thresholds, ToLevels, check_reach};
