//! Operators that move elements without reading them.

mod reshape;
mod transpose;

pub(crate) use reshape::ReshapeTo;
pub(crate) use transpose::Transpose;
