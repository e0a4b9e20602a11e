//! Evenly spaced numbers.

use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// The numbers `start + i * delta` that come before `limit`. Inputs: `start`, `limit`, `delta`.
#[derive(Debug)]
pub(crate) struct Range;

impl Operator for Range {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let operands @ [start, limit, delta] = exactly(inputs)?;
        start.require_dtype(
            "start",
            &[DType::I16, DType::I32, DType::I64, DType::F32, DType::F64],
        )?;
        for (operand, name) in operands.iter().zip(["start", "limit", "delta"]) {
            operand.require_dtype(name, &[start.dtype])?;
            let shape = operand.shape;
            ensure!(operand.len() == 1, Value, "{name} has shape {shape:?}, but must be a scalar");
        }
        let bounds = [start.values()?, limit.values()?, delta.values()?];
        let len = match_dtype!(start.dtype, T in floats => {
            let widen: fn(T) -> f64 = f64::from;
            count_floats(bounds.map(|bound| widen(bound.values()[0])))
        }, _ => match_dtype!(start.dtype, T in [I16 i16, I32 i32, I64 i64] => {
            count_integers(bounds.map(|bound| bound.values::<T>()[0].into()))
        }))?;
        single(start.with_shape(&[len]))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [start, _, delta] = exactly(inputs)?;
        match_dtype!(start.dtype(), T in floats => {
            let (start, delta) = (start.values::<T>()[0], delta.values::<T>()[0]);
            for (step, out) in outputs[0].values::<T>().iter_mut().enumerate() {
                *out = start + step as T * delta;
            }
        }, _ => match_dtype!(start.dtype(), T in [I16 i16, I32 i32, I64 i64] => {
            let (mut next, delta) = (start.values::<T>()[0], delta.values::<T>()[0]);
            for out in outputs[0].values::<T>() {
                (*out, next) = (next, next.wrapping_add(delta));
            }
        }));
        Ok(())
    }
}

fn count_floats([start, limit, delta]: [f64; 3]) -> Result<usize> {
    let count = ((limit - start) / delta).ceil();
    ensure!(
        count.is_finite() && delta.is_finite(),
        Value,
        "the range from {start} to {limit} in steps of {delta} must be finite"
    );
    Ok(count as usize)
}

fn count_integers([start, limit, delta]: [i128; 3]) -> Result<usize> {
    if delta == 0 {
        bail!(Value, "delta is 0, but must be positive or negative");
    }
    let distance = ((limit - start) * delta.signum()).max(0).unsigned_abs();
    Ok(distance.div_ceil(delta.unsigned_abs()).try_into().unwrap_or(usize::MAX))
}
