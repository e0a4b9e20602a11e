//! Putting the shards' rows back in the order of the keys.

use super::route::{Route, Routes};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, evaluate_into, evaluate_one, single};
use crate::tensor::{Tensor, TensorType, TensorView, TensorViewMut};

/// Undoes [`partition`](crate::partition): row `i` of the result is the next unused row of the part
/// of the shard of `keys[i]`.
///
/// `keys` is 1-d and not packed. There is a part for each shard, with a row for each of its keys.
///
/// ```
/// use demitasse::{Tensor, gather_by_key};
///
/// let keys = Tensor::new(&[3], vec![7i64, 4, -1])?;
/// let (even, odd) = (Tensor::new(&[1], vec![40u8])?, Tensor::new(&[2], vec![70u8, 10])?);
/// let rows = gather_by_key(keys.view(), &[even.view(), odd.view()])?;
/// assert_eq!(rows.as_slice::<u8>()?, [70, 40, 10]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn gather_by_key(keys: TensorView, parts: &[TensorView]) -> Result<Tensor> {
    with_inputs(keys, parts, |cx, inputs| evaluate_one(cx, &GatherByKey, inputs))
}

/// Like [`gather_by_key`], into `out`, which is left as it was if the call is refused.
pub fn gather_by_key_into(
    keys: TensorView,
    parts: &[TensorView],
    out: TensorViewMut,
) -> Result<()> {
    with_inputs(keys, parts, |cx, inputs| evaluate_into(cx, &GatherByKey, inputs, out))
}

/// The gradient of each part of [`gather_by_key`]: the rows of `grad`, split as the keys are.
pub fn gather_by_key_grad(
    keys: TensorView,
    grad: TensorView,
    shards: usize,
) -> Result<Vec<Tensor>> {
    let [count] = Operand::from(keys).dims("keys")?;
    ensure!(
        grad.shape().first() == Some(&count),
        Value,
        "grad has shape {:?}, but must have a row for each of {count} keys",
        grad.shape()
    );
    let parts = super::partition(keys, &[grad], shards, false)?;
    Ok(parts.into_iter().map(|mut part| part.swap_remove(1)).collect())
}

fn with_inputs<R>(
    keys: TensorView,
    parts: &[TensorView],
    call: impl FnOnce(Context, &[TensorView]) -> Result<R>,
) -> Result<R> {
    let cx = Context::current()?;
    let routes = Route::evaluate(cx, keys, parts.len())?;
    call(cx, &[&[routes[0].view(), routes[1].view(), keys], parts].concat())
}

/// Inputs: the outputs of [`Route`], keys, and a part for each shard.
#[derive(Debug)]
pub(crate) struct GatherByKey;

impl Operator for GatherByKey {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([keys], first) = (inputs[2].dims("keys")?, inputs[3]);
        for (index, part) in inputs[3..].iter().enumerate() {
            let Operand { dtype, shape, .. } = *part;
            ensure!(part.rank() > 0, Value, "part {index} has shape [], but must have an axis");
            ensure!(
                dtype == first.dtype,
                Type,
                "part {index} is {dtype}, but part 0 is {}",
                first.dtype
            );
            ensure!(
                shape[1..] == first.shape[1..],
                Value,
                "part {index} has rows of shape {:?}, but part 0 has rows of shape {:?}",
                &shape[1..],
                &first.shape[1..]
            );
        }
        let rows = inputs[3..].iter().fold(0, |rows, part| part.shape[0].saturating_add(rows));
        ensure!(
            rows == keys,
            Value,
            "the parts have {rows} rows in all, but there are {keys} keys"
        );
        let mut gathered = first.with_shape(first.shape);
        gathered.shape[0] = keys;
        single(gathered)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (routes, parts) = (Routes::new(inputs[0], inputs[1]), &inputs[3..]);
        for (shard, part) in parts.iter().enumerate() {
            let (rows, keys) = (part.shape()[0], routes.count(shard));
            ensure!(
                rows == keys,
                Value,
                "part {shard} has {rows} rows, but its shard has {keys} keys"
            );
        }
        let mut out = outputs[0].as_bytes_mut();
        if out.is_empty() {
            return Ok(());
        }
        let (row, cx) = (out.len() / routes.keys, cx.sized_for(routes.keys / 2 + out.len() / 16));
        let mut parts: Vec<&[u8]> = parts.iter().map(TensorView::as_bytes).collect();
        let tasks = routes.chunks().map_while(|chunk| {
            let sized = parts.iter_mut().zip(chunk.part_sizes(row));
            let parts: Vec<_> = sized.map_while(|(part, size)| part.split_off(..size)).collect();
            Some((chunk.ids, parts, out.split_off_mut(..chunk.len * row)?))
        });
        cx.for_each(tasks, |(ids, parts, out)| ids.merge(&parts, out));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_must_fit_its_own_keys() {
        let (keys, part) = (Tensor::vector(vec![0, 0]), Tensor::vector(vec![1f32]));
        let error = gather_by_key(keys.view(), &[part.view(); 2]).unwrap_err();
        assert_eq!(error.to_string(), "part 0 has 1 rows, but its shard has 2 keys");
    }

    #[test]
    fn the_gradient_matches_finite_differences() {
        let (keys, grad) = (Tensor::vector(vec![3, -2, 1]), Tensor::vector(vec![0.5, -3.0, 7.0]));
        let loss = |values: [f64; 3]| -> f64 {
            let parts = [&values[..1], &values[1..]].map(|part| Tensor::vector(part.to_vec()));
            let rows = gather_by_key(keys.view(), &parts.each_ref().map(Tensor::view)).unwrap();
            rows.view()
                .values::<f64>()
                .iter()
                .zip(grad.view().values::<f64>())
                .map(|(y, g)| y * g)
                .sum()
        };
        let steps = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]];
        let parts = gather_by_key_grad(keys.view(), grad.view(), 2).unwrap();
        let actual = [parts[0].as_slice::<f64>().unwrap(), parts[1].as_slice().unwrap()].concat();
        assert_eq!(actual, steps.map(|step| loss(step) - loss([0.0; 3])));
    }
}
