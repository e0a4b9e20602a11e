//! One operator of a net, as the function that imports it sees it.
//!
//! An operator's arguments are its attributes. One that the function does not ask for is ignored,
//! as in Caffe2, but with a warning: another version or engine may have given it a meaning. Nothing
//! is known yet about the blobs that come from outside the net, not even those that an init net
//! will fill.

use bytes::Bytes;

use super::attributes::Attributes;
use super::proto::{Argument, OperatorDef};
use crate::error::{Result, abridged, bail, ensure};
use crate::formats::builder::{NodeBuilder, to_size};
use crate::graph::{Graph, Origin, Value};
use crate::ops::Operator;
use crate::tensor::Shape;

/// More than this would bury the first, and let a small file take much memory.
const MAX_WARNINGS: usize = 32;
const MAX_WARNING_BYTES: usize = 1024;

/// Adds the operators that a Caffe2 operator stands for, and gives its first output.
pub(super) type Build = fn(&mut Builder) -> Result<Value>;

pub(super) type Builder<'a> = NodeBuilder<'a, Caffe2Node<'a>>;

pub(super) struct Caffe2Node<'a> {
    proto: &'a OperatorDef,
    attributes: Attributes<'a>,
}

/// Imports an operator whose inputs the graph knows, and points its outputs' names at new values.
pub(super) fn import(graph: &mut Graph, proto: &OperatorDef, build: Build) -> Result<()> {
    let name = std::iter::once(&proto.name).chain(&proto.output).find(|name| !name.is_empty());
    let origin = Origin { name: name.cloned().unwrap_or_default(), operator: proto.kind.clone() };
    let attributes = Attributes::new(&proto.arg).map_err(|error| error.within(&origin))?;
    let node = Builder::with_source(graph, origin, &proto.input, Caffe2Node { proto, attributes });
    node.build_as(&proto.output, |node| {
        ensure!(!proto.output.is_empty(), Value, "the node has no outputs");
        node.refuse_other_arithmetic()?;
        let first = build(node)?;
        for name in Vec::from_iter(node.attributes.unknown()) {
            node.warn(&format!("has the unknown attribute {name:?}, which is ignored"));
        }
        Ok(first)
    })
}

impl<'a> Builder<'a> {
    /// The operator's type, as the file has it.
    pub(super) fn kind(&self) -> &'a str {
        &self.proto.kind
    }

    /// The engines that the operator asks for.
    pub(super) fn engines(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.proto.engine.split(|&byte| byte == b',')
    }

    /// Most engines only choose an implementation. These compute something else.
    fn refuse_other_arithmetic(&self) -> Result<()> {
        for engine in self.engines() {
            let effect = match engine {
                b"GREEDY" if self.kind().contains("BitRowwiseQuantized") => {
                    "searches for the best range of each row"
                }
                _ if engine.starts_with(b"DNNLOWP") => "quantizes the operator",
                _ => continue,
            };
            bail!(
                Unsupported,
                "the engine {:?} {effect}, which is not implemented; remove `engine` to get the \
                 default engine's result",
                String::from_utf8_lossy(engine)
            );
        }
        Ok(())
    }

    /// `remark` follows the node's name. It is made once for each type of operator.
    pub(super) fn warn(&mut self, remark: &str) {
        let (warnings, origin) = (&mut self.graph.warnings, &self.origin);
        let ending = format!("({}) {remark}", origin.operator);
        if warnings.len() < MAX_WARNINGS && !warnings.iter().any(|made| made.ends_with(&ending)) {
            warnings.push(abridged(format!("{origin} {remark}"), MAX_WARNING_BYTES));
        }
    }
}

/// Outputs. One that has the name of an input is still a value of its own, so by default any output
/// may overwrite any input.
impl Builder<'_> {
    /// At least 1.
    pub(super) fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Appends an operator that takes the node's inputs as they are, and gives all its outputs.
    pub(super) fn apply_several(&mut self, op: impl Operator) -> Result<Value> {
        let outputs = self.add_several(op, &self.inputs()?, self.output_count())?;
        self.outputs(&outputs)
    }

    /// Whether that output has the name of that input.
    pub(super) fn overwrites(&self, output: usize, input: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| self.proto.input.get(input) == Some(name))
    }

    /// Demands that the output have the name of the input: `node.must_overwrite(0, 0)?.apply(..)`.
    pub(super) fn must_overwrite(&mut self, output: usize, input: usize) -> Result<&mut Self> {
        ensure!(
            self.overwrites(output, input),
            Value,
            "output {output} must have the name of input {input}, since the operator works in place"
        );
        Ok(self)
    }

    /// Refuses an output that has the name of the input.
    pub(super) fn must_not_overwrite(&mut self, output: usize, input: usize) -> Result<&mut Self> {
        ensure!(
            !self.overwrites(output, input),
            Value,
            "output {output} may not overwrite input {input}, {:?}",
            self.proto.input[input]
        );
        Ok(self)
    }
}

/// Attributes. Each getter gives `None` if the operator lacks the attribute.
impl<'a> Builder<'a> {
    pub(super) fn int(&self, name: &str) -> Result<Option<i64>> {
        self.typed(name, "an integer", |found| found.i)
    }

    /// An integer that is true unless it is 0.
    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        Ok(self.int(name)?.map(|flag| flag != 0))
    }

    /// An integer that is not negative.
    pub(super) fn size(&self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|size| to_size(name, size)).transpose()
    }

    /// A float. Python writers turn a whole number into an integer attribute, so that serves too.
    pub(super) fn float(&self, name: &str) -> Result<Option<f32>> {
        self.typed(name, "a float", |found| found.f.or(found.i.map(|whole| whole as f32)))
    }

    pub(super) fn string(&self, name: &str) -> Result<Option<&'a str>> {
        self.typed(name, "a UTF-8 string", |found| str::from_utf8(found.s.as_ref()?).ok())
    }

    pub(super) fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        self.typed(name, "a list of integers", |found| list(found, &found.ints))
    }

    /// A list of integers that are not negative.
    pub(super) fn sizes(&self, name: &str) -> Result<Option<Shape>> {
        let sizes = |ints: &[i64]| ints.iter().map(|&size| to_size(name, size)).collect();
        self.ints(name)?.map(sizes).transpose()
    }

    pub(super) fn strings(&self, name: &str) -> Result<Option<&'a [Bytes]>> {
        self.typed(name, "a list of strings", |found| list(found, &found.strings))
    }

    /// Whether `order` is NHWC, as against the default of NCHW.
    pub(super) fn has_channels_last(&self) -> Result<bool> {
        match self.string("order")? {
            None | Some("NCHW" | "nchw") => Ok(false),
            Some("NHWC" | "nhwc") => Ok(true),
            Some(order) => bail!(Value, "order is {order:?}, but must be NCHW or NHWC"),
        }
    }

    /// The attribute as the file has it, for one that may be of several types.
    pub(super) fn attribute(&self, name: &str) -> Option<&'a Argument> {
        self.attributes.get(name)
    }

    /// Accepts attributes that Caffe2 knows, but that have no effect here or there.
    pub(super) fn ignore(&self, names: &[&str]) {
        for name in names {
            self.attribute(name);
        }
    }

    fn typed<T>(
        &self,
        name: &str,
        rule: &str,
        get: impl FnOnce(&'a Argument) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.attribute(name).map(get) {
            Some(None) => bail!(Format, "attribute {name:?} must be {rule}"),
            found => Ok(found.flatten()),
        }
    }
}

/// `items`, unless the argument holds something else instead. An empty list has no type.
fn list<'a, T>(argument: &Argument, items: &'a [T]) -> Option<&'a [T]> {
    let Argument { f, i, s, floats, ints, strings, .. } = argument;
    let has_one_value = f.is_some() || i.is_some() || s.is_some();
    (!has_one_value && floats.len() + ints.len() + strings.len() == items.len()).then_some(items)
}
