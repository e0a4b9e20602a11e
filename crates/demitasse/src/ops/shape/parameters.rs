//! Reading the inputs that are lists of sizes or of axes.

use crate::error::{Result, bail, ensure};
use crate::limits::MAX_TERMINALS;
use crate::ops::{Operand, resolve_axis};
use crate::tensor::Shape;

/// The first input, and the second if there is one.
pub(crate) fn with_optional<T: Copy>(inputs: &[T]) -> Result<(T, Option<T>)> {
    match *inputs {
        [first] => Ok((first, None)),
        [first, second] => Ok((first, Some(second))),
        _ => bail!(Value, "the number of inputs is {}, but must be 1 or 2", inputs.len()),
    }
}

/// The values of a vector, or a scalar, of any integer type.
pub(crate) fn integers(list: Operand, name: &str) -> Result<Vec<i64>> {
    ensure!(list.rank() <= 1, Value, "{name} has shape {:?}, but must be a list", list.shape);
    // The longest that makes sense has a size for each output of a split.
    let len = list.len();
    ensure!(
        len <= MAX_TERMINALS,
        Value,
        "{name} has {len} numbers, but the limit is {MAX_TERMINALS}"
    );
    list.values()?.to_integers(name)
}

/// For each of `rank` axes, whether `axes` names it. None may be named twice.
pub(crate) fn marked_axes(axes: &[i64], rank: usize) -> Result<Vec<bool>> {
    let mut is_marked = vec![false; rank];
    for &axis in axes {
        let is_repeated = std::mem::replace(&mut is_marked[resolve_axis(axis, rank)?], true);
        ensure!(!is_repeated, Value, "axes is {axes:?}, which names axis {axis} twice");
    }
    Ok(is_marked)
}

/// The product of the sizes before `axis`, its own size, and the product of those after it.
pub(crate) fn around_axis(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// The axes that a list names, in its order. An empty list stands for the first `count`.
pub(crate) fn listed_axes(axes: &[i64], count: usize, rank: usize) -> Result<Shape> {
    if axes.is_empty() {
        ensure!(count <= rank, Value, "{count} axes are given, but the input has {rank}");
        return Ok((0..count).collect());
    }
    marked_axes(axes, rank)?;
    axes.iter().map(|&axis| resolve_axis(axis, rank)).collect()
}
