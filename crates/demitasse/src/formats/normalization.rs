//! Batch normalization, which both formats define alike.

use super::builder::NodeBuilder;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::elementwise::{Add, Cast, Mul, Reciprocal, Sqrt, Sub};
use crate::ops::shape::AlongAxis;
use crate::tensor::{DType, Tensor};

impl<S> NodeBuilder<'_, S> {
    /// One product and one sum, rounded as ONNX Runtime rounds them. The channel is `axis`.
    pub(super) fn batch_normalization(&mut self, epsilon: f32, axis: i64) -> Result<Value> {
        let (x, scale, bias) = (self.input(0)?, self.input(1)?, self.input(2)?);
        let (mean, variance) = (self.input(3)?, self.input(4)?);

        let epsilon = self.scalar_like(epsilon, variance)?;
        let variance = self.add(Add, &[variance, epsilon])?;
        let deviation = self.add(Sqrt, &[variance])?;
        let inverse = self.add(Reciprocal, &[deviation])?;
        let factor = self.add(Mul, &[inverse, scale])?;
        let scaled_mean = self.add(Mul, &[mean, factor])?;
        let shift = self.add(Sub, &[bias, scaled_mean])?;

        let factor = self.add(AlongAxis { axis }, &[factor, x])?;
        let shift = self.add(AlongAxis { axis }, &[shift, x])?;
        let scaled = self.add(Mul, &[x, factor])?;
        self.add(Add, &[scaled, shift])
    }

    /// A constant of the type of `like`, or of float32 if that is not known.
    pub(super) fn scalar_like(&mut self, number: f32, like: Value) -> Result<Value> {
        let scalar = self.constant(Tensor::scalar(number));
        match self.graph.type_of(like).map(|known| known.dtype) {
            None | Some(DType::F32) => Ok(scalar),
            Some(dtype) => self.add(Cast(dtype), &[scalar]),
        }
    }
}
