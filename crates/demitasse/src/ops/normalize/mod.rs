//! Operators that scale each element by a statistic of its neighbours.

mod layer_norm;
mod lrn;
mod rms_norm;
mod softmax;

pub(crate) use layer_norm::LayerNorm;
pub(crate) use lrn::Lrn;
pub(crate) use rms_norm::{RmsNorm, rms_norm};
pub(crate) use softmax::Softmax;
