//! `load`, `Model` and `Port`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use demitasse::{Options, Tensor, TensorView};
use numpy::PyArrayDescr;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyMapping, PyMemoryView, PyString, PyTuple};
use smallvec::SmallVec;

use crate::arguments;
use crate::arrays::{Input, into_numpy};
use crate::dtypes;
use crate::errors::{OrRaise, warn_at, wrong_type};
use crate::interrupt::Signals;
use crate::step::Step;

/// Load an ONNX or QONNX model, or a Caffe2 net, from a path or from the bytes of a file. It may
/// also be an `onnx.ModelProto` or qonnx's `ModelWrapper`.
///
/// `init` is the Caffe2 net that fills the weights, also as a path or bytes. An input that `run` is
/// given replaces the init net's blob of that name.
///
/// A model with external data must be loaded from its path. Whatever in the file is legal, but
/// probably not what its author meant, is reported as a UserWarning. With `optimize=False`, each
/// operator runs in float, as the file has it. Compressed weights are then expanded to floats.
///
/// `activations=8` lets the layers that have quantized weights round a float input to 8 bits, with a
/// scale for each 32 values. That is faster, and changes the results a little.
///
/// `max_memory` is the most bytes that the weights and the buffers of one run may take together, in
/// a `Workspace` too. What would exceed it raises MemoryError before it is allocated. On Linux, the
/// default is half of the memory that the process may have. Elsewhere it is 16 GiB.
///
/// A model that fixes one input's batch size at 1 runs samples one by one. `per_sample` names other
/// inputs, with an open first axis, of which each sample gets its own row, as of a mask. `shared`
/// names those that each sample sees whole, as a gallery. By default an input is per-sample if the
/// file calls that axis a batch, and otherwise shared. If its size leaves doubt, a run raises
/// ValueError until it is declared. So does one whose samples may be a recurrent layer's time steps.
///
/// `threads` gives the model threads of its own, so many with the caller's, which end when it is
/// freed. By default it shares those that `set_num_threads` counts. A load that takes more than
/// `timeout` seconds raises TimeoutError. Each run has its own timeout.
///
/// Raises OSError if the file cannot be read, and ValueError if it is damaged or has operators that
/// demitasse does not implement.
#[pyfunction]
#[pyo3(signature = (path_or_bytes, init=None, *, optimize=true, activations=None, max_memory=None, per_sample=None, shared=None, threads=None, timeout=None))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(crate) fn load(
    path_or_bytes: &Bound<'_, PyAny>,
    init: Option<&Bound<'_, PyAny>>,
    optimize: bool,
    activations: Option<&Bound<'_, PyAny>>,
    max_memory: Option<&Bound<'_, PyAny>>,
    per_sample: Option<&Bound<'_, PyAny>>,
    shared: Option<&Bound<'_, PyAny>>,
    threads: Option<&Bound<'_, PyAny>>,
    timeout: Option<&Bound<'_, PyAny>>,
) -> PyResult<Model> {
    let (py, options) = (path_or_bytes.py(), Options::new().optimize(optimize));
    let activations = activations.map(arguments::activations).transpose()?;
    let options = activations.into_iter().fold(options, Options::activations);
    let max_memory = max_memory.map(arguments::max_memory).transpose()?;
    let options = max_memory.into_iter().fold(options, Options::max_memory);
    let threads = threads.map(arguments::threads).transpose()?;
    let options = threads.into_iter().fold(options, Options::threads);
    let timeout = timeout.map(arguments::timeout).transpose()?;
    let options = timeout.into_iter().fold(options, Options::timeout);
    let per_sample = per_sample.map(|names| names_from(names, "per_sample")).transpose()?;
    let options =
        per_sample.iter().flatten().map(|name| &**name).fold(options, Options::per_sample);
    let shared = shared.map(|names| names_from(names, "shared")).transpose()?;
    let options = shared.iter().flatten().map(|name| &**name).fold(options, Options::shared);
    let options = match init.map(|init| File::new(init, "init")).transpose()? {
        None => options,
        Some(File::At(path)) => options.init(path),
        Some(File::Contents(bytes)) => options.init_bytes(bytes),
    };
    let signals = Arc::new(Signals::new());
    let polled = Arc::clone(&signals);
    let options = options.stop_if(move || polled.poll());
    let model = match File::new(path_or_bytes, "the model")? {
        File::At(path) => py.detach(|| options.load(path)),
        File::Contents(bytes) => py.detach(|| options.load_bytes(bytes)),
    };
    let model = signals.finish(model)?;
    // The package wraps this function, so the user's call is one frame further up.
    warn_at(py, model.warnings(), 2)?;
    Ok(Model(model))
}

pub(crate) enum File {
    At(PathBuf),
    Contents(Vec<u8>),
}

impl File {
    pub(crate) fn new(source: &Bound<'_, PyAny>, place: &str) -> PyResult<Self> {
        let py = source.py();
        let is_contents = source.is_instance_of::<PyBytes>()
            || source.is_instance_of::<PyByteArray>()
            || source.is_instance_of::<PyMemoryView>();
        if is_contents {
            let bytes = py.get_type::<PyBytes>().call1((source,))?.cast_into::<PyBytes>()?;
            Ok(Self::Contents(bytes.as_bytes().to_vec()))
        } else {
            path_from(source, place, "a path or bytes").map(Self::At)
        }
    }
}

pub(crate) fn path_from(object: &Bound<'_, PyAny>, place: &str, forms: &str) -> PyResult<PathBuf> {
    if !(object.is_instance_of::<PyString>() || object.hasattr("__fspath__")?) {
        return Err(wrong_type(place, object, forms));
    }
    object.py().import("os")?.call_method1("fsdecode", (object,))?.extract()
}

/// A network that is ready to run, from `load`. Several threads may run it at once.
///
/// It can be pickled, with its file and the arguments of `load`. Unpickling loads it again.
#[pyclass(frozen, weakref, module = "demitasse")]
pub(crate) struct Model(pub(crate) demitasse::Model);

#[pymethods]
impl Model {
    /// The inputs that a run needs.
    #[getter]
    fn inputs(&self) -> Vec<Port> {
        self.0.inputs().iter().cloned().map(Port).collect()
    }

    /// The inputs that a run may give or leave out: an ONNX model's inputs that have an initializer,
    /// or the blobs of a Caffe2 init net.
    #[getter]
    fn optional_inputs(&self) -> Vec<Port> {
        self.0.optional_inputs().iter().cloned().map(Port).collect()
    }

    /// The outputs that a run gives, in order.
    #[getter]
    fn outputs(&self) -> Vec<Port> {
        self.0.outputs().iter().cloned().map(Port).collect()
    }

    /// What the file says about itself, under ONNX Runtime's names.
    fn _description<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let fields = PyDict::new(py);
        if let Some(file) = self.0.description() {
            fields.set_item("producer_name", &file.producer)?;
            fields.set_item("graph_name", &file.graph_name)?;
            fields.set_item("domain", &file.domain)?;
            fields.set_item("description", &file.documentation)?;
            fields.set_item("graph_description", &file.graph_documentation)?;
            fields.set_item("custom_metadata_map", &file.properties)?;
            file.version.map(|version| fields.set_item("version", version)).transpose()?;
        }
        Ok(fields)
    }

    /// Run the model on a dict of arrays by name, and return its outputs by name.
    ///
    /// A model that fixes its batch size at 1 takes any number of samples along the first axis.
    /// `fetch` names the values of the graph to return in place of the outputs.
    ///
    /// Floats of another width, such as NumPy's default float64, are rounded to the type that the
    /// model takes, and lists of numbers are converted to it. A number that would overflow raises
    /// ValueError. Any other mismatch raises TypeError: integer pixels given to a float input have
    /// usually missed their normalization.
    ///
    /// A run that takes more than `timeout` seconds raises TimeoutError, even in the middle of an
    /// operator. After that, or Ctrl-C, the model can be run again.
    #[pyo3(signature = (inputs, fetch=None, *, timeout=None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        fetch: Option<&Bound<'py, PyAny>>,
        timeout: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let timeout = timeout.map(arguments::timeout).transpose()?;
        self.run_until(inputs, fetch, timeout, &Signals::new())
    }

    /// Like `run`, but calls `check` now and then, and ends with any exception that it raises.
    fn _run_checked<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        fetch: Option<&Bound<'py, PyAny>>,
        check: Py<PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        self.run_until(inputs, fetch, None, &Signals::with_check(check))
    }

    /// The plan: the steps that would run, with each layer's kernel, or why it runs in float.
    ///
    /// `inputs` is an example, as for `run`. It is needed if the model leaves their shapes open.
    #[pyo3(signature = (inputs=None))]
    fn steps(&self, py: Python<'_>, inputs: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Step>> {
        self.report(py, inputs, demitasse::Model::steps)
    }

    /// Run the model once, and return its steps, each with the `seconds` that it took.
    ///
    /// `inputs` is as for `steps`, and zeros by default. Where samples run one by one, only the
    /// first does. The first run of a model is slower than the rest.
    #[pyo3(signature = (inputs=None))]
    fn profile(&self, py: Python<'_>, inputs: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Step>> {
        self.report(py, inputs, demitasse::Model::profile)
    }

    fn __repr__(&self) -> String {
        let list = |ports: &[demitasse::Port]| {
            ports.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        };
        format!("<demitasse.Model ({}) -> ({})>", list(self.0.inputs()), list(self.0.outputs()))
    }
}

impl Model {
    fn run_until<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        fetch: Option<&Bound<'py, PyAny>>,
        timeout: Option<Duration>,
        signals: &Signals,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let arrays = self.named_arrays(inputs)?;
        let views = arrays.iter().map(|(name, array)| Ok((&**name, array.view()?)));
        let views = views.collect::<PyResult<SmallVec<[_; 4]>>>()?;
        let fetch = fetch.map(|names| names_from(names, "fetch")).transpose()?;
        let fetch: Option<Vec<&str>> =
            fetch.as_ref().map(|names| names.iter().map(|name| &**name).collect());

        let outputs = signals.watch(py, timeout, |options| {
            self.0.run_with(&views, fetch.as_ref().map_or(options, |names| options.fetch(names)))
        })?;
        let named = PyDict::new(py);
        for (name, tensor) in outputs {
            named.set_item(name, into_numpy(py, tensor)?)?;
        }
        Ok(named)
    }

    fn report(
        &self,
        py: Python<'_>,
        inputs: Option<&Bound<'_, PyAny>>,
        steps: impl Send
        + Fn(
            &demitasse::Model,
            &[(&str, TensorView)],
        ) -> demitasse::Result<Vec<demitasse::Step>>,
    ) -> PyResult<Vec<Step>> {
        let inputs = inputs
            .map_or_else(|| self.zeros(py).map(Bound::into_any), |inputs| Ok(inputs.clone()))?;
        let arrays = self.named_arrays(&inputs)?;
        let views = arrays.iter().map(|(name, array)| Ok((&**name, array.view()?)));
        let views = views.collect::<PyResult<Vec<_>>>()?;
        Ok(py.detach(move || steps(&self.0, &views)).or_raise()?.into_iter().map(Step).collect())
    }

    /// One sample of zeros for each input whose type and other sizes are fixed.
    fn zeros<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let zeros = PyDict::new(py);
        for port in self.0.inputs() {
            let size = |(axis, size): (usize, &Option<usize>)| size.or((axis == 0).then_some(1));
            let shape = port
                .shape()
                .and_then(|shape| shape.iter().enumerate().map(size).collect::<Option<Vec<_>>>());
            if let Some((dtype, shape)) = port.dtype().zip(shape) {
                zeros.set_item(
                    port.name(),
                    into_numpy(py, Tensor::zeros(dtype, &shape).or_raise()?)?,
                )?;
            } else if port.default_value().is_none() {
                return Err(PyValueError::new_err(format!(
                    "input {:?} is missing, and its type or a size is open ({port}); give an example \
                     in `inputs`",
                    port.name()
                )));
            }
        }
        Ok(zeros)
    }

    pub(crate) fn named_arrays<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<(PyBackedStr, Input<'py>)>> {
        let Ok(inputs) = inputs.cast::<PyMapping>() else {
            let names: Vec<_> = self.0.inputs().iter().map(demitasse::Port::name).collect();
            return Err(wrong_type("inputs", inputs, &format!("a dict with the keys {names:?}")));
        };
        let convert = |item: Bound<'py, PyAny>| {
            let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
            let name = name_from(&key, "a key of inputs")?;
            let mut ports = self.0.inputs().iter().chain(self.0.optional_inputs());
            let port = ports.find(|port| name == port.name());
            let wanted = port.and_then(demitasse::Port::dtype);
            let array = Input::new(&value, format_args!("input {:?}", &*name), wanted)?;
            Ok((name, array))
        };
        inputs.items()?.into_iter().map(convert).collect()
    }
}

/// One name, or any iterable of them.
pub(crate) fn names_from(object: &Bound<'_, PyAny>, place: &str) -> PyResult<Vec<PyBackedStr>> {
    if object.is_instance_of::<PyString>() {
        return Ok(vec![object.extract()?]);
    }
    let names = object.try_iter().map_err(|_| wrong_type(place, object, "a list of names"))?;
    let place = format!("a name in {place}");
    names.map(|name| name_from(&name?, &place)).collect()
}

pub(crate) fn name_from(object: &Bound<'_, PyAny>, place: &str) -> PyResult<PyBackedStr> {
    let name = object.cast::<PyString>().map_err(|_| wrong_type(place, object, "a str"))?;
    name.clone().try_into()
}

/// An input or an output of a model.
#[pyclass(frozen, module = "demitasse")]
pub(crate) struct Port(demitasse::Port);

#[pymethods]
impl Port {
    /// Its name in the graph.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Its element type, or None if the model leaves that open.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyArrayDescr>>> {
        self.0.dtype().map(|dtype| dtypes::to_numpy(py, dtype)).transpose()
    }

    /// Its shape, with None for each size that is left open, or None if even the rank is.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.0.shape().map(|shape| PyTuple::new(py, shape)).transpose()
    }

    /// For each axis of `shape`, the name that the file gives to an open size, such as "batch", or
    /// else None. It is empty if the rank is open.
    #[getter]
    fn size_names<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.size_names())
    }

    fn __repr__(&self) -> String {
        format!("<demitasse.Port {}>", self.0)
    }
}
