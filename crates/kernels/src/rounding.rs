//! Rounding floats to whole numbers in a way that vectorizes, as a cast does not.

/// Adding this rounds a float of magnitude below 2²² to the nearest whole number, with ties to even,
/// and leaves that number in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;
