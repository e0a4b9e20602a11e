//! An ONNX file, with the indexes that a rewrite needs.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use bytes::Bytes;
use prost::Message;

use super::super::narrow::UINT8;
use super::super::proto::{GraphProto, ModelProto, NodeProto, TensorProto};
use super::super::{OLDEST_OPSET, annotation, bodies, functions, markers, order, tensor};
use super::hoist::hoisted;
use super::messages::{constant_of, standard_type};
use super::survey::Survey;
use super::wire;
use crate::error::{Result, ensure};
use crate::formats::{caffe2, check_is_model};
use crate::limits::Memory;
use crate::tensor::Tensor;

/// The values of `TensorProto.DataType` for integers of 8, 4 and 2 bits.
const INTEGER_TYPES: [i32; 6] = [2, 3, 21, 22, 25, 26];

/// An ONNX file, with any external data moved inside.
pub(crate) struct Document {
    pub(super) bytes: Bytes,
    original_len: usize,
    pub(super) graph: GraphProto,
    pub(super) opset: i64,
    /// Before IR version 4, every initializer must also be an input.
    pub(super) lists_initializers: bool,
    /// The initializers and the outputs of `Constant` nodes.
    pub(super) constants: HashMap<String, TensorProto>,
    /// The names of those outputs.
    pub(super) constant_nodes: HashSet<String>,
    pub(super) readers: Readers,
    /// The nodes with those of all bodies and of every call of a function in line, if the model has such.
    pub(super) expanded: Option<(Vec<NodeProto>, Readers)>,
    /// Whether the file already lets its layers round their inputs.
    pub(super) rounds_activations: bool,
    pub(super) survey: Survey,
    pub(super) memory: Memory,
}

impl Document {
    /// Any external data is beside `path`.
    pub(crate) fn new(bytes: Bytes, path: Option<&Path>, memory: Memory) -> Result<Self> {
        check_is_model(&bytes)?;
        let is_onnx = caffe2::decode(&bytes, memory)?.is_none();
        ensure!(is_onnx, Unsupported, "the model is a Caffe2 net, but must be ONNX");
        // The importer words the faults of a damaged file best.
        let opset = super::super::decode(bytes.clone(), memory)?.opset;
        ensure!(
            opset >= OLDEST_OPSET,
            Unsupported,
            "the model uses opset {opset}, but decoding needs {OLDEST_OPSET} or later"
        );
        let (survey, inlined) = Survey::of(&bytes, path, memory)?;
        let bytes = inlined.map_or(bytes, Bytes::from);
        let original_len = bytes.len();
        let document = Self::index(bytes, survey, (opset, original_len), memory)?;
        if document.expanded.is_none() || document.lists_initializers {
            return Ok(document);
        }
        // Each message around a tensor is copied with it.
        document.memory.check(2 * original_len, "a copy of the model")?;
        match hoisted(&document.bytes, &document.survey.reads)? {
            Some(bytes) => document.with_bytes(bytes),
            None => Ok(document),
        }
    }

    /// The document for an edited copy of this one's `bytes`.
    pub(super) fn with_bytes(self, bytes: Vec<u8>) -> Result<Self> {
        let Self { bytes: old, survey, opset, original_len, mut memory, .. } = self;
        memory.give_back(old.len());
        let (new, _) = Survey::of(&bytes, None, memory)?;
        Self::index(bytes.into(), survey.with_names_of(new), (opset, original_len), memory)
    }

    fn index(
        bytes: Bytes,
        survey: Survey,
        (opset, original_len): (i64, usize),
        memory: Memory,
    ) -> Result<Self> {
        let mut model = ModelProto::decode(bytes.clone()).map_err(wire::damaged)?;
        let rounds_activations = annotation::rounding(&model.metadata_props).is_some();
        let graph = model.graph.unwrap_or_default();
        check_order(&graph)?;
        let expanded = if model.functions.is_empty() && !graph.node.iter().any(markers::has_bodies)
        {
            None
        } else {
            let (mut copy, functions) = (graph.clone(), model.functions.clone());
            // A model with a body that cannot run here is still compressed around it.
            if bodies::flatten(&mut copy, &mut model.functions).is_err() {
                (copy, model.functions) = (graph.clone(), functions);
            }
            functions::inline(&mut copy, &model.functions, opset, memory)?;
            check_order(&copy)?;
            let readers = readers(&copy);
            Some((copy.node, readers))
        };

        let initializers = graph.initializer.iter().map(|tensor| (&tensor.name, tensor));
        let constants = (initializers.chain(graph.node.iter().filter_map(constant_of)))
            .map(|(name, tensor)| (name.clone(), tensor.clone()))
            .collect();
        let lists_initializers = model.ir_version < Some(4);
        let mut memory = memory;
        memory.add(bytes.len());
        let constant_nodes =
            graph.node.iter().filter_map(constant_of).map(|(name, _)| name.clone()).collect();
        Ok(Self {
            constant_nodes,
            readers: readers(&graph),
            expanded,
            rounds_activations,
            bytes,
            original_len,
            graph,
            opset,
            lists_initializers,
            constants,
            survey,
            memory,
        })
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    /// The main graph's nodes, with those of bodies and functions in line.
    pub(super) fn all_nodes(&self) -> &[NodeProto] {
        self.expanded.as_ref().map_or(&self.graph.node, |(nodes, _)| nodes)
    }

    /// The size of the file that it came from, with the external data that was moved inside.
    pub(crate) fn original_len(&self) -> usize {
        self.original_len
    }

    /// Whether a run may replace the constant with this name, by an input.
    pub(crate) fn is_replaceable(&self, name: &str) -> bool {
        !self.lists_initializers && self.graph.input.iter().any(|input| input.name == name)
    }

    /// Whether some tensor is stored as codes into a codebook already.
    pub(crate) fn has_codes(&self) -> bool {
        let looks_up = |&(node, position): &(usize, usize)| {
            let node = &self.graph.node[node];
            position == 1 && standard_type(node) == "Gather"
        };
        let is_bytes = |name: &String| {
            self.constants.get(name).is_some_and(|tensor| tensor.data_type == UINT8)
        };
        let casts = self
            .graph
            .node
            .iter()
            .filter(|node| standard_type(node) == "Cast" && node.input.iter().any(is_bytes));
        casts
            .flat_map(|cast| &cast.output)
            .filter_map(|indices| self.readers.get(indices))
            .flatten()
            .any(looks_up)
    }

    /// Whether some layer's weights are stored as integers already.
    pub(crate) fn has_integer_weights(&self) -> bool {
        let is_integer_matrix = |name: &String| {
            self.constants.get(name).is_some_and(|tensor| {
                tensor.dims.len() >= 2 && INTEGER_TYPES.contains(&tensor.data_type)
            })
        };
        let is_quantized = |node: &&NodeProto| {
            ["DequantizeLinear", "QLinear", "QGemm", "Integer", "NBits", "Bnb4"]
                .iter()
                .any(|part| node.op_type.contains(part))
        };
        self.graph
            .node
            .iter()
            .filter(is_quantized)
            .any(|node| node.input.iter().any(is_integer_matrix))
    }

    /// The account of memory, with the document in it.
    pub(crate) fn memory(&self) -> Memory {
        self.memory
    }

    /// The files from which external data was read.
    pub(crate) fn data_files(&self) -> impl Iterator<Item = &Path> {
        self.survey.data_files.iter().map(AsRef::as_ref)
    }

    /// The locations of the external data that was left out, since no output depends on it.
    pub(crate) fn unused_locations(&self) -> impl Iterator<Item = &str> {
        self.survey.unused_locations.iter().map(AsRef::as_ref)
    }

    /// The constant with this name, if there is one and it is sound.
    pub(super) fn constant(&self, name: &str) -> Option<Tensor> {
        tensor::read(self.constants.get(name)?, None, self.memory).ok()
    }

    pub(crate) fn is_read_once(&self, name: &str) -> bool {
        self.survey.reads.get(name) == Some(&1)
    }
}

/// Refuses cycles, and values that are defined twice or never. A search from a tensor through its
/// readers then meets each node once.
fn check_order(graph: &GraphProto) -> Result<()> {
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    let sparse = graph.sparse_initializer.iter().map(|sparse| &sparse.values);
    let tensors = graph.initializer.iter().chain(sparse).map(|tensor| tensor.name.as_str());
    let given: HashSet<&str> = inputs.chain(tensors).collect();
    order::sort(&graph.node, |name| given.contains(name)).map(drop)
}

/// For each value, the nodes that read it and the position of the input.
pub(super) type Readers = HashMap<String, Vec<(usize, usize)>>;

fn readers(graph: &GraphProto) -> Readers {
    let mut readers = Readers::new();
    for (index, node) in graph.node.iter().enumerate() {
        for (position, input) in node.input.iter().enumerate() {
            readers.entry(input.clone()).or_default().push((index, position));
        }
    }
    readers
}
