//! Moving the weights that bodies of `If` and `Loop` hold into the main graph, where they can be coded.
//!
//! An `Identity` takes each one's place, so no name in a body changes.

use std::collections::HashMap;

use prost::Message;

use super::super::proto::{NodeProto, TensorProto};
use super::messages::{constant_of, could_be_weights};
use super::wire::{self, tag};
use crate::error::Result;

/// Fewer weights than this would hardly shrink.
const MIN_LEN: i64 = 1024;

/// A copy of a `model` that has been surveyed, if it has such weights. `names` are all that it uses.
pub(super) fn hoisted(model: &[u8], names: &HashMap<String, usize>) -> Result<Option<Vec<u8>>> {
    let mut hoister = Hoister { names, tensors: Vec::new() };
    let Some(mut copy) = hoister.within(
        model,
        &[tag::MODEL_GRAPH, tag::GRAPH_NODE, tag::NODE_ATTRIBUTE, tag::ATTRIBUTE_GRAPH],
    )?
    else {
        return Ok(None);
    };
    let mut graph =
        Vec::from_iter(wire::contents(&wire::fields(&copy)?, tag::MODEL_GRAPH).flatten().copied());
    wire::put_all(&mut graph, tag::GRAPH_INITIALIZER, &hoister.tensors);
    copy = wire::replace(&copy, &[], tag::MODEL_GRAPH, [graph])?;
    Ok(Some(copy))
}

struct Hoister<'a> {
    names: &'a HashMap<String, usize>,
    tensors: Vec<TensorProto>,
}

impl Hoister<'_> {
    /// The new form of a message, if any of the bodies at the end of a `path` of fields changes.
    fn within(&mut self, message: &[u8], path: &[u32]) -> Result<Option<Vec<u8>>> {
        let Some((&first, rest)) = path.split_first() else { return self.body(message) };
        let (fields, mut changed) = (wire::fields(message)?, HashMap::new());
        for (index, field) in fields.iter().enumerate().filter(|(_, field)| field.tag == first) {
            changed
                .extend(self.within(field.body.unwrap_or_default(), rest)?.map(|new| (index, new)));
        }
        Ok((!changed.is_empty()).then(|| wire::with_changes(&fields, changed)))
    }

    fn body(&mut self, graph: &[u8]) -> Result<Option<Vec<u8>>> {
        let nested =
            self.within(graph, &[tag::GRAPH_NODE, tag::NODE_ATTRIBUTE, tag::ATTRIBUTE_GRAPH])?;
        let fields = wire::fields(nested.as_deref().unwrap_or(graph))?;
        let inputs = wire::contents(&fields, tag::GRAPH_INPUT)
            .map(|input| wire::name(input, tag::DECLARATION_NAME));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let (mut first_nodes, mut rest) = (Vec::new(), Vec::new());
        for field in &fields {
            let body = field.body.unwrap_or_default();
            let tensor = match field.tag {
                tag::GRAPH_INITIALIZER => Some(TensorProto::decode(body).map_err(wire::damaged)?),
                tag::GRAPH_NODE if wire::name(body, tag::NODE_TYPE)? == b"Constant" => {
                    let node = NodeProto::decode(body).map_err(wire::damaged)?;
                    constant_of(&node)
                        .map(|(name, tensor)| TensorProto { name: name.clone(), ..tensor.clone() })
                }
                _ => None,
            };
            let is_wanted = |tensor: &TensorProto| {
                let len = tensor.dims.iter().fold(1i64, |len, &size| len.saturating_mul(size));
                could_be_weights(tensor)
                    && len >= MIN_LEN
                    && !inputs.contains(&tensor.name.as_bytes())
            };
            match tensor.filter(is_wanted) {
                Some(tensor) => {
                    wire::put_all(&mut first_nodes, tag::GRAPH_NODE, [&self.hoist(tensor)])
                }
                None => rest.extend_from_slice(field.whole),
            }
        }
        Ok(if first_nodes.is_empty() { nested } else { Some([first_nodes, rest].concat()) })
    }

    /// Takes a tensor, and gives the node that stands for it.
    fn hoist(&mut self, tensor: TensorProto) -> NodeProto {
        let mut name = format!("{}.outer{}", tensor.name, self.tensors.len());
        while self.names.contains_key(&name) {
            name.push('_');
        }
        let (input, output) = (vec![name.clone()], vec![tensor.name.clone()]);
        self.tensors.push(TensorProto { name, ..tensor });
        NodeProto { op_type: "Identity".into(), input, output, ..NodeProto::default() }
    }
}
