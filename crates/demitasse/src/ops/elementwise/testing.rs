//! Running a function in a test.

use proptest::prelude::*;

use crate::context::Context;
use crate::error::Result;
use crate::ops::{Operator, evaluate_one};
use crate::tensor::{Element, Tensor, strides};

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

/// Maps position `at` of the result to the operand's, with broadcasting.
pub(crate) fn broadcast_index(operand: &[usize], result: &[usize], at: usize) -> usize {
    let coordinates = result.iter().zip(strides(result)).map(|(size, stride)| at / stride % size);
    let own = coordinates.skip(result.len() - operand.len()).zip(operand);
    own.fold(0, |offset, (coordinate, size)| offset * size + coordinate % size)
}

pub(crate) fn counting(shape: &[usize], step: i64) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product::<usize>() as i64).map(|i| i * step).collect())
        .unwrap()
}

/// Shapes that broadcast together, with runs below, at and above the size of a tile.
pub(crate) fn shape_pairs() -> impl Strategy<Value = (Vec<usize>, Vec<usize>)> {
    let axis = (prop::sample::select(vec![0, 1, 2, 3, 7, 32, 50, 1100]), 0..4);
    let axes = prop::collection::vec(axis, 0..5).prop_filter("too large", |axes| {
        axes.iter().map(|axis| axis.0.max(1)).product::<usize>() < 200_000
    });
    (axes, 0..3usize).prop_map(|(axes, dropped)| {
        let side = |stretched| {
            axes.iter().map(move |&(size, kind)| if kind == stretched { 1 } else { size })
        };
        (side(0).collect(), side(1).skip(dropped).collect())
    })
}
