//! Operators: each one checks its inputs, names its outputs' types, and calls a kernel.
//!
//! Importers read a file's attributes and packed layouts, so operators see only tensors. Those that work
//! on images take the channels last.

pub(crate) mod attention;
pub(crate) mod codebook;
pub(crate) mod control;
pub(crate) mod decoder;
pub(crate) mod detection;
pub(crate) mod elementwise;
pub(crate) mod embedding;
mod keys;
mod kind;
pub(crate) mod layers;
mod lengths;
pub(crate) mod levels;
pub(crate) mod lowbit;
mod name;
pub(crate) mod normalize;
mod operand;
pub(crate) mod partition;
pub(crate) mod quant;
pub(crate) mod quantize;
pub(crate) mod random;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod resize;
pub(crate) mod roi_align;
mod samples;
pub(crate) mod scatter;
pub(crate) mod shape;
pub(crate) mod state;
pub(crate) mod stft;

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use smallvec::SmallVec;

use self::elementwise::Function;
pub(crate) use self::kind::Kind;
use self::layers::Report;
use self::name::short_type_name;
pub(crate) use self::operand::{Operand, exactly, resolve_axis};
pub(crate) use self::samples::SampleRule;
use self::state::Stateful;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::tensor::{Shape, Tensor, TensorType, TensorView, TensorViewMut, reserve};

/// One item for each input or output of an operator.
pub(crate) type List<T> = SmallVec<[T; 4]>;

pub(crate) trait Operator: Debug + Send + Sync + 'static {
    /// Checks the inputs' number, types and shapes, and gives the type of each output.
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>>;

    /// Fills the outputs, which have the inferred types and hold stale values. Whatever `infer`
    /// could not check is checked here, before anything is written.
    ///
    /// After a stop, the outcome means nothing, so the caller has to [`Context::check_stop`].
    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()>;

    /// What `inspect` calls the operator.
    fn name(&self) -> &'static str {
        short_type_name::<Self>()
    }

    /// The same, unless the operator is made of others.
    fn description(&self) -> Cow<'static, str> {
        self.name().into()
    }

    /// For a convolution or a matrix product, how it runs on inputs of these types.
    fn report(&self, _memory: Memory, _inputs: &[Option<&TensorType>]) -> Option<Report> {
        None
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Other
    }

    /// How to get the same results from tensors that have not yet been transposed by `axes`. The
    /// constants are the inputs that are known.
    fn before_transpose(&self, _axes: &[usize], _constants: &[Option<&Tensor>]) -> Option<Hoisted> {
        None
    }

    /// What the graph passes may assume about the operator.
    fn role(&self) -> Role<'_> {
        Role::General
    }

    /// How the operator keeps samples apart, for inputs that `infer` has taken.
    fn sample_rule(&self, _inputs: &[Operand]) -> SampleRule {
        SampleRule::Broadcast.when(matches!(self.role(), Role::Pointwise(_)))
    }

    /// The memory of any tables that each copy of the operator has for itself.
    fn own_bytes(&self) -> usize {
        0
    }

    /// For [`Role::Update`], all that `run` may change, so that it can be undone. By default, that is
    /// the whole of the first input.
    fn updated_rows(&self, _cx: Context, inputs: &[TensorView]) -> Result<UpdatedRows> {
        Ok(UpdatedRows { numbers: vec![0], width: inputs[0].len() })
    }
}

/// Rows of a tensor that is seen as a table with `width` columns. They may repeat.
pub(crate) struct UpdatedRows {
    pub numbers: Vec<u64>,
    pub width: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role<'a> {
    General,
    /// Reads only its inputs' types.
    Measure,
    /// The output is the first input's memory in another shape. The other inputs matter only to `infer`.
    Reshape,
    /// Each element of each output is an element of the first input, chosen by position or by order, so
    /// the operator commutes with any increasing function. It takes uint8 as well as
    /// float32.
    Select,
    /// The only output is the first input with some elements changed. `run` finds the input's values
    /// already in the output, often in the same memory, and reads nothing but that input's type.
    Update,
    /// Applies a function to each element of its broadcast inputs.
    Pointwise(&'a dyn Function),
    /// Depends on earlier runs, so it is never computed ahead of a run, and never twice in one.
    Stateful(&'a dyn Stateful),
}

/// An operator that has moved above a transpose.
pub(crate) struct Hoisted {
    /// `None` if it is the same.
    pub op: Option<Arc<dyn Operator>>,
    /// The position of an input that lists axes, and the list that it is now.
    pub listed: Option<(usize, Vec<i64>)>,
    /// The transpose that its outputs need.
    pub axes: Shape,
}

impl Hoisted {
    /// For an operator that works along one `axis`, and keeps the rank.
    pub(crate) fn along<T: Operator>(
        axis: i64,
        axes: &[usize],
        make: impl FnOnce(i64) -> T,
    ) -> Option<Self> {
        let op = make(axes[resolve_axis(axis, axes.len()).ok()?] as i64);
        Some(Self { op: Some(Arc::new(op)), listed: None, axes: axes.into() })
    }

    /// For an operator that works on the `listed` axes, which are its input at `position`.
    pub(crate) fn listing(position: usize, listed: &[usize], axes: &[usize]) -> Self {
        let renamed = listed.iter().map(|&axis| axes[axis] as i64).collect();
        Self { op: None, listed: Some((position, renamed)), axes: axes.into() }
    }
}

/// The result of `infer` for an operator with one output.
pub(crate) fn single(output: TensorType) -> Result<List<TensorType>> {
    Ok(smallvec::smallvec![output])
}

/// Runs an operator on its own, into new tensors.
pub(crate) fn evaluate(
    cx: Context,
    op: &dyn Operator,
    inputs: &[TensorView],
) -> Result<List<Tensor>> {
    let operands: List<Operand> = inputs.iter().map(|&input| input.into()).collect();
    evaluate_as(cx, op, inputs, &op.infer(&operands)?)
}

/// Like [`evaluate`], for an operator with one output.
pub(crate) fn evaluate_one(
    cx: Context,
    op: &dyn Operator,
    inputs: &[TensorView],
) -> Result<Tensor> {
    Ok(evaluate(cx, op, inputs)?.swap_remove(0))
}

/// Like [`evaluate`], where `infer` has already given `types`.
pub(crate) fn evaluate_as(
    mut cx: Context,
    op: &dyn Operator,
    inputs: &[TensorView],
    types: &[TensorType],
) -> Result<List<Tensor>> {
    for output in types {
        reserve(&mut cx.memory, output.dtype, &output.shape)?;
    }
    let outputs = types.iter().map(|output| match op.role() {
        Role::Update => inputs[0].to_tensor(),
        _ => Tensor::zeros(output.dtype, &output.shape),
    });
    let mut outputs = outputs.collect::<Result<List<Tensor>>>()?;
    let outcome =
        op.run(cx, inputs, &mut outputs.iter_mut().map(Tensor::view_mut).collect::<List<_>>());
    cx.check_stop().and(outcome).map(|()| outputs)
}

/// Like [`evaluate_one`], into a caller's tensor.
pub(crate) fn evaluate_into(
    cx: Context,
    op: &dyn Operator,
    inputs: &[TensorView],
    out: TensorViewMut,
) -> Result<()> {
    let operands: List<Operand> = inputs.iter().map(|&input| input.into()).collect();
    check_out(&out, &op.infer(&operands)?[0])?;
    let outcome = op.run(cx, inputs, &mut [out]);
    cx.check_stop().and(outcome)
}

/// Checks that a caller's tensor has the type and shape of the result.
pub(crate) fn check_out(out: &TensorViewMut, result: &TensorType) -> Result<()> {
    let (dtype, shape) = (out.dtype(), out.shape());
    ensure!(dtype == result.dtype, Type, "out is {dtype}, but the result is {}", result.dtype);
    ensure!(
        *shape == *result.shape,
        Value,
        "out has shape {shape:?}, but the result has shape {:?}",
        result.shape
    );
    Ok(())
}
