//! One float matrix after another against rows, for `MatMul`.

use demitasse_kernels::{
    Activations, ActivationsMut, Axis, Convolution, Epilogue, FilterShape, Filters, Isa, Poll,
};

use crate::tensor::{Shape, TensorView, strides};

/// A batch of matrices, in any order in memory.
pub(in crate::ops) struct Matrices<'a> {
    values: &'a [f32],
    pub shape: Shape,
    pub strides: Shape,
}

impl<'a> Matrices<'a> {
    /// A tensor, as it would be after any transpose by `axes`.
    pub(in crate::ops) fn new(tensor: TensorView<'a>, axes: Option<&Shape>) -> Self {
        let (shape, strides) =
            (permuted(tensor.shape(), axes), permuted(&strides(tensor.shape()), axes));
        Self { values: tensor.values(), shape, strides }
    }

    /// The values from the start of the matrix that has this `index` in a `batch`, with broadcasting.
    pub(in crate::ops) fn at(&self, batch: &[usize], index: usize) -> &'a [f32] {
        let outer = &self.shape[..self.shape.len().saturating_sub(2)];
        &self.values[batch_offset(outer, &self.strides, batch, index)..]
    }

    /// The distance between the rows of a matrix, which is 0 if there is one.
    pub(in crate::ops) fn row_stride(&self) -> usize {
        let down = self.shape.iter().zip(&self.strides).rev().nth(1);
        down.map_or(0, |(&rows, &stride)| if rows == 1 { 0 } else { stride })
    }

    /// As the right operand of a product. A vector is one column.
    pub(super) fn as_filters(&self) -> (FilterShape, [usize; 2]) {
        match (&self.shape[..], &self.strides[..]) {
            (&[.., rows, columns], &[.., down, across]) => {
                (FilterShape::dense(columns, rows), [across, down])
            }
            _ => (FilterShape::dense(1, self.values.len()), [0, 1]),
        }
    }
}

/// Maps an `index` into the result's `batch` to an offset in an operand, with broadcasting. The
/// operand's batch axes have these `sizes` and start its `strides`.
pub(super) fn batch_offset(
    sizes: &[usize],
    strides: &[usize],
    batch: &[usize],
    mut index: usize,
) -> usize {
    let mut offset = 0;
    for ((&own, &stride), &size) in sizes.iter().zip(strides).rev().zip(batch.iter().rev()) {
        offset += if own == 1 { 0 } else { index % size * stride };
        index /= size;
    }
    offset
}

pub(in crate::ops) fn permuted(list: &[usize], axes: Option<&Shape>) -> Shape {
    axes.map_or_else(|| list.into(), |axes| axes.iter().map(|&axis| list[axis]).collect())
}

/// A right operand that is packed, and not empty.
pub(super) struct Packed {
    filters: Filters,
    strides: [usize; 2],
    epilogue: Epilogue,
}

impl Packed {
    /// Packs the matrix of `matrices` that starts with `values`.
    pub(super) fn new(isa: Isa, matrices: &Matrices, values: &[f32]) -> Self {
        let (shape, strides) = matrices.as_filters();
        Self {
            filters: Filters::from_matrix(isa, shape, values, strides),
            strides,
            epilogue: Epilogue::identity(shape.filters),
        }
    }

    /// Like [`Self::new`], in the memory of the last matrix if there was one.
    pub(super) fn next<'a>(
        last: &'a mut Option<Self>,
        isa: Isa,
        matrices: &Matrices,
        values: &[f32],
    ) -> &'a Self {
        if let Some(last) = last {
            last.filters.refill(values, last.strides);
        }
        last.get_or_insert_with(|| Self::new(isa, matrices, values))
    }

    /// Fills `out` with the products of as many rows of `left` as it has.
    pub(super) fn multiply(&self, left: &[f32], out: &mut [f32], poll: &Poll) {
        let Self { filters, epilogue, .. } = self;
        let axes = [out.len() / filters.shape().filters, 1].map(Axis::pointwise);
        let conv = Convolution {
            axes,
            input: Activations::Floats(left),
            filters,
            epilogue,
            residual: None,
        };
        for share in conv.shares(1, 0, ActivationsMut::Floats(out)) {
            conv.run_until(share, poll);
        }
    }
}
