//! Codes in blocks, against floats that are rounded to bytes with a scale for each step.
//!
//! A step's products are summed exactly, and then scaled and added to a float in one fixed way. So the
//! result is the same bits whichever of these ways finds the sums:
//!
//! | Rows | Way |
//! |---|---|
//! | One or two | The codes are decoded in registers, as fast as memory gives them. |
//! | One or several, against 1-bit weights, without dot products | [`nibble_tables`] |
//! | Several | A range of a panel's steps is decoded to bytes, and tiles of rows multiply it. |
//! | Many, against 1-bit or ternary weights | [`row_tables`] |
//! | Three or more, against 1-bit weights in long blocks, from Ice Lake and Zen 4 on | `word_tables` |
//!
//! The weights are the unsigned operand, since narrow ones then let a target without dot products add a
//! whole block in 16 bits.

mod input;
mod nibble_tables;
mod one_level;
mod products;
mod reader;
mod row_tables;
mod step;
mod two_level;
#[cfg(target_arch = "x86_64")]
mod word_tables;

pub(crate) use self::one_level::Rounded;
pub(crate) use self::two_level::TwoLevel;
