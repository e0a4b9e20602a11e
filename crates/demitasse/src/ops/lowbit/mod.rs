//! Convolutions of low-bit operands.

pub mod bits;
