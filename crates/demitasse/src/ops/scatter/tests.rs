use proptest::prelude::*;

use super::*;
use crate::context::Context;
use crate::ops::{Operator, evaluate_one};
use crate::tensor::{Tensor, TensorView};
use crate::testing::seeded;
use crate::{ErrorKind, Result};

/// Values whose sums depend on the order of the terms.
fn noise(shape: &[usize], seed: usize) -> Tensor {
    let values = (0..shape.iter().product()).map(|i: usize| ((i * 7 + seed) as f32).sin());
    Tensor::new(shape, values.collect()).unwrap()
}

#[test]
fn threads_keep_the_order_of_a_rows_updates() {
    let (len, count, width) = (50, 5000, 67);
    let (x, updates) = (noise(&[len, width], 0), noise(&[count, width], 1));
    let (decay, weight) = (Tensor::scalar(0.99f32), Tensor::scalar(-0.3f32));
    // The second index leaves all stripes but one empty.
    for spread in [len, 1] {
        let numbers = (0..count).map(|i| (i * i % spread) as i64);
        let index = Tensor::new(&[count, 1], numbers.collect()).unwrap();
        let plain = [&x, &index, &updates].map(Tensor::view);
        let weighted = [&x, &decay, &index, &updates, &weight].map(Tensor::view);
        let cases: [(&dyn Operator, &[TensorView]); 4] = [
            (&Scatter::rows(true), &plain),
            (&Scatter::rows(false), &plain),
            (&Scatter::ND_ADD, &plain),
            (&ScatterWeightedSum, &weighted),
        ];
        for (op, inputs) in cases {
            let results: Vec<Tensor> =
                Context::all().map(|cx| evaluate_one(cx, op, inputs).unwrap()).collect();
            assert!(results.iter().all(|y| y.as_bytes() == results[0].as_bytes()), "{op:?}");
        }
    }
}

#[test]
fn a_bad_coordinate_is_refused_before_anything_is_written() {
    let mut x = Tensor::new(&[2, 3], vec![1; 6]).unwrap();
    let (index, updates) =
        (Tensor::new(&[2, 2], vec![0i8, 0, 0, 3]).unwrap(), Tensor::vector(vec![5, 5]));
    let error = scatter_nd_add_in_place(x.view_mut(), index.view(), updates.view()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert_eq!(error.to_string(), "index[1, 1] is 3, but axis 1 has size 3");
    assert_eq!(x.as_slice::<i32>().unwrap(), [1; 6]);
}

/// Both scatters are linear, so a difference of any size gives the derivative exactly.
fn assert_gradients(
    forward: impl Fn(TensorView, TensorView) -> Result<Tensor>,
    grad: &Tensor,
    (dx, dupdates): (Tensor, Tensor),
) {
    let zeros = [&dx, &dupdates].map(|like| Tensor::zeros(like.dtype(), like.shape()).unwrap());
    for (which, gradient) in [dx, dupdates].iter().enumerate() {
        for (at, &expected) in gradient.as_slice::<f32>().unwrap().iter().enumerate() {
            let mut inputs = zeros.clone();
            inputs[which].view_mut().values::<f32>()[at] = 1.0;
            let y = forward(inputs[0].view(), inputs[1].view()).unwrap();
            let terms = y.view().values::<f32>().iter().zip(grad.view().values::<f32>());
            assert_eq!(terms.map(|(y, grad)| y * grad).sum::<f32>(), expected);
        }
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn gradients_match_differences(entries in prop::collection::vec(-3..3i64, 6), depth in 1..=3usize) {
        let grad = noise(&[3, 3, 3], 2);
        let tuples = Tensor::new(&[6 / depth, depth], entries.clone()).unwrap();
        let gradients = scatter_nd_add_grad(tuples.view(), grad.view()).unwrap();
        assert_gradients(|x, updates| scatter_nd_add(x, tuples.view(), updates), &grad, gradients);

        let distinct = vec![entries[0], (entries[0] + 1) % 3];
        for (rows, overwrite) in [(entries[..depth].to_vec(), false), (distinct, true)] {
            let rows = Tensor::vector(rows);
            let gradients = scatter_grad(rows.view(), grad.view()).unwrap();
            assert_gradients(|x, updates| scatter(x, rows.view(), updates, overwrite), &grad, gradients);
        }
    }
}
