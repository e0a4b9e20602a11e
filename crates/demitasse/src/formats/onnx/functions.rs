//! Replacing each call of a model's own functions by the function's body.

use std::collections::{HashMap, HashSet};

use prost::Message;

use super::builder::{label, origin};
use super::domain::Domain;
use super::opsets::{first_opset, standard_opset};
use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use super::table;
use crate::error::{Result, abridged, bail, ensure};
use crate::limits::{MAX_NESTING, MAX_PARTS, Memory};

/// The name of a value in a body starts with those of all the calls around it, up to this length.
const MAX_PREFIX_BYTES: usize = 256;

/// Expands the calls among the graph's nodes. Gives each node's version of the standard operators,
/// which is `opset` unless the node comes from a function that imports another.
pub(super) fn inline(
    graph: &mut GraphProto,
    functions: &[FunctionProto],
    opset: i64,
    memory: Memory,
) -> Result<Vec<i64>> {
    for node in &graph.node {
        if let Some(AttributeProto { name, .. }) = node.attribute.iter().find(|a| is_reference(a)) {
            let node = origin(node);
            bail!(Format, "{node}: attribute {name:?} is a reference, but is not in a function");
        }
    }
    if functions.is_empty() {
        return Ok(vec![opset; graph.node.len()]);
    }
    let library = Library::new(functions)?;
    let parts = library.count_parts(&graph.node, opset, &mut Vec::new(), &mut HashMap::new())?;
    ensure!(
        parts <= MAX_PARTS,
        Format,
        "the model's functions expand to at least {parts} nodes, attributes and names, but the limit is {MAX_PARTS}"
    );
    let taken = names(graph).cloned().collect();
    let mut expansion =
        Expansion { library, taken, clashes: 0, nodes: Vec::new(), opsets: Vec::new(), memory };
    for node in std::mem::take(&mut graph.node) {
        expansion.add(node, opset, 0)?;
    }
    graph.node = expansion.nodes;
    Ok(expansion.opsets)
}

/// A function's domain, name and overload.
type Key<'a> = [&'a str; 3];

struct Library<'a>(HashMap<Key<'a>, &'a FunctionProto>);

impl<'a> Library<'a> {
    fn new(functions: &'a [FunctionProto]) -> Result<Self> {
        let mut by_key = HashMap::new();
        for function in functions {
            let is_new = by_key.insert(key(function), function).is_none();
            ensure!(is_new, Format, "the function {:?} is defined twice", function.name);
        }
        Ok(Self(by_key))
    }

    /// A supported operator is not expanded: the bodies that exporters give to quantizers are slower, or
    /// only stand-ins. But where `opset` has no operator of its name, a function is the only definition.
    fn callee(&self, node: &NodeProto, opset: i64) -> Option<&'a FunctionProto> {
        // The shorter borrow lets the map be searched with the node's own strings.
        let by_key: &HashMap<Key<'_>, &'a FunctionProto> = &self.0;
        let function = by_key.get(&[&*node.domain, &*node.op_type, &*node.overload])?;
        let is_operator = Domain::new(&node.domain).is_some_and(|domain| {
            let is_in_opset = || first_opset(&node.op_type).is_some_and(|first| first <= opset);
            table::row(domain, &node.op_type).is_some()
                && (domain != Domain::Standard || is_in_opset())
        });
        (!is_operator).then_some(*function)
    }

    /// The size of `nodes` once they are expanded. A few functions that each call the next twice
    /// would fill any memory, so this is found first, with one visit to each function.
    fn count_parts(
        &self,
        nodes: &[NodeProto],
        opset: i64,
        callers: &mut Vec<Key<'a>>,
        counted: &mut HashMap<(Key<'a>, i64), usize>,
    ) -> Result<usize> {
        let mut total = 0usize;
        for node in nodes {
            total = total
                .saturating_add(1 + node.input.len() + node.output.len() + node.attribute.len());
            let Some(function) = self.callee(node, opset) else { continue };
            let (callee, opset) =
                (key(function), standard_opset(&function.opset_import).unwrap_or(opset));
            if !counted.contains_key(&(callee, opset)) {
                ensure!(
                    !callers.contains(&callee),
                    Format,
                    "the function {} calls itself, directly or through others, but none may",
                    label(node)
                );
                check_depth(node, callers.len())?;
                callers.push(callee);
                let body = self.count_parts(&function.node, opset, callers, counted)?;
                callers.pop();
                let FunctionProto { input, output, attribute, defaults, opset_import, .. } =
                    function;
                let signature = input.len() + output.len() + attribute.len() + defaults.len();
                counted
                    .insert((callee, opset), body.saturating_add(signature + opset_import.len()));
            }
            total = total.saturating_add(counted[&(callee, opset)]);
        }
        Ok(total)
    }
}

struct Expansion<'a> {
    library: Library<'a>,
    /// The name of every value so far.
    taken: HashSet<String>,
    /// How many new names have had to be numbered.
    clashes: usize,
    nodes: Vec<NodeProto>,
    opsets: Vec<i64>,
    /// Counts the copies, whose names and attributes may be of any length.
    memory: Memory,
}

impl Expansion<'_> {
    /// Appends a node that lies within `depth` calls, or the nodes that it stands for.
    fn add(&mut self, node: NodeProto, opset: i64, depth: usize) -> Result<()> {
        let Some(function) = self.library.callee(&node, opset) else {
            self.nodes.push(node);
            self.opsets.push(opset);
            return Ok(());
        };
        check_depth(&node, depth)?;
        let body = self.body(&node, function).map_err(|error| error.within(origin(&node)))?;
        let opset = standard_opset(&function.opset_import).unwrap_or(opset);
        body.into_iter().try_for_each(|node| self.add(node, opset, depth + 1))
    }

    /// The function's nodes, with the values and the attributes of `call`.
    fn body(&mut self, call: &NodeProto, function: &FunctionProto) -> Result<Vec<NodeProto>> {
        check_count("inputs", &call.input, &function.input)?;
        check_count("outputs", &call.output, &function.output)?;
        self.memory.take(function.encoded_len(), "expanding the function")?;
        let arguments = arguments(call, function)?;
        let prefix = abridged(origin(call).name, MAX_PREFIX_BYTES);

        // An input that the call leaves out is left out of the nodes that read it.
        let inputs = call.input.iter().cloned().chain(std::iter::repeat(String::new()));
        let mut scope: HashMap<&str, String> =
            function.input.iter().map(|own| &**own).zip(inputs).collect();
        scope.insert("", String::new());
        let mut body = Vec::new();
        for (own, given) in
            function.output.iter().zip(&call.output).filter(|pair| !pair.1.is_empty())
        {
            match scope.get(own.as_str()) {
                Some(earlier) => body.push(NodeProto {
                    op_type: "Identity".into(),
                    input: vec![self.copy(earlier)?],
                    output: vec![given.clone()],
                    ..NodeProto::default()
                }),
                None => drop(scope.insert(own, given.clone())),
            }
        }
        for node in &function.node {
            let mut copy =
                NodeProto { attribute: self.attributes(node, &arguments)?, ..node.clone() };
            let names = copy.input.iter_mut().chain(&mut copy.output);
            for (name, own) in names.zip(node.input.iter().chain(&node.output)) {
                let renamed = scope.entry(own).or_insert_with(|| self.new_name(&prefix, own));
                *name = self.copy(renamed)?;
            }
            if !node.name.is_empty() {
                copy.name = self.copy(&format!("{prefix}/{}", node.name))?;
            }
            body.push(copy);
        }
        Ok(body)
    }

    /// A node's attributes, with each reference replaced by its argument, or dropped if it has none.
    fn attributes(
        &mut self,
        node: &NodeProto,
        arguments: &HashMap<&str, &AttributeProto>,
    ) -> Result<Vec<AttributeProto>> {
        let mut attributes = Vec::new();
        for own in &node.attribute {
            let value =
                if is_reference(own) { arguments.get(&*own.reference).copied() } else { Some(own) };
            let Some(value) = value else { continue };
            // One byte of a list can become an integer of eight. Raw data is shared, not copied.
            let shared = value.t.as_ref().map_or(0, |tensor| tensor.raw_data.len());
            let bytes = size_of::<AttributeProto>() + 8 * (value.encoded_len() - shared);
            self.memory.take(bytes, "expanding the function")?;
            attributes.push(AttributeProto {
                name: own.name.clone(),
                reference: String::new(),
                ..value.clone()
            });
        }
        Ok(attributes)
    }

    fn new_name(&mut self, prefix: &str, own: &str) -> String {
        let mut name = format!("{prefix}/{own}");
        while !self.taken.insert(name.clone()) {
            self.clashes += 1;
            name = format!("{prefix}/{own}#{}", self.clashes);
        }
        name
    }

    /// A name counts twice, since `taken` may have it too.
    fn copy(&mut self, name: &str) -> Result<String> {
        self.memory.take(2 * (size_of::<String>() + name.len()), "expanding the function")?;
        Ok(name.to_owned())
    }
}

/// The attributes of a call by name, and the function's defaults for those that it lacks.
fn arguments<'a>(
    call: &'a NodeProto,
    function: &'a FunctionProto,
) -> Result<HashMap<&'a str, &'a AttributeProto>> {
    let defaults = function.defaults.iter().map(|default| &default.name);
    let declared: HashSet<&String> = function.attribute.iter().chain(defaults).collect();
    if let Some(other) = call.attribute.iter().find(|given| !declared.contains(&given.name)) {
        bail!(Value, "attribute {:?} is given, but the function does not take it", other.name);
    }
    Ok(function.defaults.iter().chain(&call.attribute).map(|value| (&*value.name, value)).collect())
}

fn check_count(kind: &str, given: &[String], declared: &[String]) -> Result<()> {
    let (given, most) = (given.len(), declared.len());
    ensure!(given <= most, Value, "the number of {kind} is {given}, but must be at most {most}");
    Ok(())
}

fn check_depth(call: &NodeProto, depth: usize) -> Result<()> {
    ensure!(
        depth < MAX_NESTING,
        Format,
        "the function {} is called {} calls deep, but the limit is {MAX_NESTING}",
        label(call),
        depth + 1
    );
    Ok(())
}

/// Every name that the graph defines or reads.
fn names(graph: &GraphProto) -> impl Iterator<Item = &String> {
    let terminals = graph.input.iter().chain(&graph.output).map(|info| &info.name);
    let sparse = graph.sparse_initializer.iter().map(|sparse| &sparse.values);
    let tensors = graph.initializer.iter().chain(sparse).map(|tensor| &tensor.name);
    let in_nodes = graph.node.iter().flat_map(|node| node.input.iter().chain(&node.output));
    terminals.chain(tensors).chain(in_nodes)
}

fn key(function: &FunctionProto) -> Key<'_> {
    [&function.domain, &function.name, &function.overload]
}

fn is_reference(attribute: &AttributeProto) -> bool {
    !attribute.reference.is_empty()
}
