//! Convolutions of low-bit operands.

pub mod bits;
mod qconv;

pub use qconv::{QConv, QConvBuilder};
