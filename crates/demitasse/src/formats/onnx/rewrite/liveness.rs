//! Finding the nodes and tensors that a model's outputs depend on, through nested graphs and functions.

use std::collections::{HashMap, HashSet};

use super::wire::{self, Field, tag};
use crate::error::{Result, ensure};
use crate::limits::MAX_NESTING;

type Name<'a> = &'a [u8];

/// The messages that the outputs depend on. Each is known by its address, since names can repeat.
pub(super) struct Live(HashSet<*const u8>);

impl Live {
    pub(super) fn of(model: &[u8]) -> Result<Self> {
        let model = wire::fields(model)?;
        let mut search = Search::default();
        for function in wire::contents(&model, tag::MODEL_FUNCTION) {
            let fields = wire::fields(function)?;
            let key = [tag::FUNCTION_DOMAIN, tag::FUNCTION_NAME, tag::FUNCTION_OVERLOAD];
            search.functions.insert(key.map(|tag| wire::text(&fields, tag)), function);
        }
        search.graph(&wire::merged(&model, tag::MODEL_GRAPH)?, 0)?;
        Ok(Self(search.live))
    }

    /// `message` must be a part of the same bytes as the model.
    pub(super) fn has(&self, message: &[u8]) -> bool {
        self.0.contains(&message.as_ptr())
    }
}

#[derive(Default)]
struct Search<'a> {
    live: HashSet<*const u8>,
    /// By domain, name and overload.
    functions: HashMap<[Name<'a>; 3], &'a [u8]>,
    /// For each function that has been searched, the positions of the inputs that it uses.
    used_inputs: HashMap<*const u8, HashSet<usize>>,
}

impl<'a> Search<'a> {
    /// Gives the names that the graph needs from those around it.
    fn graph(&mut self, graph: &[Field<'a>], depth: usize) -> Result<HashSet<Name<'a>>> {
        let names = |tag| {
            let name = |declaration| wire::name(declaration, tag::DECLARATION_NAME);
            wire::contents(graph, tag).map(name).collect::<Result<Vec<_>>>()
        };
        let nodes = wire::contents(graph, tag::GRAPH_NODE);
        let mut needed = self.nodes(nodes, names(tag::GRAPH_OUTPUT)?, depth)?;
        for dense in wire::contents(graph, tag::GRAPH_INITIALIZER) {
            if needed.remove(wire::name(dense, tag::TENSOR_NAME)?) {
                self.live.insert(dense.as_ptr());
            }
        }
        for sparse in wire::contents(graph, tag::GRAPH_SPARSE_INITIALIZER) {
            if needed.remove(wire::sparse_name(sparse)?) {
                self.keep_sparse(sparse)?;
            }
        }
        for input in names(tag::GRAPH_INPUT)? {
            needed.remove(input);
        }
        Ok(needed)
    }

    /// Follows the `pending` names back through `nodes`, and gives those that no node defines.
    fn nodes(
        &mut self,
        nodes: impl Iterator<Item = &'a [u8]>,
        mut pending: Vec<Name<'a>>,
        depth: usize,
    ) -> Result<HashSet<Name<'a>>> {
        ensure!(
            depth <= MAX_NESTING,
            Format,
            "graphs and calls are nested more than {MAX_NESTING} deep"
        );
        let mut producers = HashMap::new();
        for node in nodes {
            let fields = wire::fields(node)?;
            producers.extend(wire::contents(&fields, tag::NODE_OUTPUT).map(|name| (name, node)));
        }
        let mut undefined = HashSet::new();
        while let Some(name) = pending.pop() {
            match producers.get(name) {
                _ if name.is_empty() => {}
                Some(node) if !self.live.insert(node.as_ptr()) => {}
                Some(node) => pending.extend(self.node(&wire::fields(node)?, depth)?),
                None => _ = undefined.insert(name),
            }
        }
        Ok(undefined)
    }

    /// Gives the names that a node uses.
    fn node(&mut self, node: &[Field<'a>], depth: usize) -> Result<Vec<Name<'a>>> {
        let key = [tag::NODE_DOMAIN, tag::NODE_TYPE, tag::NODE_OVERLOAD];
        let key @ [_, operator, _] = key.map(|tag| wire::text(node, tag));
        let inputs = wire::contents(node, tag::NODE_INPUT);
        let mut used = match self.functions.get(&key) {
            Some(&function) => {
                let positions = self.function(function, depth + 1)?;
                let used = inputs.enumerate().filter(|(at, _)| positions.contains(at));
                used.map(|(_, name)| name).collect()
            }
            None => Vec::from_iter(inputs),
        };
        for attribute in wire::contents(node, tag::NODE_ATTRIBUTE) {
            let fields = wire::fields(attribute)?;
            let last = |tag| wire::contents(&fields, tag).last();
            match (operator, wire::text(&fields, tag::ATTRIBUTE_NAME)) {
                (b"Constant" | b"ConstantOfShape", b"value") => {
                    self.live.extend(last(tag::ATTRIBUTE_TENSOR).map(<[u8]>::as_ptr));
                }
                (b"Constant", b"sparse_value") => last(tag::ATTRIBUTE_SPARSE_TENSOR)
                    .map_or(Ok(()), |sparse| self.keep_sparse(sparse))?,
                _ => used
                    .extend(self.graph(&wire::merged(&fields, tag::ATTRIBUTE_GRAPH)?, depth + 1)?),
            }
        }
        Ok(used)
    }

    /// Gives the positions of the inputs that a function uses.
    fn function(&mut self, function: &'a [u8], depth: usize) -> Result<&HashSet<usize>> {
        if !self.used_inputs.contains_key(&function.as_ptr()) {
            let fields = wire::fields(function)?;
            let outputs = wire::contents(&fields, tag::FUNCTION_OUTPUT).collect();
            let needed = self.nodes(wire::contents(&fields, tag::FUNCTION_NODE), outputs, depth)?;
            let inputs = wire::contents(&fields, tag::FUNCTION_INPUT).enumerate();
            let used = inputs.filter(|(_, name)| needed.contains(name)).map(|(at, _)| at);
            self.used_inputs.insert(function.as_ptr(), used.collect());
        }
        Ok(&self.used_inputs[&function.as_ptr()])
    }

    fn keep_sparse(&mut self, sparse: &[u8]) -> Result<()> {
        let fields = wire::fields(sparse)?;
        let parts = [tag::SPARSE_VALUES, tag::SPARSE_INDICES]
            .map(|tag| wire::contents(&fields, tag).last());
        self.live.extend(parts.into_iter().flatten().chain([sparse]).map(<[u8]>::as_ptr));
        Ok(())
    }
}

/// A copy of `model` whose main graph has no node or initializer that its outputs do not depend on.
/// Also gives the names of the values that are gone.
pub(super) fn pruned(model: &[u8]) -> Result<(Vec<u8>, HashSet<Name<'_>>)> {
    let live = Live::of(model)?;
    let fields = wire::merged(&wire::fields(model)?, tag::MODEL_GRAPH)?;
    let (mut kept, mut gone) = (Vec::new(), HashSet::new());
    for field in &fields {
        match (field.tag, field.body.filter(|body| !live.has(body))) {
            (tag::GRAPH_NODE, Some(node)) => {
                gone.extend(wire::contents(&wire::fields(node)?, tag::NODE_OUTPUT));
            }
            (tag::GRAPH_INITIALIZER, Some(dense)) => {
                gone.insert(wire::name(dense, tag::TENSOR_NAME)?);
            }
            (tag::GRAPH_SPARSE_INITIALIZER, Some(sparse)) => {
                gone.insert(wire::sparse_name(sparse)?);
            }
            _ => kept.push(field),
        }
    }
    gone.remove(&b""[..]);
    let mut graph = Vec::new();
    for field in kept {
        // An input that has lost its default would have to be given.
        let input = field.body.filter(|_| field.tag == tag::GRAPH_INPUT);
        let name = input.map(|input| wire::name(input, tag::DECLARATION_NAME)).transpose()?;
        if !name.is_some_and(|name| gone.contains(name)) {
            graph.extend_from_slice(field.whole);
        }
    }
    Ok((wire::replace(model, &[], tag::MODEL_GRAPH, [graph])?, gone))
}
