//! The importer of Caffe2 nets, in binary and in text form.
//!
//! A net reads and writes named blobs, and may write one many times. Each write becomes a value of
//! its own, and a name ends up standing for the last.

mod attributes;
mod builder;
mod codebook;
mod elementwise;
mod fill;
mod layers;
mod linear;
mod partition;
mod proto;
mod scanner;
mod scatter;
mod shape;
mod table;
mod text;
mod window;

use std::collections::HashSet;

use bytes::Bytes;
use prost::Message;

use self::proto::NetDef;
use super::size::{check_parts, check_terminals};
use super::unsupported::refuse_unsupported;
use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Terminal, Value};
use crate::limits::Memory;

/// A net, whose weights are among its inputs.
pub(crate) struct Net {
    /// Its inputs are the blobs that it reads before writing them, in the order of their first use.
    pub graph: Graph,
    /// The net's `external_input`, which may leave out blobs that it reads, and list others.
    pub declared_inputs: Vec<String>,
    /// The inputs whose first reader takes them first, as it would data rather than weights.
    pub leading_inputs: Vec<String>,
    /// The blobs that it writes, in the order of their last writes.
    pub written: Vec<String>,
}

/// The net in a file, or `None` if the file does not look like one.
pub(super) fn decode(bytes: &Bytes, memory: Memory) -> Result<Option<NetDef>> {
    const NEITHER: &str = "the file is not an ONNX model, nor a Caffe2 net in text form";

    // The tags of an ONNX model's version and of a net's operators are both control characters.
    let is_text = |byte: &u8| matches!(byte, b'\t'..=b'\r' | b' '..);
    if bytes.iter().take(1024).all(is_text) {
        let net = text::parse(bytes).map_err(|error| error.within(NEITHER))?;
        ensure!(net != NetDef::default(), Format, "{NEITHER}: it has none of a net's fields");
        return Ok(Some(net));
    }
    // Field 1, which writers put first, is a net's name (a string) but a model's version (a number).
    let has_name = bytes.first() == Some(&0x0a);
    check_parts(NetDef::SCHEMA.count_parts(bytes), memory)?;
    match NetDef::decode(bytes.clone()) {
        Ok(net) if has_name || net.op.iter().any(|op| !op.kind.is_empty()) => Ok(Some(net)),
        Err(cause) if has_name => {
            bail!(Format, "the file is cut off, damaged or not a Caffe2 net ({cause})")
        }
        _ => Ok(None),
    }
}

pub(super) fn import(net: &NetDef, memory: Memory) -> Result<Net> {
    if let Some(index) = net.op.iter().position(|op| op.kind.is_empty()) {
        bail!(Format, "operator {index} has no type");
    }
    let unsupported = net.op.iter().filter(|op| table::find(&op.kind).is_none());
    refuse_unsupported(unsupported.map(|op| op.kind.escape_debug().to_string()))?;

    let mut graph = Graph::new(memory);
    let (mut unread, mut leading_inputs) = (HashSet::new(), Vec::new());
    for (index, op) in net.op.iter().enumerate() {
        let are_named = op.input.iter().chain(&op.output).all(|name| !name.is_empty());
        ensure!(are_named, Format, "operator {index} ({}) has a blob with no name", op.kind);
        leading_inputs
            .extend(op.input.first().filter(|&name| !graph.names.contains_key(name)).cloned());
        for name in &op.input {
            read(&mut graph, name);
            unread.remove(name);
        }
        let build = table::find(&op.kind).expect("unsupported operators were refused");
        builder::import(&mut graph, op, build)?;
        unread.extend(&op.output);
    }

    let mut written = distinct(net.op.iter().flat_map(|op| &op.output).rev());
    written.reverse();
    let outputs = match net.external_output.as_slice() {
        [] => written.iter().filter(|name| unread.contains(name)).cloned().collect(),
        declared => distinct(declared.iter()),
    };
    ensure!(!outputs.is_empty(), Format, "the net has no operators and no outputs");
    check_terminals("outputs", outputs.len())?;
    let declared: HashSet<&String> = net.external_input.iter().collect();
    for name in outputs {
        let is_defined = graph.names.contains_key(&name) || declared.contains(&name);
        ensure!(is_defined, Format, "nothing defines the output {name:?}");
        let value = read(&mut graph, &name);
        graph.outputs.push(Terminal::untyped(&name, value));
    }
    Ok(Net { graph, declared_inputs: distinct(net.external_input.iter()), leading_inputs, written })
}

/// The value that a blob has by now. One that nothing has written yet is an input.
fn read(graph: &mut Graph, name: &str) -> Value {
    graph.names.get(name).copied().unwrap_or_else(|| graph.add_input(name))
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    names.filter(|&name| seen.insert(name)).cloned().collect()
}
