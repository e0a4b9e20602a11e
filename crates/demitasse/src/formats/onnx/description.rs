//! What a file says about itself.

use std::collections::BTreeMap;

use super::proto::{GraphProto, ModelProto};

/// What an ONNX file says about itself. In a text that is not UTF-8, the bad bytes are replaced.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The program that wrote it.
    pub producer: String,
    /// The namespace that it belongs to.
    pub domain: String,
    /// The model's own version, if it has one.
    pub version: Option<i64>,
    /// The model's documentation.
    pub documentation: String,
    /// The name of its main graph.
    pub graph_name: String,
    /// That graph's documentation.
    pub graph_documentation: String,
    /// Whatever else its author recorded, such as the names of the classes.
    pub properties: BTreeMap<String, String>,
}

impl Description {
    pub(super) fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let properties = model.metadata_props.iter();
        Self {
            producer: text(&model.producer_name),
            domain: text(&model.domain),
            version: model.model_version,
            documentation: text(&model.doc_string),
            graph_name: text(&graph.name),
            graph_documentation: text(&graph.doc_string),
            properties: properties.map(|entry| (text(&entry.key), text(&entry.value))).collect(),
        }
    }
}
