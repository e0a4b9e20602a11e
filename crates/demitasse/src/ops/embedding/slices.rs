//! Bags that a file gives by where each starts and ends.

use demitasse_kernels::Keys;

use super::pool::Lookup;
use super::shares::Cells;
use super::table::{EmbeddingTable, decoded_type};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::shape::integers;
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The sum or the mean of each bag of rows, or zeros for an empty one. Inputs: the rows, and then the
/// bounds: a list of starts, a list of ends, and how many of those are bags.
#[derive(Debug)]
pub(crate) struct SumSlices {
    pub mean: bool,
}

/// The number of bags, from the bounds at the end of `inputs`.
pub(super) fn count_bags(inputs: &[Operand]) -> Result<usize> {
    let [starts, ends, count] = exactly(&inputs[inputs.len() - 3..])?;
    let count = match integers(count, "the number of bags")?[..] {
        [count] => count.max(0) as usize,
        ref other => bail!(Value, "the number of bags is {other:?}, but must be one number"),
    };
    for list in [starts, ends] {
        list.require_dtype("the list of offsets", &[DType::I32, DType::I64])?;
        let [len] = list.dims("the list of offsets")?;
        ensure!(count <= len, Value, "there are {count} bags, but only offsets for {len}");
    }
    Ok(count)
}

/// Where each of `count` bags starts among `len` keys, and then where the last one ends.
pub(super) fn offsets(inputs: &[TensorView], count: usize, len: usize) -> Result<Vec<usize>> {
    let [starts, ends, _] = exactly(&inputs[inputs.len() - 3..])?;
    let (starts, ends) = (starts.to_integers("offsets")?, ends.to_integers("offsets")?);
    let mut offsets = vec![starts.first().map_or(0, |&first| first as usize)];
    for (bag, (&start, &end)) in starts.iter().zip(&ends).take(count).enumerate() {
        ensure!(
            start >= 0 && start as usize == offsets[bag] && (start..=len as i64).contains(&end),
            Value,
            "bag {bag} is from offset {start} to {end}, but the offsets must rise within the {len} keys"
        );
        offsets.push(end as usize);
    }
    Ok(offsets)
}

impl Operator for SumSlices {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let mut sums = decoded_type(inputs[0], None)?;
        sums.shape[0] = count_bags(inputs)?;
        single(sums)
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let len = inputs[0].shape()[0];
        let offsets = offsets(inputs, outputs[0].shape()[0], len)?;
        let mut keys = cx.zeros(DType::I64, &[len])?;
        (0i64..).zip(keys.view_mut().values()).for_each(|(row, key)| *key = row);
        let cells =
            Cells { tables: &[EmbeddingTable::new(inputs[0]).checked()?], offsets: &offsets };
        let keys = Keys::I64(keys.view().values());
        Lookup { cells, keys, weights: None, mean: self.mean }.pool(cx, &mut outputs[0]);
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::SumSlices { mean: self.mean }
    }
}
