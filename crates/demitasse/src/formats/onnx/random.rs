//! Imports the operators that draw random numbers.

use super::builder::Builder;
use crate::error::Result;
use crate::graph::Value;
use crate::ops::random::{Distribution, Random};
use crate::tensor::{DType, Shape};

type Read = fn(&Builder) -> Result<Distribution>;

pub(super) fn normal(node: &Builder) -> Result<Distribution> {
    let (mean, deviation) =
        (node.float("mean")?.unwrap_or(0.0), node.float("scale")?.unwrap_or(1.0));
    Ok(Distribution::Normal { mean: mean.into(), deviation: deviation.into() })
}

pub(super) fn uniform(node: &Builder) -> Result<Distribution> {
    let (low, high) = (node.float("low")?.unwrap_or(0.0), node.float("high")?.unwrap_or(1.0));
    Ok(Distribution::Uniform { low: low.into(), high: high.into() })
}

pub(super) fn of_shape(node: &mut Builder, read: Read) -> Result<Value> {
    let (dtype, shape) =
        (node.dtype("dtype")?.unwrap_or(DType::F32), node.required("shape", Builder::sizes)?);
    let none = node.absent();
    draw(node, read(node)?, (Some(dtype), Some(shape)), none)
}

pub(super) fn normal_like(node: &mut Builder) -> Result<Value> {
    draw(node, normal(node)?, (node.dtype("dtype")?, None), node.input(0)?)
}

fn draw(
    node: &mut Builder,
    distribution: Distribution,
    (dtype, shape): (Option<DType>, Option<Shape>),
    like: Value,
) -> Result<Value> {
    let seed = node.float("seed")?.map(|seed| seed.to_bits().into());
    node.add(Random { distribution, dtype, shape, seed, runs: 0.into() }, &[like])
}
