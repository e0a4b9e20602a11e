//! Matrix products in float, as a file has them. Where the right operand is a constant matrix, a
//! `Layer` takes their place.

use demitasse_kernels::{
    Activations, ActivationsMut, Axis, Convolution, Epilogue, FilterShape, Filters, Poll,
};

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::elementwise::broadcast_shapes;
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// NumPy's `matmul`.
#[derive(Debug)]
pub(crate) struct MatMul;

/// An operand's batch axes, rows and columns. A vector is one row on the left, and one column on the right.
fn matrices(shape: &[usize], is_left: bool) -> (&[usize], usize, usize) {
    match *shape {
        [ref batch @ .., rows, columns] => (batch, rows, columns),
        [len] if is_left => (&[], 1, len),
        _ => (&[], shape.iter().product(), 1),
    }
}

/// Maps an output batch index to this operand's, with broadcasting.
fn batch_index(own: &[usize], result: &[usize], mut index: usize) -> usize {
    let (mut found, mut stride) = (0, 1);
    for (&own, &size) in own.iter().rev().zip(result.iter().rev()) {
        found += index % size % own * stride;
        (index, stride) = (index / size, stride * own);
    }
    found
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
        let ((a_batch, rows, inner), (b_batch, _, columns)) =
            (matrices(a.shape(), true), matrices(b.shape(), false));
        let (batch, out) = (broadcast_shapes([a_batch, b_batch])?, outputs[0].values::<f32>());
        if out.is_empty() || inner == 0 {
            out.fill(0.0);
            return Ok(());
        }
        let shape = FilterShape::dense(columns, inner);
        let cx =
            cx.with_scratch(Filters::packed_bytes(cx.isa, shape), "packing the right operand")?;
        let epilogue = Epilogue::identity(columns);
        let pack = |index: usize, poll: &Poll| {
            let right = &b.values::<f32>()[batch_index(b_batch, &batch, index) * inner * columns..];
            Filters::from_floats(cx.isa, shape, 0.0, &|column, out| {
                if !poll.stops(inner) {
                    let rows = right.chunks_exact(columns);
                    out.iter_mut().zip(rows).for_each(|(out, row)| *out = row[column]);
                }
            })
        };
        // A stop cannot skip all of the packing, so it is not repeated on each thread.
        let shared = (b.len() == inner * columns).then(|| cx.polling(|poll| pack(0, poll)));
        cx.check_stop()?;
        cx.sized_for(out.len().saturating_mul(inner) / 32).uncut().for_each_share(
            out,
            columns,
            |mut row, mut out| {
                let is_stopped = || cx.is_stopped();
                let poll = Poll::new(&is_stopped);
                while !out.is_empty() && !poll.stops(0) {
                    let (index, first) = (row / rows, row % rows);
                    let left =
                        &a.values::<f32>()[batch_index(a_batch, &batch, index) * rows * inner..];
                    let own;
                    let filters = match &shared {
                        Some(shared) => shared,
                        None => {
                            own = pack(index, &poll);
                            &own
                        }
                    };
                    let conv = Convolution {
                        axes: [rows, 1].map(Axis::pointwise),
                        input: Activations::Floats(left),
                        filters,
                        epilogue: &epilogue,
                        residual: None,
                    };
                    let (product, rest) = out.split_at_mut(out.len().min((rows - first) * columns));
                    row += product.len() / columns;
                    for share in conv.shares(1, first, ActivationsMut::Floats(product)) {
                        conv.run_until(share, &poll);
                    }
                    out = rest;
                }
            },
        );
        Ok(())
    }
}
