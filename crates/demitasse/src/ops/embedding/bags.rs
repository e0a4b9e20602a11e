//! Pooled lookups in many tables at once.

use smallvec::SmallVec;

use super::bag::{Pooling, check_weights};
use super::pool::{Lookup, check_keys};
use super::shares::Cells;
use super::table::{Checked, EmbeddingTable};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::ops::keys::{as_keys, check_key_type};
use crate::ops::{Operand, lengths};
use crate::tensor::{DType, Tensor, TensorView};

/// Looks keys up in several tables, and gives a row for each bag, with the tables' sums side by side.
///
/// `keys` and `lengths` are as for [`embedding_bag`](crate::embedding_bag), and so are any weights:
/// first those of all the bags of the first table, then those of the second, and so on. Every table
/// has equally many bags. The result and the weights are float32, unless all the tables are float64.
///
/// Only the rows that the keys name are read, and a few bytes near them or at a table's end. So a
/// table that is mapped from a file may be larger than memory.
///
/// ```
/// use demitasse::{EmbeddingTable, Pooling, Tensor, embedding_bags, quantize_rows};
///
/// let users = Tensor::new(&[2, 1], vec![1.0f32, 10.0])?;
/// let items = quantize_rows(Tensor::new(&[1, 2], vec![0.0f32, 15.0])?.view(), 4)?;
/// let tables = [EmbeddingTable::new(users.view()), EmbeddingTable::packed(items.view(), 4)];
/// let (keys, lengths) = (Tensor::new(&[3], vec![0, 1, 0])?, Tensor::new(&[2], vec![2, 1])?);
/// let sums = embedding_bags(&tables, keys.view(), lengths.view(), Pooling::Sum)?;
/// assert_eq!(sums.as_slice::<f32>()?, [11.0, 0.0, 15.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn embedding_bags(
    tables: &[EmbeddingTable],
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
) -> Result<Tensor> {
    look_up(Context::current()?, tables, keys, lengths, pooling)
}

fn look_up(
    cx: Context,
    tables: &[EmbeddingTable],
    keys: TensorView,
    lengths: TensorView,
    pooling: Pooling,
) -> Result<Tensor> {
    let count = tables.len();
    let tables = check_tables(tables)?;
    let (dtype, weights) = (tables[0].dtype, pooling.weights());
    check_key_type(&keys.into())?;
    Operand::from(lengths).require_dtype("lengths", &[DType::I32])?;
    let ([key_count], [cell_count]) =
        (Operand::from(keys).dims("keys")?, Operand::from(lengths).dims("lengths")?);
    weights.map_or(Ok(()), |weights| check_weights(weights.into(), dtype, key_count))?;
    ensure!(
        cell_count.is_multiple_of(count),
        Value,
        "there are {cell_count} lengths, but each of the {count} tables must have equally many"
    );

    let (keys, lengths, bags) = (as_keys(keys), lengths.values::<i32>(), cell_count / count);
    let offsets = lengths::offsets(lengths, key_count)
        .map_err(|error| blame_lengths(error, lengths, count, key_count))?;
    let cells = Cells { tables: &tables, offsets: &offsets };
    for (index, (table, offsets)) in cells.by_table().enumerate() {
        check_keys(cx, keys, offsets[0]..offsets[bags], table.rows)
            .map_err(|error| in_table(error, index, count))?;
    }
    let width = tables.iter().map(|table| table.width).fold(0, usize::saturating_add);
    let mut out = Tensor::zeros(dtype, &[bags, width])?;
    let mean = matches!(pooling, Pooling::Mean);
    Lookup { cells, keys, weights, mean }.pool(cx, &mut out.view_mut());
    Ok(out)
}

fn check_tables<'a>(tables: &[EmbeddingTable<'a>]) -> Result<SmallVec<[Checked<'a>; 4]>> {
    ensure!(!tables.is_empty(), Value, "there are no tables, but there must be at least one");
    let mut checked = SmallVec::<[Checked; 4]>::with_capacity(tables.len());
    for (index, table) in tables.iter().enumerate() {
        checked.push(table.checked().map_err(|error| in_table(error, index, tables.len()))?);
        ensure!(
            checked[index].dtype == checked[0].dtype,
            Type,
            "tables[{index}] is {} and tables[0] is {}, but all or none must be float64",
            table.rows.dtype(),
            tables[0].rows.dtype()
        );
    }
    Ok(checked)
}

/// Names the table, if there is a choice.
fn in_table(error: Error, index: usize, count: usize) -> Error {
    if count > 1 { error.within(format_args!("tables[{index}]")) } else { error }
}

/// Finds the table that has a negative length, or else the one at which the keys are found not to fit.
fn blame_lengths(error: Error, lengths: &[i32], tables: usize, keys: usize) -> Error {
    let bags = lengths.len() / tables;
    if tables == 1 || bags == 0 {
        return error;
    }
    if let Some(at) = lengths.iter().position(|&length| length < 0) {
        return in_table(error, at / bags, tables);
    }
    let (mut total, mut read) = (0usize, 0);
    while total <= keys && read < tables {
        let own = lengths[read * bags..][..bags].iter().map(|&length| length as usize);
        (total, read) = (own.fold(total, usize::saturating_add), read + 1);
    }
    let message =
        format!("the lengths up to this table's last add up to {total}, but there are {keys} keys");
    in_table(Error::new(ErrorKind::Value, message), read - 1, tables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_threads_fills_every_cell() -> Result<()> {
        let widths = [3, 0, 40, 1, 16];
        let value = |table: usize, at: usize| (table * 100 + at % 50) as f32;
        let tensors = widths.iter().enumerate().map(|(table, &width)| {
            Tensor::new(&[7, width], (0..7 * width).map(|at| value(table, at)).collect())
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let tables: Vec<_> = tensors.iter().map(|rows| EmbeddingTable::new(rows.view())).collect();
        for bags in [1, 2, 9] {
            let lengths: Vec<i32> = (0..5 * bags).map(|at| at as i32 * 1237 % 3000).collect();
            let keys: Vec<i32> = (0..lengths.iter().sum()).map(|at| at % 11 % 7).collect();
            let (mut expected, mut rest) = (vec![0.0; bags * 60], &keys[..]);
            for (cell, &length) in lengths.iter().enumerate() {
                let (table, bag) = (cell / bags, cell % bags);
                let (start, width) =
                    (bag * 60 + widths[..table].iter().sum::<usize>(), widths[table]);
                for &key in rest.split_off(..length as usize).unwrap() {
                    for column in 0..width {
                        expected[start + column] += value(table, key as usize * width + column);
                    }
                }
            }
            let (keys, lengths) = (Tensor::vector(keys), Tensor::vector(lengths));
            for cx in Context::all() {
                let sums = look_up(cx, &tables, keys.view(), lengths.view(), Pooling::Sum)?;
                assert_eq!(sums.as_slice::<f32>()?, expected);
            }
        }
        Ok(())
    }
}
