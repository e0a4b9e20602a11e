//! The gradient of a codebook.

use demitasse_kernels::sum_by_code;

use super::{as_codes, check_codes, check_types};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, evaluate_one, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// The fewest codes that are summed as one task.
const MIN_CHUNK: usize = 1 << 16;

/// The fewest codes of a task for each entry, which keeps the tasks' tables small beside the input.
const MIN_CODES_PER_ENTRY: usize = 32;

/// The gradient of [`decode`](crate::decode)'s codebook: for each entry, the sum of `grad` over the
/// places that have its code.
///
/// `grad` is float32, with as many elements as `codes`. The sums are kept in float64 and rounded
/// once. Only the shape of `codebook` matters.
pub fn decode_grad(codebook: TensorView, codes: TensorView, grad: TensorView) -> Result<Tensor> {
    evaluate_one(Context::current()?, &DecodeGradient, &[codebook, codes, grad])
}

/// Inputs: a codebook, some tensors of codes, and then the gradient of each one's decoded values.
#[derive(Debug)]
pub(crate) struct DecodeGradient;

impl Operator for DecodeGradient {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let count = inputs.len();
        ensure!(
            count >= 3 && count % 2 == 1,
            Value,
            "the number of inputs is {count}, but must be odd and at least 3"
        );
        let (book, (codes, grads)) = (&inputs[0], inputs[1..].split_at(count / 2));
        check_types(book, codes)?;
        for (codes, grad) in codes.iter().zip(grads) {
            grad.require_dtype("grad", &[DType::F32])?;
            ensure!(
                grad.len() == codes.len(),
                Value,
                "grad has shape {:?}, but must have as many elements as codes of shape {:?}",
                grad.shape,
                codes.shape
            );
        }
        single(book.with_shape(book.shape))
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let (entries, (codes, grads)) = (inputs[0].len(), inputs[1..].split_at(inputs.len() / 2));
        check_codes(cx, entries, codes)?;
        let mut totals = cx.zeros(DType::F64, &[entries])?;
        let mut totals = totals.view_mut();
        for (&codes, grad) in codes.iter().zip(grads) {
            accumulate(cx, codes, grad.values(), totals.values())?;
        }
        for (out, &mut total) in outputs[0].values::<f32>().iter_mut().zip(totals.values::<f64>()) {
            *out = total as f32;
        }
        Ok(())
    }
}

/// Adds `grad` to `totals` by code. Neither the chunks nor their order depends on the threads.
fn accumulate(mut cx: Context, codes: TensorView, grad: &[f32], totals: &mut [f64]) -> Result<()> {
    let (codes, entries) = (as_codes(codes), totals.len());
    let chunk = MIN_CHUNK.max(entries.saturating_mul(MIN_CODES_PER_ENTRY));
    if grad.len() <= chunk {
        sum_by_code(cx.isa, codes, grad, totals);
        return Ok(());
    }
    // A cache line of padding keeps two threads from writing to the same one.
    let stride = entries + 8;
    let mut tables = cx.zeros(DType::F64, &[grad.len().div_ceil(chunk), stride])?;
    let mut tables = tables.view_mut();
    let tasks = grad.chunks(chunk).zip(tables.values().chunks_mut(stride)).enumerate();
    cx.sized_for(grad.len() / 2).for_each(tasks, |(index, (grad, table))| {
        sum_by_code(cx.isa, codes.part(index * chunk, grad.len()), grad, &mut table[..entries]);
    });
    for table in tables.values::<f64>().chunks(stride) {
        totals.iter_mut().zip(table).for_each(|(total, sum)| *total += sum);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode;

    #[test]
    fn the_gradient_matches_finite_differences() {
        let (codes, grad) = (Tensor::vector(vec![2u16, 0, 2, 2]), [0.5f32, -3.0, 1.25, 4.0]);
        let loss = |book: [f32; 3]| -> f32 {
            let decoded = decode(TensorView::new(&[3], &book).unwrap(), codes.view()).unwrap();
            decoded.as_slice::<f32>().unwrap().iter().zip(grad).map(|(y, grad)| y * grad).sum()
        };
        let book = [1.0, 2.0, 3.0];
        let differences = [0, 1, 2].map(|entry| {
            let mut moved = book;
            moved[entry] += 0.25;
            (loss(moved) - loss(book)) / 0.25
        });
        let (book, grad) = (Tensor::vector(book.to_vec()), Tensor::vector(grad.to_vec()));
        let actual = decode_grad(book.view(), codes.view(), grad.view()).unwrap();
        assert_eq!(actual.as_slice::<f32>().unwrap(), differences);
    }

    #[test]
    fn chunks_add_up_to_the_same_bits_in_every_context() {
        let len = 3 * MIN_CHUNK + 5;
        let codes: Vec<u8> = (0..len).map(|i| (i % 7) as u8).collect();
        let grad: Vec<f32> = (0..len).map(|i| (i % 1001) as f32 / 8.0).collect();
        let mut expected = [0.0; 7];
        codes.iter().zip(&grad).for_each(|(&c, &g)| expected[usize::from(c)] += f64::from(g));
        let inputs = [Tensor::vector(vec![0f32; 7]), Tensor::vector(codes), Tensor::vector(grad)];
        for cx in Context::all() {
            let sums = evaluate_one(cx, &DecodeGradient, &inputs.each_ref().map(Tensor::view));
            assert_eq!(sums.unwrap().as_slice::<f32>().unwrap(), expected.map(|sum| sum as f32));
        }
    }
}
