//! The layers of a network. Images are `[batch, height, width, channels]`, or `[batch, width, channels]`.

mod window;

pub(crate) use window::{Padding, Window};
