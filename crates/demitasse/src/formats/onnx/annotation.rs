//! What a file notes beside its nodes: the integer types with which FINN annotates float tensors, and how
//! its layers may round their inputs.

use std::collections::{BTreeSet, HashMap};

use super::proto::{AnnotationEntry, StringStringEntryProto, TensorAnnotation};
use crate::graph::{Terminal, Value};
use crate::ops::layers::InputRounding;
use crate::ops::levels::Grid;

/// The inputs that are annotated with a type of up to 8 bits, and the numbers of that type.
pub(super) fn whole_inputs(
    inputs: &[Terminal],
    annotations: &[TensorAnnotation],
) -> HashMap<Value, Grid> {
    let inputs: HashMap<&[u8], Value> =
        inputs.iter().map(|input| (input.name.as_bytes(), input.value)).collect();
    let whole = |annotation: &TensorAnnotation| {
        let entry = annotation
            .quant_parameter_tensor_names
            .iter()
            .find(|entry| entry.key == "finn_datatype")?;
        Some((*inputs.get(&annotation.tensor_name[..])?, grid(str::from_utf8(&entry.value).ok()?)?))
    };
    annotations.iter().filter_map(whole).collect()
}

fn grid(datatype: &str) -> Option<Grid> {
    let levels = |prefix| {
        Some(
            1 << datatype
                .strip_prefix(prefix)?
                .parse()
                .ok()
                .filter(|bits: &u32| (1..=8).contains(bits))?,
        )
    };
    let (levels, first, gap): (i32, _, _) = match datatype {
        "BINARY" => (2, 0, 1),
        "BIPOLAR" => (2, -1, 2),
        "TERNARY" => (3, -1, 1),
        _ => levels("UINT")
            .map(|levels| (levels, 0, 1))
            .or(levels("INT").map(|levels| (levels, -levels / 2, 1)))?,
    };
    Some(Grid { levels: levels as usize, first, gap, steps: vec![1.0] })
}

/// Keys of a model's metadata. With the value 8, the first lets layers round their inputs.
const ACTIVATIONS: &str = "demitasse.activations";
const SPAN: &str = "demitasse.activations.span";
/// Its value has the names of nodes, one on each line.
const EXCEPT: &str = "demitasse.activations.except";

pub(super) fn rounding(metadata: &[AnnotationEntry]) -> Option<InputRounding> {
    let values = |key: &'static str| {
        metadata
            .iter()
            .filter(move |entry| entry.key == key)
            .filter_map(|entry| str::from_utf8(&entry.value).ok())
    };
    let mut rounding = values(ACTIVATIONS).any(|bits| bits == "8").then(InputRounding::default)?;
    rounding.span = values(SPAN).find_map(parse_span).unwrap_or(rounding.span);
    rounding.except = values(EXCEPT).flat_map(str::lines).map(String::from).collect();
    Some(rounding)
}

fn parse_span(text: &str) -> Option<usize> {
    text.parse().ok().filter(|span| [64, 128].contains(span))
}

/// Makes a `new` entry stand for the `old` value of its key too, since ONNX allows a key only once.
pub(super) fn merge(new: &mut StringStringEntryProto, old: &[u8]) {
    match (&*new.key, str::from_utf8(old)) {
        (SPAN, Ok(old)) if parse_span(old).is_some() => new.value = old.into(),
        (EXCEPT, Ok(old)) => {
            let names = BTreeSet::from_iter(old.lines().chain(new.value.lines()));
            new.value = Vec::from_iter(names).join("\n");
        }
        _ => {}
    }
}

pub(super) fn permission() -> StringStringEntryProto {
    StringStringEntryProto { key: ACTIVATIONS.into(), value: "8".into() }
}

pub(super) fn span(span: usize) -> StringStringEntryProto {
    StringStringEntryProto { key: SPAN.into(), value: span.to_string() }
}

pub(super) fn exceptions(nodes: &[String]) -> Option<StringStringEntryProto> {
    (!nodes.is_empty())
        .then(|| StringStringEntryProto { key: EXCEPT.into(), value: nodes.join("\n") })
}
