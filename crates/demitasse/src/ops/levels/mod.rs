//! Quantized activations, held as one byte each: the number of the value's level.
//!
//! Files have no such tensors. The passes put these operators in place of a file's quantizers.

mod grid;
mod image;
mod thresholds;

pub(crate) use grid::{Grid, find_step, lattice, whole_multiple};
pub(crate) use image::ImageToLevels;
pub(crate) use thresholds::{Thresholds, ToLevels, check_reach};
