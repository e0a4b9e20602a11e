//! Matrix products in float, as a file has them. Where the right operand is a constant matrix, a
//! `Layer` takes their place.

use demitasse_kernels::{
    Activations, ActivationsMut, Axis, Convolution, Epilogue, FilterShape, Filters, Poll,
};

use super::report::{Report, WhyFloat};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::ops::elementwise::broadcast_shapes;
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, strides};

/// NumPy's `matmul`.
#[derive(Debug)]
pub(crate) struct MatMul;

/// [`MatMul`] with a right operand that has yet to be transposed by these axes. Packing does that.
#[derive(Debug)]
pub(crate) struct MatMulTransposed(pub Shape);

/// An operand's batch axes, rows and columns. A vector is one row on the left, and one column on the right.
fn matrices(shape: &[usize], is_left: bool) -> (&[usize], usize, usize) {
    match *shape {
        [ref batch @ .., rows, columns] => (batch, rows, columns),
        [len] if is_left => (&[], 1, len),
        _ => (&[], shape.iter().product(), 1),
    }
}

/// Where the matrix for an output batch `index` starts in an operand, with broadcasting. The operand's
/// batch axes have these `sizes` and `strides`.
fn matrix_start(sizes: &[usize], strides: &[usize], result: &[usize], mut index: usize) -> usize {
    let mut start = 0;
    for ((&own, &stride), &size) in sizes.iter().zip(strides).rev().zip(result.iter().rev()) {
        start += index % size % own * stride;
        index /= size;
    }
    start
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
        multiply(cx, a, (b.values(), b.shape(), &strides(b.shape())), outputs[0].values())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::MatMul
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }
}

impl MatMulTransposed {
    fn permuted(&self, list: &[usize]) -> Shape {
        self.0.iter().map(|&axis| list[axis]).collect()
    }
}

impl Operator for MatMulTransposed {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [a, b] = exactly(inputs)?;
        MatMul.infer(&[a, (&b.with_shape(&self.permuted(b.shape))).into()])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [a, b] = exactly(inputs)?;
        let (shape, strides) = (self.permuted(b.shape()), self.permuted(&strides(b.shape())));
        multiply(cx, a, (b.values(), &shape, &strides), outputs[0].values())
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }
}

/// The right operand is its values, its shape and its strides.
fn multiply(
    cx: Context,
    a: TensorView,
    (b, b_shape, b_strides): (&[f32], &[usize], &[usize]),
    out: &mut [f32],
) -> Result<()> {
    let ((a_batch, rows, inner), (b_batch, _, columns)) =
        (matrices(a.shape(), true), matrices(b_shape, false));
    let (batch, a_strides) = (broadcast_shapes([a_batch, b_batch])?, strides(a.shape()));
    if out.is_empty() || inner == 0 {
        out.fill(0.0);
        return Ok(());
    }
    let matrix_strides = match *b_strides {
        [.., down, across] => [across, down],
        _ => [0, 1],
    };
    let shape = FilterShape::dense(columns, inner);
    let cx = cx.with_scratch(Filters::packed_bytes(cx.isa, shape), "packing the right operand")?;
    let epilogue = Epilogue::identity(columns);
    let pack = |index: usize| {
        let right = &b[matrix_start(b_batch, b_strides, &batch, index)..];
        Filters::from_matrix(cx.isa, shape, right, matrix_strides)
    };
    let shared = (b.len() == inner * columns).then(|| pack(0));
    let share = |mut row: usize, mut out: &mut [f32], poll: &Poll| {
        while !out.is_empty() && !poll.stops(inner * columns) {
            let (index, first) = (row / rows, row % rows);
            let own = shared.is_none().then(|| pack(index));
            let conv = Convolution {
                axes: [rows, 1].map(Axis::pointwise),
                input: Activations::Floats(
                    &a.values()[matrix_start(a_batch, &a_strides, &batch, index)..],
                ),
                filters: own.as_ref().or(shared.as_ref()).expect("one of them is packed"),
                epilogue: &epilogue,
                residual: None,
            };
            let (product, rest) = out.split_at_mut(out.len().min((rows - first) * columns));
            row += product.len() / columns;
            for share in conv.shares(1, first, ActivationsMut::Floats(product)) {
                conv.run_until(share, poll);
            }
            out = rest;
        }
    };
    // Each share packs the matrices that it meets, so shares stay few.
    let cx = cx.sized_for(out.len().saturating_mul(inner) / 32).uncut();
    cx.for_each_share(out, columns, |row, out| cx.polling(|poll| share(row, out, poll)));
    Ok(())
}
