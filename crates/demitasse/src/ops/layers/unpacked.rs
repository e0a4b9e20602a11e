//! Running a layer in float without holding its weights as floats.

use demitasse_kernels::{Activations, Axis, Convolution, Epilogue, FilterShape, Filters};

use super::Weights;
use super::geometry::convolve;
use crate::context::Context;
use crate::error::Result;
use crate::ops::matrix::QuantizedMatrix;
use crate::tensor::{DType, TensorViewMut};

/// As many filters as the kernel takes at once.
const PANEL: usize = 64;

/// Writes the sums, decoding a panel of filters at a time. Filters in groups are decoded together.
pub(super) fn convolve_unpacked(
    cx: Context,
    (weights, matrix): (&Weights, &QuantizedMatrix),
    (axes, input): ([Axis; 2], Activations),
    out: &mut TensorViewMut,
) -> Result<()> {
    let FilterShape { filters, groups, .. } = weights.shape;
    let (out, width) = (out.values::<f32>(), if groups == 1 { PANEL } else { filters });
    for first in (0..filters).step_by(width) {
        cx.check_stop()?;
        let (mut cx, shape) =
            (cx, FilterShape { filters: width.min(filters - first), ..weights.shape });
        cx.memory.take(Filters::packed_bytes(cx.isa, shape), "packing the weights")?;
        let mut sums = cx.zeros(DType::F32, &[out.len() / filters, shape.filters])?;
        let (panel, epilogue) =
            (&weights.pack_floats(matrix, shape, first), &Epilogue::identity(shape.filters));
        convolve(
            cx,
            Convolution { axes, input, filters: panel, epilogue, residual: None },
            &mut sums.view_mut(),
        )?;
        for (out, sums) in out.chunks_mut(filters).zip(sums.view().values().chunks(shape.filters)) {
            out[first..][..shape.filters].copy_from_slice(sums);
        }
    }
    Ok(())
}
