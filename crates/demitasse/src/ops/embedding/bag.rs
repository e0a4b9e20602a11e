//! Pooled lookups: one sum of a table's rows for each bag of keys.

use bytemuck::Pod;
use demitasse_kernels::Bags;

use super::pool::{Lookup, check_keys};
use super::shares::Cells;
use super::table::{EmbeddingTable, decoded_type};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::keys::{as_keys, check_key_type};
use crate::ops::lengths;
use crate::ops::{List, Operand, Operator, evaluate_into, evaluate_one, exactly, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// How [`embedding_bag`] combines the rows of a bag.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Pooling<'a> {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// Their sum, each times its key's weight. The weights have the result's type.
    WeightedSum(TensorView<'a>),
}

impl<'a> Pooling<'a> {
    pub(super) fn weights(self) -> Option<TensorView<'a>> {
        if let Self::WeightedSum(weights) = self { Some(weights) } else { None }
    }
}

/// Looks keys up in a table, and gives one row for each bag. An empty bag gives zeros.
///
/// `table` has rows of any shape. It is float32, float64, or float16, which is summed as float32.
/// `keys` is int32 or int64, and each must be in `0..rows`. `lengths` is int32, and cuts the keys into
/// consecutive bags. Both are 1-d. [`embedding_bags`](crate::embedding_bags) also takes packed rows
/// and padding.
///
/// ```
/// use demitasse::{Pooling, Tensor, embedding_bag};
///
/// let table = Tensor::new(&[3, 1], vec![1.0f32, 10.0, 100.0])?;
/// let (keys, lengths) = (Tensor::new(&[3], vec![2i64, 0, 1])?, Tensor::new(&[3], vec![2i32, 0, 1])?);
/// let sums = embedding_bag(table.view(), keys.view(), lengths.view(), Pooling::Sum)?;
/// assert_eq!(sums.as_slice::<f32>()?, [101.0, 0.0, 10.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn embedding_bag(
    table: TensorView,
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
) -> Result<Tensor> {
    let (op, inputs) = EmbeddingBag::with_inputs([table, keys, lengths], pooling);
    evaluate_one(Context::current()?, &op, &inputs)
}

/// Like [`embedding_bag`], into `out`, which is left as it was if the call is refused.
pub fn embedding_bag_into(
    table: TensorView,
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
    out: TensorViewMut,
) -> Result<()> {
    let (op, inputs) = EmbeddingBag::with_inputs([table, keys, lengths], pooling);
    evaluate_into(Context::current()?, &op, &inputs, out)
}

/// Inputs: a table, keys, lengths, and optionally a weight for each key.
#[derive(Debug)]
pub(crate) struct EmbeddingBag {
    pub mean: bool,
    /// The width of the codes, if the rows are packed.
    pub bits: Option<u32>,
}

impl EmbeddingBag {
    pub(super) fn with_inputs<'a>(
        required: [TensorView<'a>; 3],
        pooling: Pooling<'a>,
    ) -> (Self, List<TensorView<'a>>) {
        let mut inputs = List::from_slice(&required);
        inputs.extend(pooling.weights());
        (Self { mean: matches!(pooling, Pooling::Mean), bits: None }, inputs)
    }

    /// Checks the values of the keys and lengths, and gives the bags' offsets.
    pub(super) fn checked_offsets(cx: Context, inputs: &[TensorView]) -> Result<Vec<usize>> {
        let (rows, keys) = (inputs[0].shape()[0], inputs[1]);
        let offsets = lengths::offsets(inputs[2].values(), keys.len())?;
        check_keys(cx, as_keys(keys), 0..keys.len(), rows)?;
        Ok(offsets)
    }

    pub(super) fn bags<'a, T: Pod>(
        &self,
        inputs: &[TensorView<'a>],
        offsets: &'a [usize],
    ) -> Bags<'a, T> {
        Bags {
            keys: as_keys(inputs[1]),
            offsets,
            weights: inputs.get(3).map(TensorView::values),
            mean: self.mean,
            width: inputs[0].shape()[1..].iter().product(),
        }
    }
}

impl Operator for EmbeddingBag {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([table, keys, lengths] | [table, keys, lengths, _]) = inputs else {
            bail!(Value, "the number of inputs is {}, but must be 3 or 4", inputs.len());
        };
        let mut pooled = decoded_type(*table, self.bits)?;
        check_key_type(keys)?;
        lengths.require_dtype("lengths", &[DType::I32])?;
        let ([count], [bags]) = (keys.dims("keys")?, lengths.dims("lengths")?);
        inputs.get(3).map_or(Ok(()), |&weights| check_weights(weights, pooled.dtype, count))?;
        pooled.shape[0] = bags;
        single(pooled)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let table = EmbeddingTable { bits: self.bits, ..EmbeddingTable::new(inputs[0]) };
        let cells =
            Cells { tables: &[table.checked()?], offsets: &Self::checked_offsets(cx, inputs)? };
        let (keys, weights) = (as_keys(inputs[1]), inputs.get(3).copied());
        Lookup { cells, keys, weights, mean: self.mean }.pool(cx, &mut outputs[0]);
        Ok(())
    }
}

/// Checks that there is a weight of type `dtype` for each of `count` keys.
pub(super) fn check_weights(weights: Operand, dtype: DType, count: usize) -> Result<()> {
    weights.require_dtype("weights", &[dtype])?;
    let shape = weights.shape;
    ensure!(shape == [count], Value, "weights has shape {shape:?}, but there are {count} keys");
    Ok(())
}

/// Inputs: rows, and lengths that cut them into bags. It is a lookup of each row in turn.
#[derive(Debug)]
pub(crate) struct LengthsSum;

impl LengthsSum {
    const LOOKUP: EmbeddingBag = EmbeddingBag { mean: false, bits: None };
}

impl Operator for LengthsSum {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [rows, lengths] = exactly(inputs)?;
        let keys = TensorType::new(DType::I64, rows.shape.get(..1).unwrap_or_default());
        Self::LOOKUP.infer(&[rows, Operand::from(&keys), lengths])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (rows, lengths, count) = (inputs[0], inputs[1], inputs[0].shape()[0]);
        if rows.shape()[1..].contains(&0) {
            // Empty rows take no memory, so there may be too many to make keys for.
            return lengths::offsets(lengths.values(), count).map(drop);
        }
        let keys = Tensor::vector((0..count as i64).collect());
        Self::LOOKUP.run(cx, &[rows, keys.view(), lengths], outputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn means(keys: Vec<i64>, lengths: Vec<i32>) -> Result<Tensor> {
        let table = Tensor::new(&[2, 1], vec![1f32, 2.0])?;
        let (keys, lengths) = (Tensor::vector(keys), Tensor::vector(lengths));
        embedding_bag(table.view(), keys.view(), lengths.view(), Pooling::Mean)
    }

    #[test]
    fn the_mean_of_an_empty_bag_is_zero() {
        let means = means(vec![1, 0], vec![0, 2, 0]).unwrap();
        assert_eq!(means.as_slice::<f32>().unwrap(), [0.0, 1.5, 0.0]);
    }

    #[test]
    fn a_key_does_not_count_from_the_end() {
        let error = means(vec![0, -1], vec![2]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
        assert_eq!(error.to_string(), "keys[1] is -1, but the table has 2 rows");
    }
}
