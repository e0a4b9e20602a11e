//! What a model tells about itself.

use std::fmt;
use std::time::Duration;

use crate::graph::{Graph, Node, Terminal};
use crate::ops::codebook::CodedLayer;
use crate::ops::elementwise::Fused;
use crate::ops::layers::{Conv, Layer, MatMul, Report};
use crate::ops::lowbit::QConvOperator;
use crate::tensor::{DType, Tensor, TensorType};

/// An input or an output of a model. It is displayed as `x: float32 [batch, 3, ?, ?]`, where
/// an open size has its name, or else a question mark.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    dtype: Option<DType>,
    shape: Option<Vec<Option<usize>>>,
    size_names: Vec<Option<String>>,
    default_value: Option<Tensor>,
}

impl Port {
    pub(super) fn new(Terminal { name, dtype, shape, size_names, .. }: &Terminal) -> Self {
        let mut size_names = size_names.clone();
        size_names.resize(shape.as_ref().map_or(0, Vec::len), None);
        Self { dtype: *dtype, shape: shape.clone(), size_names, ..Self::untyped(name, None) }
    }

    pub(super) fn untyped(name: &str, default_value: Option<Tensor>) -> Self {
        Self {
            name: name.to_owned(),
            dtype: None,
            shape: None,
            size_names: Vec::new(),
            default_value,
        }
    }

    /// Its name in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type, if the model fixes it.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// Its shape, if the model fixes the rank, with `None` for each size that is left open.
    pub fn shape(&self) -> Option<&[Option<usize>]> {
        self.shape.as_deref()
    }

    /// For each axis of its [`shape`](Self::shape), the name that the file gives to an open size,
    /// such as `batch`. It is empty if the rank is open.
    pub fn size_names(&self) -> &[Option<String>] {
        &self.size_names
    }

    /// What stands for an input that a run leaves out: its blob in a Caffe2 init net.
    pub fn default_value(&self) -> Option<&Tensor> {
        self.default_value.as_ref()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.name().escape_debug())?;
        match self.dtype() {
            Some(dtype) => write!(f, " {dtype}")?,
            None => f.write_str(" any type")?,
        }
        self.shape().map_or(Ok(()), |shape| write!(f, " {}", format_shape(shape, &self.size_names)))
    }
}

pub(super) fn format_shape(shape: &[Option<usize>], names: &[Option<String>]) -> String {
    let show = |(axis, size): (usize, &Option<usize>)| match (size, names.get(axis)) {
        (Some(size), _) => size.to_string(),
        (None, Some(Some(name))) => name.escape_debug().to_string(),
        (None, _) => "?".into(),
    };
    let sizes: Vec<String> = shape.iter().enumerate().map(show).collect();
    format!("[{}]", sizes.join(", "))
}

/// One step of a model's plan. Which steps a model has, and their wording, may change between releases.
#[derive(Clone, Debug)]
pub struct Step {
    name: String,
    operator: String,
    output: Option<TensorType>,
    kernel: Option<&'static str>,
    microkernel: Option<String>,
    weight_bits: Option<u32>,
    activation_bits: Option<u32>,
    note: Option<&'static str>,
    pub(super) time: Option<Duration>,
}

impl Step {
    pub(super) fn new(graph: &Graph, node: &Node) -> Self {
        let is_plain_layer =
            node.op.downcast::<Conv>().is_some() || node.op.downcast::<MatMul>().is_some();
        let why_float = Some("its weights are not packed ahead of time");
        let plain = || Report {
            kernel: "float",
            microkernel: None,
            weight_bits: None,
            activation_bits: None,
            why_float,
        };
        let qconv = || {
            node.op
                .downcast::<QConvOperator>()?
                .report(graph.memory, graph.type_of(node.inputs[1])?)
                .ok()
        };
        let layer = node.op.downcast::<Layer>().map(Layer::report);
        let coded = || {
            let weight_bits = Some(node.op.downcast::<CodedLayer>()?.weights.bits());
            Some(Report {
                weight_bits,
                why_float: Some("its weights are decoded as they are used"),
                ..plain()
            })
        };
        let layer = layer.or_else(qconv).or_else(coded).or_else(|| is_plain_layer.then(plain));
        let layer = layer.as_ref();
        Self {
            name: node.origin.name.clone(),
            operator: match node.op.downcast::<Fused>() {
                Some(fused) => fused.contents(),
                None if layer.is_some() => node.origin.operator.clone(),
                None => node.op.name().to_owned(),
            },
            output: node.outputs.first().and_then(|&output| graph.type_of(output)).cloned(),
            kernel: layer.map(|layer| layer.kernel),
            microkernel: layer.and_then(|layer| layer.microkernel.clone()),
            weight_bits: layer.and_then(|layer| layer.weight_bits),
            activation_bits: layer.and_then(|layer| layer.activation_bits),
            note: layer.and_then(|layer| layer.why_float),
            time: None,
        }
    }

    /// The name of the node, in the file, from which the step comes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the step does, such as `Conv`, or `Mul+Add+Tanh` for pointwise operators that run as one.
    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// The type and shape of its first output, unless they depend on values. Images have their
    /// channels last, and levels are `uint8`.
    pub fn output(&self) -> Option<(DType, &[usize])> {
        self.output.as_ref().map(|output| (output.dtype, output.shape.as_slice()))
    }

    /// For a convolution or a dense layer, the kind of kernel that runs it: `low-bit lookup`,
    /// `low-bit popcount`, `integer`, `depthwise` or `float`. It may depend on the CPU.
    pub fn kernel(&self) -> Option<&str> {
        self.kernel
    }

    /// For a layer whose weights are packed ahead of time, the inner loop that was chosen for this
    /// CPU, with its tile and its instructions, such as `dot 6x64 avx512-vnni`.
    pub fn microkernel(&self) -> Option<&str> {
        self.microkernel.as_deref()
    }

    /// The width of a layer's weights, if they are quantized.
    pub fn weight_bits(&self) -> Option<u32> {
        self.weight_bits
    }

    /// The width of a layer's input, if it is quantized.
    pub fn activation_bits(&self) -> Option<u32> {
        self.activation_bits
    }

    /// Why a layer runs in float, or what else a person should know about the step.
    pub fn note(&self) -> Option<&str> {
        self.note
    }

    /// How long the step took, if it comes from [`Model::profile`](crate::Model::profile).
    pub fn time(&self) -> Option<Duration> {
        self.time
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.operator.escape_debug(), self.name)?;
        let widths = [('W', self.weight_bits), ('A', self.activation_bits)];
        let widths: String =
            widths.iter().filter_map(|&(side, bits)| Some(format!("{side}{}", bits?))).collect();
        match self.kernel {
            Some(kernel) if widths.is_empty() => write!(f, ": {kernel}"),
            Some(kernel) => write!(f, ": {widths}, {kernel}"),
            None => Ok(()),
        }
    }
}
