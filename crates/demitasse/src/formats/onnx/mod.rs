//! The importer of ONNX and QONNX models.
//!
//! It knows no ranks or shapes, because those that a file declares for anything but its inputs are
//! often stale. Whatever depends on them is left to the operators. A parameter that moved from an
//! attribute to an input between opsets becomes an input.

mod annotation;
mod builder;
mod elementwise;
mod indexing;
mod linear;
mod narrow;
mod order;
mod proto;
mod qdq;
mod qlinear;
mod qonnx;
mod reduce;
mod resize;
pub(crate) mod rewrite;
mod shape;
mod table;
mod tensor;
mod tensor_file;

use std::path::Path;

use bytes::Bytes;
use prost::Message;

use self::builder::Builder;
use self::narrow::{Narrow, NarrowValues};
use self::proto::{DimensionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto};
use self::table::Domain;
pub use self::tensor_file::read_onnx_tensor;
use super::refuse_unsupported;
use super::size::{check_parts, check_terminals};
use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Pairing, Terminal, Value};
use crate::limits::{MAX_RANK, Memory};
use crate::tensor::Tensor;

/// Before it, broadcasting and training modes followed other rules, some of them by default.
const OLDEST_OPSET: i64 = 7;

/// Operators that meant the same in the opsets before [`OLDEST_OPSET`], and so are read in those too.
const UNCHANGED: &[&str] = &[
    "Constant",
    "Conv",
    "Flatten",
    "Gather",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Identity",
    "MatMul",
    "MaxPool",
    "Not",
    "Relu",
    "Shape",
    "Softmax",
    "Transpose",
];

/// Reads a model. `folder` is where its external data may be.
pub(super) fn read(bytes: Bytes, folder: Option<&Path>, memory: Memory) -> Result<Graph> {
    let (proto, opset) = decode(bytes, memory)?;
    if let Some(index) = proto.node.iter().position(|node| node.op_type.is_empty()) {
        bail!(Format, "node {index} has no operator type");
    }
    refuse_unsupported(proto.node.iter().filter(|node| table::find(node).is_none()).map(label))?;

    let (mut graph, mut narrow_values) = (Graph::new(memory), NarrowValues::default());
    for dense in &proto.initializer {
        let tensor = match Narrow::new(dense.data_type.into()) {
            Some(narrow) => {
                narrow_values.0.insert(&dense.name, narrow);
                narrow.read(dense, folder, graph.memory)
            }
            None => tensor::read(dense, folder, graph.memory),
        };
        add_initializer(&mut graph, &dense.name, tensor)?;
    }
    for sparse in &proto.sparse_initializer {
        let tensor = tensor::read_sparse(sparse, folder, graph.memory);
        add_initializer(&mut graph, &sparse.values.name, tensor)?;
    }
    for input in &proto.input {
        // Older exporters list the initializers as inputs too.
        if graph.names.get(&input.name).is_none_or(|&value| graph.constant(value).is_none()) {
            let value = graph.add_value();
            define(&mut graph, &input.name, value)?;
            let place = format_args!("input {:?}", input.name);
            graph.inputs.push(terminal(input, value).map_err(|error| error.within(place))?);
        }
    }
    check_terminals("inputs", graph.inputs.len())?;
    check_terminals("outputs", proto.output.len())?;
    graph.whole_inputs = annotation::whole_inputs(&graph.inputs, &proto.quantization_annotation);
    for node in order::sort(&proto.node, |name| graph.names.contains_key(name))? {
        let build = table::find(node).expect("unsupported operators were refused");
        let narrow =
            narrow_values.follow(node).map_err(|error| error.within(builder::origin(node)))?;
        Builder::new(&mut graph, node, opset, folder, narrow).import(build)?;
    }
    for output in &proto.output {
        let Some(&value) = graph.names.get(&output.name) else {
            bail!(Format, "nothing defines the output {:?}", output.name);
        };
        narrow_values.refuse(&output.name)?;
        let place = format_args!("output {:?}", output.name);
        graph.outputs.push(terminal(output, value).map_err(|error| error.within(place))?);
    }
    Ok(graph)
}

/// The graph, and the version of the standard operators.
fn decode(bytes: Bytes, memory: Memory) -> Result<(GraphProto, i64)> {
    const DAMAGED: &str = "the file is cut off, damaged or not an ONNX model";

    check_parts(ModelProto::SCHEMA.count_parts(&bytes), memory)?;
    let model = match ModelProto::decode(bytes) {
        Ok(model) => model,
        Err(cause) => bail!(Format, "{DAMAGED} ({cause})"),
    };
    // A file that is cut between two fields decodes well, and only lacks the later ones.
    let (Some(_), Some(graph)) = (model.ir_version, model.graph) else {
        bail!(Format, "{DAMAGED} (it has no graph or no IR version)");
    };
    let is_standard = |domain: &str| Domain::new(domain) == Some(Domain::Standard);
    let opset = match model.opset_import.iter().rfind(|import| is_standard(&import.domain)) {
        Some(import) => import.version,
        None if model.opset_import.is_empty()
            || graph.node.iter().any(|node| is_standard(&node.domain)) =>
        {
            bail!(Format, "{DAMAGED} (it imports no standard opset)")
        }
        None => OLDEST_OPSET,
    };
    let has_changed =
        |node: &&NodeProto| is_standard(&node.domain) && !UNCHANGED.contains(&&*node.op_type);
    if opset < OLDEST_OPSET
        && let Some(node) = graph.node.iter().find(has_changed)
    {
        let operator = node.op_type.escape_debug();
        bail!(
            Unsupported,
            "the model uses opset {opset}, but {operator} needs {OLDEST_OPSET} or later"
        );
    }
    ensure!(!graph.output.is_empty(), Format, "the graph has no outputs");
    Ok((graph, opset))
}

/// An operator's name, with its domain unless that is the default.
fn label(node: &NodeProto) -> String {
    match node.domain.as_str() {
        "" => node.op_type.escape_debug().to_string(),
        domain => format!("{}.{}", domain.escape_debug(), node.op_type.escape_debug()),
    }
}

fn add_initializer(graph: &mut Graph, name: &str, tensor: Result<Tensor>) -> Result<()> {
    let tensor = tensor.map_err(|error| error.within(format_args!("initializer {name:?}")))?;
    let value = graph.add_constant(tensor);
    define(graph, name, value)
}

fn define(graph: &mut Graph, name: &str, value: Value) -> Result<()> {
    ensure!(!name.is_empty(), Format, "an input or an initializer has no name");
    let is_new = graph.names.insert(name.to_owned(), value).is_none();
    ensure!(is_new, Format, "the value {name:?} is defined twice");
    Ok(())
}

fn terminal(info: &ValueInfoProto, value: Value) -> Result<Terminal> {
    let mut terminal = Terminal::untyped(&info.name, value);
    let Some(declared) = &info.declared else {
        return Ok(terminal);
    };
    let Some(declared) = &declared.tensor_type else {
        bail!(Unsupported, "only tensors are supported, not sequences, maps or optionals");
    };
    if declared.elem_type != 0 {
        terminal.dtype = Some(tensor::dtype(declared.elem_type.into())?);
    }
    let rank = declared.shape.as_ref().map_or(0, |shape| shape.dim.len());
    ensure!(rank <= MAX_RANK, Value, "it has {rank} axes, but the limit is {MAX_RANK}");
    // Some exporters write 0 or -1 for a size that they leave open.
    let size = |size: i64| usize::try_from(size).ok().filter(|&size| size > 0);
    terminal.shape = (declared.shape.as_ref())
        .map(|shape| shape.dim.iter().map(|dim| size(dim.dim_value)).collect());
    let axes = declared.shape.as_ref().map_or(&[][..], |shape| &shape.dim);
    let name = |axis: &DimensionProto| {
        let is_named = size(axis.dim_value).is_none() && !axis.dim_param.is_empty();
        is_named.then(|| String::from_utf8_lossy(&axis.dim_param).into_owned())
    };
    terminal.size_names = axes.iter().map(name).collect();
    terminal.pairing = axes.first().is_some_and(is_batch).then_some(Pairing::PerSample);
    Ok(terminal)
}

/// Whether the file calls an axis a batch. One such as `batch*heads` has several rows for a sample.
fn is_batch(axis: &DimensionProto) -> bool {
    let symbol = String::from_utf8_lossy(&axis.dim_param).to_ascii_lowercase();
    axis.denotation == "DATA_BATCH" || symbol.contains("batch") && !symbol.contains(['*', '+', '/'])
}
