//! `QConv`.

use demitasse::DType;
use pyo3::prelude::*;

use crate::arguments;
use crate::arrays::{Input, new_array};
use crate::errors::OrRaise;
use crate::gil;

/// A convolution of 2-bit activations with 1-bit weights, on channels-last float32 arrays.
///
/// Calling it on `x` of shape [N, H, W, C] gives [N, OH, OW, F]: the convolution of the levels of
/// `x` with the signs of the weights, plus the bias. The sums are exact. Floats of another width are
/// first rounded to float32.
///
/// Args:
///     weights: [F, KH, KW, C / groups]. A weight counts as +1 if it is above 0, and otherwise as -1.
///         They are packed once, here.
///     bias: [F].
///     stride: a number, or (height, width).
///     padding: a number, (height, width), or (top, left, bottom, right). It has level 0.
///     dilation: a number, or (height, width).
///     groups: how many equal parts the channels and the filters are split into.
///     offset, step: a value's level is 0 below `offset`, 1 below `offset + step`, 2 below
///         `offset + 2 * step`, and otherwise 3, as for NaN.
///     l1_scale: whether to multiply each filter's sums by the mean magnitude of its weights.
///
/// >>> conv = QConv([[[[0.3, -0.2, 0.9]]]], bias=[0.5])
/// >>> conv([[[[2.9, 1.1, 0.2]]]])
/// array([[[[2.5]]]], dtype=float32)
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct QConv(demitasse::QConv);

#[pymethods]
impl QConv {
    #[new]
    #[pyo3(
        signature = (
            weights, bias=None, stride=[1; 2], padding=[0; 4],
            *, dilation=[1; 2], groups=1, offset=0.5, step=1.0, l1_scale=false
        ),
        text_signature = "(weights, bias=None, stride=1, padding=0, \
            *, dilation=1, groups=1, offset=0.5, step=1.0, l1_scale=False)"
    )]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        weights: &Bound<'_, PyAny>,
        bias: Option<&Bound<'_, PyAny>>,
        #[pyo3(from_py_with = arguments::stride)] stride: [usize; 2],
        #[pyo3(from_py_with = arguments::padding)] padding: [usize; 4],
        #[pyo3(from_py_with = arguments::dilation)] dilation: [usize; 2],
        #[pyo3(from_py_with = arguments::groups)] groups: usize,
        offset: f32,
        step: f32,
        l1_scale: bool,
    ) -> PyResult<Self> {
        let py = weights.py();
        let weights = Input::new(weights, "weights", Some(DType::F32))?;
        let bias = bias.map(|bias| Input::new(bias, "bias", Some(DType::F32))).transpose()?;
        let mut builder = demitasse::QConv::builder(weights.view()?)
            .stride(stride)
            .padding(padding)
            .dilation(dilation)
            .groups(groups)
            .offset(offset)
            .step(step)
            .l1_scale(l1_scale);
        if let Some(bias) = &bias {
            builder = builder.bias(bias.view()?);
        }
        py.detach(|| builder.build()).map(Self).or_raise()
    }

    fn __call__<'py>(&self, x: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = x.py();
        let x = Input::new(x, "x", Some(DType::F32))?;
        let x = x.view()?;
        let shape = self.0.output_shape(x.shape()).or_raise()?;
        new_array(py, DType::F32, &shape, gil::LONG, |y| self.0.run_into(x, y))
    }
}
