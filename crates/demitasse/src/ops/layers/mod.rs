//! The layers of a network. Images are `[batch, height, width, channels]`, or `[batch, width, channels]`.

mod pool;
mod ranking;
mod reduce;
mod softmax;
mod window;

pub(crate) use pool::{AveragePool, MaxPool};
pub(crate) use ranking::{ArgMax, TopK};
pub(crate) use reduce::{GlobalPool, Reduce, Reduction};
pub(crate) use softmax::Softmax;
pub(crate) use window::{Padding, Window};
