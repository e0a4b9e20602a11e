//! Convolutions of low-bit operands.

pub mod bits;
mod operator;
mod qconv;

pub(crate) use operator::QConvOperator;
pub use qconv::{QConv, QConvBuilder};
