//! An input as `Operator::infer` sees it, and the checks that operators share.

use crate::error::{Error, Result, Signal, bail, ensure};
use crate::tensor::{DType, TensorType, TensorView};

/// An input's type, with its values if they are known yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    values: Option<TensorView<'a>>,
}

impl<'a> Operand<'a> {
    /// The values, for an operator whose output shape depends on them. If they are not known yet,
    /// the error makes the planner put off inference until the run.
    pub(crate) fn values(&self) -> Result<TensorView<'a>> {
        self.values.ok_or_else(|| Error::from_signal(Signal::NeedsValues))
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it stands for an optional input that was left out: an empty vector does.
    pub(crate) fn is_absent(&self) -> bool {
        self.shape == [0]
    }

    pub(crate) fn with_shape(&self, shape: &[usize]) -> TensorType {
        TensorType::new(self.dtype, shape)
    }

    pub(crate) fn require_dtype(&self, name: &str, allowed: &[DType]) -> Result<()> {
        if !allowed.contains(&self.dtype) {
            let allowed: Vec<String> = allowed.iter().map(DType::to_string).collect();
            bail!(Type, "{name} is {}, but must be {}", self.dtype, allowed.join(" or "));
        }
        Ok(())
    }

    pub(crate) fn require(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        self.require_dtype(name, &[dtype])?;
        ensure!(
            self.shape == shape,
            Value,
            "{name} has shape {:?}, but must have {shape:?}",
            self.shape
        );
        Ok(())
    }

    /// Like [`Self::require`], for an input that may be [absent](Self::is_absent).
    pub(crate) fn require_if_given(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        if self.is_absent() { Ok(()) } else { self.require(name, dtype, shape) }
    }

    /// Checks that it is one element, in a shape of any rank.
    pub(crate) fn require_single(&self, name: &str, dtype: DType) -> Result<()> {
        self.require_dtype(name, &[dtype])?;
        let shape = self.shape;
        ensure!(self.len() == 1, Value, "{name} has shape {shape:?}, but must have one element");
        Ok(())
    }

    /// The shape, which must have `RANK` axes.
    pub(crate) fn dims<const RANK: usize>(&self, name: &str) -> Result<[usize; RANK]> {
        match self.shape.try_into() {
            Ok(dims) => Ok(dims),
            Err(_) => bail!(Value, "{name} has shape {:?}, but must have rank {RANK}", self.shape),
        }
    }
}

impl<'a> From<TensorView<'a>> for Operand<'a> {
    fn from(view: TensorView<'a>) -> Self {
        Self { dtype: view.dtype(), shape: view.shape(), values: Some(view) }
    }
}

impl<'a> From<&'a TensorType> for Operand<'a> {
    fn from(of: &'a TensorType) -> Self {
        Self { dtype: of.dtype, shape: &of.shape, values: None }
    }
}

/// The inputs, of which there must be `N`.
pub(crate) fn exactly<T: Copy, const N: usize>(inputs: &[T]) -> Result<[T; N]> {
    match inputs.try_into() {
        Ok(inputs) => Ok(inputs),
        Err(_) => bail!(Value, "the number of inputs is {}, but must be {N}", inputs.len()),
    }
}

/// An axis of a tensor of the given rank. A negative one counts from the end.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let signed_rank = rank as i64;
    ensure!(
        (-signed_rank..signed_rank).contains(&axis),
        Value,
        "axis {axis} is out of range for rank {rank}"
    );
    Ok(axis.rem_euclid(signed_rank) as usize)
}
