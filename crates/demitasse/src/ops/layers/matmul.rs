//! Matrix products in float, as a file has them. Where the right operand is a constant matrix, a
//! `Layer` takes their place.

use demitasse_kernels::{Filters, Poll};

use super::product::{Matrices, Packed, permuted};
use super::report::{Report, WhyFloat};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::ops::elementwise::broadcast_shapes;
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// NumPy's `matmul`.
#[derive(Debug)]
pub(crate) struct MatMul;

/// [`MatMul`] with a right operand that has yet to be transposed by these axes. Packing does that.
#[derive(Debug)]
pub(crate) struct MatMulTransposed(pub Shape);

/// Multiplies rows by a matrix that has a row for each filter.
#[derive(Debug)]
pub(crate) struct Linear {
    /// How many channels of the rows may share a scale at 8 bits, if the file lets a layer round them.
    pub span: Option<usize>,
}

/// An operand's batch axes, rows and columns. A vector is one row on the left, and one column on the right.
fn matrices(shape: &[usize], is_left: bool) -> (&[usize], usize, usize) {
    match *shape {
        [ref batch @ .., rows, columns] => (batch, rows, columns),
        [len] if is_left => (&[], 1, len),
        _ => (&[], shape.iter().product(), 1),
    }
}

impl Operator for MatMul {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [a, b] = exactly(inputs)?;
        a.require_dtype("the left operand", &[DType::F32])?;
        b.require_dtype("the right operand", &[DType::F32])?;
        let ((a_batch, rows, inner), (b_batch, b_rows, columns)) =
            (matrices(a.shape, true), matrices(b.shape, false));
        ensure!(
            a.rank() > 0 && b.rank() > 0 && inner == b_rows,
            Value,
            "shapes {:?} and {:?} cannot be multiplied: the first's columns must match the second's rows",
            a.shape,
            b.shape
        );
        let mut shape: Shape = broadcast_shapes([a_batch, b_batch])?;
        shape.extend(
            (a.rank() > 1).then_some(rows).into_iter().chain((b.rank() > 1).then_some(columns)),
        );
        single(a.with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [a, b] = exactly(inputs)?;
        multiply(cx, a, &Matrices::new(b, None), outputs[0].values())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::MatMul
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        match (inputs[0].rank(), inputs[1].rank()) {
            (2.., ..=2) => SampleRule::First,
            (2.., _) => SampleRule::Broadcast,
            _ => SampleRule::Unknown,
        }
    }
}

impl Operator for MatMulTransposed {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [a, b] = exactly(inputs)?;
        MatMul.infer(&[a, (&b.with_shape(&permuted(b.shape, Some(&self.0)))).into()])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [a, b] = exactly(inputs)?;
        multiply(cx, a, &Matrices::new(b, Some(&self.0)), outputs[0].values())
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        MatMul.sample_rule(inputs).when(self.0.len() <= 2 || self.0[0] == 0)
    }
}

impl Operator for Linear {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        MatMulTransposed([1, 0][..].into()).infer(inputs)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        MatMulTransposed([1, 0][..].into()).run(cx, inputs, outputs)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Linear(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }
}

fn multiply(cx: Context, a: TensorView, b: &Matrices, out: &mut [f32]) -> Result<()> {
    let ((a_batch, rows, inner), (b_batch, _, columns)) =
        (matrices(a.shape(), true), matrices(&b.shape, false));
    let (batch, a) = (broadcast_shapes([a_batch, b_batch])?, Matrices::new(a, None));
    if out.is_empty() || inner == 0 {
        out.fill(0.0);
        return Ok(());
    }
    let cx = cx.with_scratch(
        Filters::packed_bytes(cx.isa, b.as_filters().0),
        "packing the right operand",
    )?;
    let is_shared = b_batch.iter().all(|&size| size == 1);
    let shared = is_shared.then(|| Packed::new(cx.isa, b, b.at(&batch, 0)));
    let share = |mut row: usize, mut out: &mut [f32], poll: &Poll| {
        let mut own = None;
        while !out.is_empty() && !poll.stops(inner * columns) {
            let (index, first) = (row / rows, row % rows);
            let right = shared
                .as_ref()
                .unwrap_or_else(|| Packed::next(&mut own, cx.isa, b, b.at(&batch, index)));
            let (product, rest) = out.split_at_mut(out.len().min((rows - first) * columns));
            right.multiply(&a.at(&batch, index)[first * inner..], product, poll);
            (row, out) = (row + product.len() / columns, rest);
        }
    };
    // Each share packs the matrices that it meets, so shares stay few.
    let cx = cx.sized_for(out.len().saturating_mul(inner) / 32).uncut();
    cx.for_each_share(out, columns, |row, out| cx.polling(|poll| share(row, out, poll)));
    Ok(())
}
