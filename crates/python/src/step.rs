//! `Step`.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// One step of a model's plan, from `Model.steps` or `Model.profile`.
///
/// Which steps a model has, and their wording, may change between releases.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct Step(pub demitasse::Step);

#[pymethods]
impl Step {
    /// The name of the node, in the file, from which the step comes.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// What the step does, such as "Conv".
    #[getter]
    fn operator(&self) -> &str {
        self.0.operator()
    }

    /// The shape of its output, with an image's channels last, or None if that depends on values.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.0.output().map(|(_, shape)| PyTuple::new(py, shape)).transpose()
    }

    /// For a convolution or a dense layer, the kind of kernel that runs it.
    #[getter]
    fn kernel(&self) -> Option<&str> {
        self.0.kernel()
    }

    /// The inner loop that was chosen for this CPU, such as "dot 6x64 avx512-vnni".
    #[getter]
    fn microkernel(&self) -> Option<&str> {
        self.0.microkernel()
    }

    /// The width of a layer's weights, if they are quantized.
    #[getter]
    fn weight_bits(&self) -> Option<u32> {
        self.0.weight_bits()
    }

    /// The width of a layer's input, if it is quantized.
    #[getter]
    fn activation_bits(&self) -> Option<u32> {
        self.0.activation_bits()
    }

    /// Why a layer runs in float.
    #[getter]
    fn note(&self) -> Option<&str> {
        self.0.note()
    }

    /// How long it took, or None unless it comes from `Model.profile`.
    #[getter]
    fn seconds(&self) -> Option<f64> {
        self.0.time().map(|time| time.as_secs_f64())
    }

    fn __repr__(&self) -> String {
        format!("<demitasse.Step {}>", self.0)
    }
}
