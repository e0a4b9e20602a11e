//! Made-up inputs, for planning or timing a model without files.

use anyhow::Result;
use demitasse::{Port, Tensor};

use crate::budget::Budget;
use crate::numbers::{self, Number};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StandIn {
    Zeros,
    /// The same pseudo-random floats in 0..1 each time. Integers are zero, which is a valid index.
    Noise,
}

impl StandIn {
    /// A tensor for the input, unless the model leaves more than the batch size open.
    pub(super) fn make(self, port: &Port, budget: Budget) -> Result<Option<Tensor>> {
        let size = |(axis, size): (usize, &Option<usize>)| size.or((axis == 0).then_some(1));
        let shape: Option<Vec<usize>> =
            port.shape().and_then(|shape| shape.iter().enumerate().map(size).collect());
        let like = placeholder(port).map(|like| (like.dtype(), like.shape().to_vec()));
        let Some((dtype, shape)) = port.dtype().zip(shape).or(like) else {
            return Ok(None);
        };
        budget.check_tensor(dtype, &shape)?;
        if self == Self::Zeros || !dtype.is_float() {
            return Ok(Some(Tensor::zeros(dtype, &shape)?));
        }
        let mut random = fastrand::Rng::with_seed(0);
        let noise = std::iter::repeat_with(|| Number::Float(random.f64()));
        numbers::collect(dtype, &shape, noise).map(Some)
    }
}

/// The blob that an init net has for an input, unless it is a single element, which tells nothing.
pub(super) fn placeholder(port: &Port) -> Option<&Tensor> {
    port.default_value().filter(|blob| blob.len() > 1)
}
