//! Running a function in a test.

use crate::context::Context;
use crate::error::Result;
use crate::ops::{Operator, evaluate_one};
use crate::tensor::{Element, Tensor};

pub(crate) fn apply<T: Element>(function: &dyn Operator, operands: &[Tensor]) -> Result<Vec<T>> {
    let views: Vec<_> = operands.iter().map(Tensor::view).collect();
    Ok(evaluate_one(Context::current()?, function, &views)?.as_slice()?.to_vec())
}

pub(crate) fn vectors(operands: &[&[f32]]) -> Vec<Tensor> {
    operands.iter().map(|values| Tensor::vector(values.to_vec())).collect()
}

/// Checks the result on every instruction set. The sign of a zero counts, and NaN equals NaN.
#[track_caller]
pub(crate) fn assert_floats(function: &dyn Operator, operands: &[&[f32]], expected: &[f32]) {
    let operands = vectors(operands);
    let views: Vec<_> = operands.iter().map(Tensor::view).collect();
    for cx in Context::all() {
        let result = evaluate_one(cx, function, &views).unwrap();
        let actual = result.as_slice::<f32>().unwrap();
        assert_eq!(format!("{actual:?}"), format!("{expected:?}"), "{function:?}, {cx:?}");
    }
}
