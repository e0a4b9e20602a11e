//! The importer of ONNX and QONNX models.
//!
//! It knows no ranks or shapes, because those that a file declares for anything but its inputs are
//! often stale. Whatever depends on them is left to the operators. A parameter that moved from an
//! attribute to an input between opsets becomes an input.

mod activations;
mod annotation;
mod attention;
mod block_formats;
mod block_quantized;
mod bodies;
mod builder;
mod control;
mod decoder;
mod description;
mod domain;
mod dynamic;
mod elementwise;
mod external;
mod functions;
mod fused;
mod group_norm;
mod half_weights;
mod indexing;
mod linear;
mod markers;
mod narrow;
mod opsets;
mod order;
mod proto;
mod qdq;
mod qlinear;
mod qonnx;
mod quant_lstm;
mod random;
mod recurrent;
mod reduce;
mod reload;
mod resize;
pub(crate) mod rewrite;
mod sampling;
mod sequences;
mod shape;
mod small_floats;
mod table;
mod tensor;
mod tensor_file;
mod volume;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;

use self::builder::{Builder, label};
pub use self::description::Description;
use self::narrow::{Narrow, NarrowValues};
use self::opsets::{OLDEST_OPSET, check_opset, is_standard, standard_opset};
use self::proto::{DimensionProto, FunctionProto, GraphProto, ModelProto, ValueInfoProto};
pub(crate) use self::reload::Reload;
use self::small_floats::SmallFloats;
pub use self::tensor_file::read_onnx_tensor;
use super::size::{check_parts, check_terminals};
use super::unsupported::refuse_unsupported;
use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Pairing, Terminal, Value};
use crate::limits::{MAX_RANK, Memory};
use crate::ops::layers::InputRounding;
use crate::tensor::Tensor;

/// What the importer hands to the runtime.
pub(crate) struct OnnxModel {
    pub graph: Graph,
    pub replaceable: Option<Replaceable>,
    pub metadata: FileMetadata,
    /// Whether the file lets layers with quantized weights round their inputs to 8 bits.
    pub rounding: Option<InputRounding>,
}

/// What a caller may need to know of the file, though no pass or operator does.
pub(crate) struct FileMetadata {
    pub small_floats: SmallFloats,
    /// The files of external data that the model names.
    pub data_files: Vec<PathBuf>,
    pub description: Box<Description>,
}

/// The inputs that have an initializer as their default, and the means to import without it.
pub(crate) struct Replaceable {
    pub inputs: Vec<Terminal>,
    pub file: Reload,
}

/// A model's file, decoded and checked as a whole.
struct Decoded {
    graph: GraphProto,
    functions: Vec<FunctionProto>,
    /// The version of the standard operators.
    opset: i64,
    /// Before IR version 4, every initializer must be listed as an input, though it is a constant.
    has_defaults: bool,
    rounding: Option<InputRounding>,
    description: Box<Description>,
}

/// Reads a model whose external data may be beside `path`. The initializers in `replaced` give way
/// to the inputs of their names.
pub(super) fn read(
    bytes: Bytes,
    path: Option<&Path>,
    replaced: &[&str],
    memory: Memory,
) -> Result<OnnxModel> {
    let Decoded { graph: mut proto, mut functions, opset, has_defaults, rounding, description } =
        decode(bytes.clone(), memory)?;
    bodies::flatten(&mut proto, &mut functions)?;
    let mut opsets = functions::inline(&mut proto, &functions, opset, memory)?;
    if let Some(index) = proto.node.iter().position(|node| node.op_type.is_empty()) {
        bail!(Format, "node {index} has no operator type");
    }
    proto.node.iter().zip(&opsets).try_for_each(|(node, &opset)| check_opset(node, opset))?;
    refuse_unsupported(unsupported(&proto).into_iter())?;
    let replaced: HashSet<&str> = replaced.iter().copied().collect();
    proto.initializer.retain(|dense| !replaced.contains(&*dense.name));
    proto.sparse_initializer.retain(|sparse| !replaced.contains(&*sparse.values.name));
    half_weights::hoist_constants(&mut proto, &mut opsets);

    let (mut graph, mut narrow_values) = (Graph::new(memory), NarrowValues::default());
    let (mut small_floats, mut data_files) = (SmallFloats::default(), Vec::new());
    if let Some(path) = path {
        let locations = external::locations(&proto).into_iter();
        data_files = locations.map(|at| external::beside(path, at)).collect();
    }
    for dense in &proto.initializer {
        let tensor = match Narrow::new(dense.data_type.into()) {
            Some(narrow) => {
                narrow_values.0.insert(&dense.name, narrow);
                narrow.read(dense, path, graph.memory)
            }
            None if half_weights::stays_half(dense) => tensor::read(dense, path, graph.memory),
            None => tensor::read_wide(dense, path, graph.memory),
        };
        add_initializer(&mut graph, &dense.name, tensor)?;
        small_floats.note(&dense.name, dense.data_type);
    }
    for sparse in &proto.sparse_initializer {
        let tensor = tensor::read_sparse(sparse, path, graph.memory);
        add_initializer(&mut graph, &sparse.values.name, tensor)?;
        small_floats.note(&sparse.values.name, sparse.values.data_type);
    }
    let defaults = add_inputs(&mut graph, &mut small_floats, &proto.input)?;
    half_weights::add_casts(&mut graph, &proto.initializer)?;
    check_terminals("outputs", proto.output.len())?;
    graph.whole_inputs = annotation::whole_inputs(&graph.inputs, &proto.quantization_annotation);
    for index in order::sort(&proto.node, |name| graph.names.contains_key(name))? {
        let node = &proto.node[index];
        let build = table::find(node).expect("unsupported operators were refused");
        let narrow =
            narrow_values.follow(node).map_err(|error| error.within(builder::origin(node)))?;
        small_floats.follow(node);
        Builder::new(&mut graph, node, opsets[index], path, narrow, &small_floats).import(build)?;
    }
    for name in bodies::inner_names(&proto.node) {
        graph.names.remove(name);
    }
    graph.plans_in_stages = true;
    for output in &proto.output {
        let Some(&value) = graph.names.get(&output.name) else {
            bail!(Format, "nothing defines the output {:?}", output.name);
        };
        narrow_values.refuse(&output.name)?;
        let place = format_args!("output {:?}", output.name);
        let mut output = terminal(output, value).map_err(|error| error.within(place))?;
        small_floats.restore_output(&mut graph, &mut output)?;
        graph.outputs.push(output);
    }
    let replaceable = if has_defaults && !defaults.is_empty() {
        Some(Replaceable { inputs: defaults, file: Reload::new(bytes, path, &proto)? })
    } else {
        None
    };
    let metadata = FileMetadata { small_floats, data_files, description };
    Ok(OnnxModel { graph, replaceable, metadata, rounding })
}

/// The operators that are not supported, with those in the bodies of such operators.
fn unsupported(graph: &GraphProto) -> Vec<String> {
    let mut labels = Vec::new();
    for node in &graph.node {
        labels.extend(table::find(node).is_none().then(|| label(node)));
        labels.extend(
            node.attribute.iter().filter_map(|found| found.g.as_deref()).flat_map(unsupported),
        );
    }
    labels
}

impl Reload {
    /// The graph in which the initializers named in `replaced` are inputs.
    pub(crate) fn import(&self, replaced: &[&str], memory: Memory) -> Result<Graph> {
        let (bytes, path) = self.contents(memory)?;
        Ok(read(bytes, path, replaced, memory)?.graph)
    }
}

/// Adds the inputs that have no initializer, and gives the others.
fn add_inputs(
    graph: &mut Graph,
    small_floats: &mut SmallFloats,
    inputs: &[ValueInfoProto],
) -> Result<Vec<Terminal>> {
    let (mut defaults, mut seen) = (Vec::new(), HashSet::new());
    for input in inputs {
        match graph.names.get(&input.name).filter(|&&value| graph.constant(value).is_some()) {
            // One of a type that no caller can give, such as int4, stays a constant.
            Some(&value) => {
                defaults.extend(terminal(input, value).ok().filter(|_| seen.insert(&input.name)))
            }
            None => {
                let place = format_args!("input {:?}", input.name);
                let mut input =
                    terminal(input, graph.add_value()).map_err(|error| error.within(place))?;
                let value = small_floats.widen_input(graph, &mut input)?;
                define(graph, &input.name, value)?;
                graph.inputs.push(input);
            }
        }
    }
    check_terminals("inputs", graph.inputs.len()).map(|()| defaults)
}

fn decode(bytes: Bytes, memory: Memory) -> Result<Decoded> {
    const DAMAGED: &str = "the file is cut off, damaged or not an ONNX model";

    check_parts(ModelProto::SCHEMA.count_parts(&bytes), memory)?;
    let mut model = match ModelProto::decode(bytes) {
        Ok(model) => model,
        Err(cause) => {
            // The cause lists every field that it lies in, which for deep nesting is a hundred.
            let cause = cause.to_string();
            let parts = Vec::from_iter(cause.split(": "));
            bail!(Format, "{DAMAGED} ({})", parts[parts.len().saturating_sub(5)..].join(": "))
        }
    };
    // A file that is cut between two fields decodes well, and only lacks the later ones.
    let (Some(ir_version), Some(graph)) = (model.ir_version, model.graph.take()) else {
        bail!(Format, "{DAMAGED} (it has no graph or no IR version)");
    };
    let opset = match standard_opset(&model.opset_import) {
        Some(opset) => opset,
        None if model.opset_import.is_empty()
            || graph.node.iter().any(|node| is_standard(&node.domain)) =>
        {
            bail!(Format, "{DAMAGED} (it imports no standard opset)")
        }
        None => OLDEST_OPSET,
    };
    ensure!(!graph.output.is_empty(), Format, "the graph has no outputs");
    let rounding = annotation::rounding(&model.metadata_props);
    Ok(Decoded {
        description: Box::new(Description::new(&model, &graph)),
        graph,
        functions: model.functions,
        opset,
        has_defaults: ir_version >= 4,
        rounding,
    })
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
    terminal.pairing = axes.first().is_some_and(is_batch).then_some(Pairing::NamedBatch);
    Ok(terminal)
}

/// Whether the file calls an axis a batch. One such as `batch*heads` has several rows for a sample.
fn is_batch(axis: &DimensionProto) -> bool {
    let symbol = String::from_utf8_lossy(&axis.dim_param).to_ascii_lowercase();
    axis.denotation == "DATA_BATCH" || symbol.contains("batch") && !symbol.contains(['*', '+', '/'])
}
