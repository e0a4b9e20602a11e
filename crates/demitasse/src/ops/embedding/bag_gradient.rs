//! The gradients of a pooled lookup.

use bytemuck::Pod;
use demitasse_kernels::{Bags, Real};

use super::bag::{EmbeddingBag, Pooling};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::lengths;
use crate::ops::{List, Operand, Operator, evaluate, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut, match_dtype};

/// The gradients of [`embedding_bag`](crate::embedding_bag)'s table and, if there are any, of its
/// weights. `grad` has the type and shape of its result.
pub fn embedding_bag_grad(
    table: TensorView,
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
    grad: TensorView,
) -> Result<(Tensor, Option<Tensor>)> {
    gradients([table, keys, lengths], pooling, grad, false)
}

/// Like [`embedding_bag_grad`], but the table's gradient has a row for each key, so its cost does
/// not depend on the table's size. Adding each row at its key gives the dense gradient.
pub fn embedding_bag_sparse_grad(
    table: TensorView,
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
    grad: TensorView,
) -> Result<(Tensor, Option<Tensor>)> {
    gradients([table, keys, lengths], pooling, grad, true)
}

fn gradients(
    required: [TensorView; 3],
    pooling: Pooling,
    grad: TensorView,
    sparse: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let (forward, inputs) = EmbeddingBag::with_inputs(required, pooling);
    let op = EmbeddingBagGradient { forward, sparse };
    let mut outputs = evaluate(Context::current()?, &op, &[&[grad], &inputs[..]].concat())?;
    Ok((outputs.remove(0), outputs.pop()))
}

/// Inputs: the result's gradient, and then those of `forward`.
#[derive(Debug)]
struct EmbeddingBagGradient {
    forward: EmbeddingBag,
    sparse: bool,
}

impl Operator for EmbeddingBagGradient {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (grad, inputs) = (inputs[0], &inputs[1..]);
        inputs[0].require_dtype("the table", &[DType::F32, DType::F64])?;
        let pooled = self.forward.infer(inputs)?.swap_remove(0);
        grad.require_dtype("grad", &[pooled.dtype])?;
        ensure!(
            *grad.shape == *pooled.shape,
            Value,
            "grad has shape {:?}, but the result has shape {:?}",
            grad.shape,
            pooled.shape
        );
        let mut types = single(pooled)?;
        types[0].shape[0] = if self.sparse { inputs[1].len() } else { inputs[0].shape[0] };
        types.extend(inputs.get(3).map(|weights| weights.with_shape(weights.shape)));
        Ok(types)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (grad, inputs) = (inputs[0], &inputs[1..]);
        let offsets = EmbeddingBag::checked_offsets(cx, inputs)?;
        if grad.is_empty() {
            outputs.iter_mut().for_each(|out| out.as_bytes_mut().fill(0));
            return Ok(());
        }
        match_dtype!(grad.dtype(), T in floats => {
            let bags = self.forward.bags::<T>(inputs, &offsets);
            self.fill(sized_for_rows(cx, &bags), bags, inputs[0].values(), grad.values(), outputs);
        });
        Ok(())
    }
}

impl EmbeddingBagGradient {
    fn fill<T: Real + Pod + Send + Sync>(
        &self,
        cx: Context,
        bags: Bags<T>,
        table: &[T],
        grad: &[T],
        outputs: &mut [TensorViewMut],
    ) {
        let rows = outputs[0].values();
        if self.sparse {
            for_each_run(cx, bags, grad, (rows, bags.width), |bags, grad, out| {
                bags.key_grads(cx.isa, grad, out);
            });
        } else {
            // Each thread reads every key and adds only to its own rows, in the order of the keys.
            cx.uncut().for_each_share(rows, bags.width, |first_row, share| {
                share.fill(T::zeroed());
                bags.add_table_grad(cx.isa, grad, first_row, share);
            });
        }
        if let Some(weights) = outputs.get_mut(1) {
            for_each_run(cx, bags, grad, (weights.values(), 1), |bags, grad, out| {
                bags.weight_grads(cx.isa, table, grad, out);
            });
        }
    }
}

/// A context sized for visiting the row of every key.
fn sized_for_rows<'a, T>(cx: Context<'a>, bags: &Bags<T>) -> Context<'a> {
    cx.sized_for(bags.offsets[bags.offsets.len() - 1].saturating_mul(1 + bags.width / 16))
}

/// Shares out the bags, with their rows of `grad`, and `per_key` elements of `out` for each key.
fn for_each_run<T: Copy + Send + Sync>(
    cx: Context,
    bags: Bags<T>,
    grad: &[T],
    (mut out, per_key): (&mut [T], usize),
    work: impl Fn(Bags<T>, &[T], &mut [T]) + Sync,
) {
    let tasks = lengths::runs(bags.offsets, cx.threads).map_while(|(first_bag, offsets)| {
        let out = out.split_off_mut(..(offsets[offsets.len() - 1] - offsets[0]) * per_key)?;
        Some((Bags { offsets, ..bags }, &grad[first_bag * bags.width..], out))
    });
    cx.for_each(tasks, |(bags, grad, out)| work(bags, grad, out));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::embedding_bag;

    /// The change in `loss` for a unit step in each element, which is exact for a linear function.
    fn differences(at: &Tensor, loss: impl Fn(TensorView) -> f64) -> Vec<f64> {
        let stepped = |index: usize| {
            let mut moved = at.clone();
            moved.view_mut().values::<f64>()[index] += 1.0;
            loss(moved.view()) - loss(at.view())
        };
        (0..at.len()).map(stepped).collect()
    }

    #[test]
    fn gradients_match_finite_differences() -> Result<()> {
        let table = Tensor::new(&[3, 2], vec![1.0, -2.0, 0.5, 3.0, 4.0, -1.5])?;
        let (keys, lengths) = (Tensor::vector(vec![2, 0, 2]), Tensor::vector(vec![2, 0, 1]));
        let weights = Tensor::vector(vec![0.25, -1.0, 3.0]);
        let grad = Tensor::new(&[3, 2], vec![1.0, 2.0, 3.0, 4.0, -5.0, 6.0])?;
        let (keys, lengths, grad) = (keys.view(), lengths.view(), grad.view());
        let loss = |table: TensorView, pooling: Pooling| -> f64 {
            let pooled = embedding_bag(table, keys, lengths, pooling).unwrap();
            pooled.view().values::<f64>().iter().zip(grad.values::<f64>()).map(|(y, g)| y * g).sum()
        };
        for pooling in [Pooling::Sum, Pooling::Mean, Pooling::WeightedSum(weights.view())] {
            let expected = differences(&table, |table| loss(table, pooling));
            let (dense, of_weights) =
                embedding_bag_grad(table.view(), keys, lengths, pooling, grad)?;
            assert_eq!(dense.as_slice::<f64>()?, expected);

            let (sparse, _) =
                embedding_bag_sparse_grad(table.view(), keys, lengths, pooling, grad)?;
            let rows = sparse.as_slice::<f64>()?;
            assert_eq!(
                [rows[2], rows[3], 0.0, 0.0, rows[0] + rows[4], rows[1] + rows[5]],
                *expected
            );

            let expected = matches!(pooling, Pooling::WeightedSum(_)).then(|| {
                differences(&weights, |weights| loss(table.view(), Pooling::WeightedSum(weights)))
            });
            assert_eq!(of_weights.map(|grad| grad.view().values::<f64>().to_vec()), expected);
        }
        Ok(())
    }
}
