//! The public functions.

use super::{Scatter, ScatterGradient};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{Operator, evaluate, evaluate_one};
use crate::tensor::{Tensor, TensorType, TensorView, TensorViewMut};

/// A copy of `x` in which row `index[i]` is replaced by `updates[i]`.
///
/// `index` is of any integer type, with shape `[n]` or `[n, 1]`, or is a scalar that names one row.
/// A negative entry counts from the end. A row that is named more than once gets its last update
/// if `overwrite` is set, and otherwise the sum of its updates.
///
/// ```
/// use demitasse::{Tensor, scatter};
///
/// let x = Tensor::new(&[2], vec![9, 9])?;
/// let (index, updates) = (Tensor::new(&[2], vec![0, 0])?, Tensor::new(&[2], vec![1, 2])?);
/// assert_eq!(scatter(x.view(), index.view(), updates.view(), true)?.as_slice::<i32>()?, [2, 9]);
/// assert_eq!(scatter(x.view(), index.view(), updates.view(), false)?.as_slice::<i32>()?, [3, 9]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn scatter(
    x: TensorView,
    index: TensorView,
    updates: TensorView,
    overwrite: bool,
) -> Result<Tensor> {
    evaluate_one(Context::current()?, &Scatter::rows(overwrite), &[x, index, updates])
}

/// Like [`scatter`], but changes `x`, at a cost that follows the updates alone. After an error, `x`
/// is as it was.
pub fn scatter_in_place(
    x: TensorViewMut,
    index: TensorView,
    updates: TensorView,
    overwrite: bool,
) -> Result<()> {
    in_place(&Scatter::rows(overwrite), x, index, updates)
}

/// The gradients of [`scatter`]'s `x` and `updates`, from `grad`, that of its result.
///
/// The first is `grad` with the named rows set to zero, and the second is those rows of `grad`. So
/// an update that a later one overwrote still gets its row's gradient.
pub fn scatter_grad(index: TensorView, grad: TensorView) -> Result<(Tensor, Tensor)> {
    gradients(&ScatterGradient::ROWS, index, grad)
}

/// A copy of `x` with `updates` added to the slices that `index` names, in the order of `index`.
///
/// `index` has shape `[outer.., k]`, and holds coordinates on the first `k` axes of `x`. A negative
/// one counts from the end. `updates` has the axes `outer`, then the other axes of `x`. Integers
/// wrap on overflow.
///
/// ```
/// use demitasse::{Tensor, scatter_nd_add};
///
/// let x = Tensor::new(&[2, 2], vec![1f32; 4])?;
/// let index = Tensor::new(&[2, 2], vec![1, 0, -1, 0])?;
/// let updates = Tensor::new(&[2], vec![2f32, 4.0])?;
/// let y = scatter_nd_add(x.view(), index.view(), updates.view())?;
/// assert_eq!(y.as_slice::<f32>()?, [1.0, 1.0, 7.0, 1.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn scatter_nd_add(x: TensorView, index: TensorView, updates: TensorView) -> Result<Tensor> {
    evaluate_one(Context::current()?, &Scatter::ND_ADD, &[x, index, updates])
}

/// Like [`scatter_nd_add`], but changes `x`, at a cost that follows the updates alone. After an
/// error, `x` is as it was.
pub fn scatter_nd_add_in_place(
    x: TensorViewMut,
    index: TensorView,
    updates: TensorView,
) -> Result<()> {
    in_place(&Scatter::ND_ADD, x, index, updates)
}

/// The gradients of [`scatter_nd_add`]'s `x` and `updates`, from `grad`, that of its result: a copy
/// of `grad`, and its named slices.
pub fn scatter_nd_add_grad(index: TensorView, grad: TensorView) -> Result<(Tensor, Tensor)> {
    gradients(&ScatterGradient::ND_ADD, index, grad)
}

fn in_place(op: &Scatter, x: TensorViewMut, index: TensorView, updates: TensorView) -> Result<()> {
    let x_type = TensorType::new(x.dtype(), x.shape());
    op.infer(&[(&x_type).into(), index.into(), updates.into()])?;
    op.run(Context::current()?, &[TensorView::hollow(&x_type), index, updates], &mut [x])
}

fn gradients(
    op: &ScatterGradient,
    index: TensorView,
    grad: TensorView,
) -> Result<(Tensor, Tensor)> {
    let mut outputs = evaluate(Context::current()?, op, &[index, grad])?;
    Ok((outputs.remove(0), outputs.remove(0)))
}
