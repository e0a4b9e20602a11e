//! Operators that move elements without reading them.

mod parameters;
mod reshape;
mod transpose;

pub(crate) use parameters::{integers, marked_axes, with_optional};
pub(crate) use reshape::{AlongAxis, Flatten, Reshape, ReshapeTo, Squeeze, Unsqueeze};
pub(crate) use transpose::Transpose;
