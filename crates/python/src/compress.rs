//! `compress` and its report.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::OnceLock;

use demitasse::{Compressor, Options};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments;
use crate::errors::{OrRaise, warn};
use crate::interrupt::Signals;
use crate::model::{File, Model, names_from, path_from};

/// Write a smaller copy of an ONNX or QONNX model, and return a `CompressionReport`.
///
/// The weights become codes that standard operators decode, and all else in the model is kept. The
/// result is run beside the original. A poor one raises ValueError, and nothing is written. If the two
/// cannot be compared, a UserWarning says that the result is unchecked.
///
/// Args:
///     model: a path, or the bytes of a file that has no external data, or its `onnx.ModelProto`.
///     output: the path to write. The file appears whole or not at all, and must not be one that the
///         model or the samples are read from.
///     bits: the width of the codes, from 1 to 16. Below 8, the smallest tensors get wider codes.
///         Those and the scales add about an eighth to the total. With None, weights are packed only
///         where that loses nothing: those that go through a quantizer, and those with few distinct values.
///     calibrate: sample inputs, as for `Model.run`, or one array for a model with one input. The
///         first axis counts the samples. Or an iterable of such, one for each run, whose sizes may
///         differ. They serve to choose the codes and ranges that change the outputs least.
///     activations: lets the layers round their inputs, so that they run on integer kernels:
///         convolutions to this width, from 2 to 8, and dense layers to 8. The file records that.
///         Convolutions are fastest if it is also calibrated, which fewer than 8 bits need.
///     min_cosine: the least cosine that each output must have with the original's, from 0 to 1.
///         0 accepts any result.
///     per_sample: inputs of which each sample gets its own row, as for `load`.
///     shared: inputs of which each sample gets all, as for `load`.
///     max_memory: a limit in bytes, as for `load`.
#[pyfunction]
#[pyo3(signature = (model, output, bits=None, calibrate=None, *, activations=None, min_cosine=0.9, per_sample=None, shared=None, max_memory=None))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(crate) fn compress<'py>(
    model: &Bound<'py, PyAny>,
    output: &Bound<'py, PyAny>,
    bits: Option<&Bound<'py, PyAny>>,
    calibrate: Option<&Bound<'py, PyAny>>,
    activations: Option<&Bound<'py, PyAny>>,
    min_cosine: f64,
    per_sample: Option<&Bound<'py, PyAny>>,
    shared: Option<&Bound<'py, PyAny>>,
    max_memory: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let activations = activations.map(arguments::activations).transpose()?;
    let py = model.py();
    let model = py.import("demitasse._loading")?.call_method1("_path_or_bytes", (model,))?;
    let file = File::new(&model, "the model")?;
    let output = path_from(output, "output", "a path")?;
    let bits = bits.map(arguments::bits).transpose()?;
    let max_memory = max_memory.map(arguments::max_memory).transpose()?;
    let names = |given: Option<&Bound<'py, PyAny>>, what| {
        let names = given.map(|given| names_from(given, what)).transpose()?;
        PyResult::Ok(Vec::from_iter(names.iter().flatten().map(|name| name.to_string())))
    };
    let (per_sample, shared) = (names(per_sample, "per_sample")?, names(shared, "shared")?);
    let options = max_memory.into_iter().fold(Options::new(), Options::max_memory);
    let (mut arrays, mut files) = (Vec::new(), Vec::<PathBuf>::new());
    if let Some(samples) = calibrate {
        let model = py.detach(|| match &file {
            File::At(path) => options.load(path),
            File::Contents(bytes) => options.load_bytes(bytes.as_slice()),
        });
        let model = Model(model.or_raise()?);
        let ranks = Vec::from_iter(
            model.0.inputs().iter().map(|port| (port.name(), port.shape().map(<[_]>::len))),
        );
        let arguments = (samples, ranks, model.0.max_memory());
        for run in
            py.import("demitasse._samples")?.call_method1("runs_of", arguments)?.try_iter()?
        {
            let (name, inputs, sources): (String, Bound<PyAny>, Vec<PathBuf>) = run?.extract()?;
            arrays.push((name, model.named_arrays(&inputs)?));
            files.extend(sources);
        }
    }
    let mut views = Vec::new();
    for (_, inputs) in &arrays {
        views.push(
            inputs
                .iter()
                .map(|(name, array)| Ok((&**name, array.view()?)))
                .collect::<PyResult<Vec<_>>>()?,
        );
    }
    let runs = Vec::from_iter(
        arrays.iter().zip(&views).map(|((name, _), inputs)| (name.as_str(), &inputs[..])),
    );
    let samples = calibrate.map(|_| &runs[..]);

    let signals = Signals::new();
    let poll =
        |_, _| if signals.poll() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let assessment = OnceLock::new();
    let keep = |made| _ = assessment.set(made);
    let layers = py.detach(|| {
        let compressor = bits
            .into_iter()
            .fold(Compressor::new().progress(&poll).assess(&keep), Compressor::bits);
        let compressor = compressor.min_cosine(min_cosine).sample_files(&files);
        let compressor = compressor.per_sample(&per_sample).shared(&shared);
        let compressor = activations.into_iter().fold(compressor, Compressor::activations);
        let compressor = max_memory.into_iter().fold(compressor, Compressor::max_memory);
        let compressor = samples.into_iter().fold(compressor, Compressor::calibrate_runs);
        match file {
            File::At(path) => compressor.compress(path, output),
            File::Contents(bytes) => compressor.compress_bytes(bytes, output),
        }
    });
    let layers = signals.finish(layers)?;
    let assessment = assessment.into_inner().expect("the model was written");
    warn(py, assessment.warnings())?;
    let layers = Vec::from_iter(layers.into_iter().map(CompressedLayer));
    let seconds = assessment.times().map(|times| times.map(|time| time.as_secs_f64()));
    let report = (layers, assessment.sizes(), assessment.cosine(), seconds, assessment.remark());
    py.import("demitasse._report")?.call_method1("CompressionReport", report)
}

/// One tensor of weights in a model that `compress` wrote.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct CompressedLayer(demitasse::CompressedLayer);

#[pymethods]
impl CompressedLayer {
    /// The name of the weights in the graph.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The shape of the weights.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The width of a code, or of a float if the weights stay floats.
    #[getter]
    fn bits(&self) -> u32 {
        self.0.bits()
    }

    /// The size of the weights as floats.
    #[getter]
    fn original_bytes(&self) -> usize {
        self.0.original_bytes()
    }

    /// The size of what is stored: the codes, the codebook and the scales.
    #[getter]
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The Euclidean length of the change to the weights, divided by that of the weights. It is 0
    /// if the layer computes as it did.
    #[getter]
    fn error(&self) -> f64 {
        self.0.error()
    }

    fn __repr__(&self) -> String {
        let (name, bits, bytes, error) = (self.name(), self.bits(), self.bytes(), self.error());
        format!(
            "<demitasse.CompressedLayer {name:?}: {bits} bits, {bytes} bytes, error {error:.4}>"
        )
    }
}
