//! A walk through every graph of a model, nested ones included, that moves external data inside.
//!
//! A model may name any file beside it, and the copy may be published. So data that no output depends
//! on is never read, and a file that seems not to be the model's own is refused.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use prost::Message;

use super::super::narrow::Narrow;
use super::super::proto::TensorProto;
use super::super::{external, tensor};
use super::liveness::{self, Live};
use super::messages::with_data;
use super::wire::{self, tag};
use crate::error::{Result, bail, ensure};
use crate::limits::{MAX_NESTING, Memory};

/// What a field of `onnx.proto` holds, for those that lead to tensors or to the names of values.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Training,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
    Declaration,
    Output,
    Name,
    NameRead,
}

impl Kind {
    fn of_field(self, tag: u32) -> Option<Self> {
        use Kind::*;
        Some(match (self, tag) {
            (Model, 7) | (Training, 1 | 2) | (Attribute, 6 | 11) => Graph,
            (Model, 20) => Training,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => SparseTensor,
            (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => Tensor,
            (Graph, 11 | 13) => Declaration,
            (Graph, 12) => Output,
            (Node, 2 | 3) | (Tensor, 8) | (Declaration, 1) => Name,
            (Node | Output, 1) => NameRead,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// The name of every value and node, with how many node inputs and graph outputs read it.
    pub reads: HashMap<String, usize>,
    /// The files whose data was moved inside.
    pub data_files: BTreeSet<PathBuf>,
    /// The locations of the tensors that were left out, since no output depends on them.
    pub unused_locations: BTreeSet<String>,
    /// How far the tensors reach into the file at each location, whether they are used or not.
    ends: BTreeMap<String, u64>,
    /// Counts the external data, which many tensors may share.
    memory: Memory,
    /// A function's names are its own, so a read within one is not a read of the graph's value.
    is_in_function: bool,
    /// Whether a function has a nested graph, which may read any value that is passed to the function.
    pub has_graph_in_function: bool,
}

/// The model that is being walked.
struct ModelFile<'a> {
    model: &'a [u8],
    path: Option<&'a Path>,
    /// Found at the first external tensor, since most models have none.
    live: Option<Live>,
}

impl ModelFile<'_> {
    fn uses(&mut self, tensor: &[u8]) -> Result<bool> {
        let live = match &mut self.live {
            Some(live) => live,
            none => none.insert(Live::of(self.model)?),
        };
        Ok(live.has(tensor))
    }
}

impl Survey {
    /// Surveys a model. If it has external data, also gives a copy with that data inside.
    pub(super) fn of(
        model: &[u8],
        path: Option<&Path>,
        memory: Memory,
    ) -> Result<(Self, Option<Vec<u8>>)> {
        let walk = |model: &[u8]| {
            let mut survey = Self { memory, ..Self::default() };
            let inlined =
                survey.visit(Kind::Model, model, &mut ModelFile { model, path, live: None }, 0)?;
            Ok((survey, inlined))
        };
        let (first, inlined) = walk(model)?;
        if let Some(path) = path {
            for (location, &end) in &first.ends {
                if first.data_files.contains(&external::beside(path, location)) {
                    external::refuse_foreign(path, location, end)?;
                }
            }
        }
        let Some(unused) = first.unused_locations.first() else { return Ok((first, inlined)) };
        drop(inlined);
        let (pruned, gone) = liveness::pruned(model)?;
        let (survey, inlined) = walk(&pruned)?;
        let is_read = |name: &&[u8]| survey.reads.get(&*String::from_utf8_lossy(name)) > Some(&0);
        if let Some(location) =
            survey.unused_locations.first().or(gone.iter().any(is_read).then_some(unused))
        {
            bail!(
                Format,
                "a tensor that no output depends on names the file {location:?}, which is not copied: \
                 remove that tensor, or save the model with its data inside"
            );
        }
        let survey = Self { unused_locations: first.unused_locations, ..survey };
        Ok((survey, Some(inlined.unwrap_or(pruned))))
    }

    /// What this found about external data, with the names that a survey of an edited copy found.
    pub(super) fn with_names_of(self, copy: Self) -> Self {
        Self { reads: copy.reads, ..self }
    }

    /// Gives the new form of `message`, if it changes.
    fn visit(
        &mut self,
        kind: Kind,
        message: &[u8],
        file: &mut ModelFile,
        depth: usize,
    ) -> Result<Option<Vec<u8>>> {
        ensure!(depth <= MAX_NESTING, Format, "messages are nested more than {MAX_NESTING} deep");
        if let Kind::Name | Kind::NameRead = kind {
            let name = String::from_utf8_lossy(message).into_owned();
            *self.reads.entry(name).or_default() +=
                usize::from(kind == Kind::NameRead && !self.is_in_function);
            return Ok(None);
        }
        self.has_graph_in_function |= kind == Kind::Graph && self.is_in_function;
        let fields = wire::fields(message)?;
        let mut changed = HashMap::new();
        for (index, field) in fields.iter().enumerate() {
            if let (Some(kind), Some(body)) = (kind.of_field(field.tag), field.body) {
                if depth == 0 {
                    self.is_in_function = kind == Kind::Function;
                }
                changed.extend(self.visit(kind, body, file, depth + 1)?.map(|new| (index, new)));
            }
        }
        if kind == Kind::Tensor && fields.iter().any(|f| f.tag == tag::TENSOR_EXTERNAL_DATA) {
            return self.inline(message, file);
        }
        Ok((!changed.is_empty()).then(|| wire::with_changes(&fields, changed)))
    }

    fn inline(&mut self, message: &[u8], file: &mut ModelFile) -> Result<Option<Vec<u8>>> {
        let proto = TensorProto::decode(message).map_err(wire::damaged)?;
        if !proto.is_external {
            return Ok(None);
        }
        let (path, location) = (file.path, external::location(&proto));
        let end = self.ends.entry(location.unwrap_or_default().into()).or_default();
        *end = external::end(&proto, 0).max(*end);
        if !file.uses(message)? {
            self.unused_locations.insert(location.unwrap_or_default().into());
            return Ok(None);
        }
        let memory = self.memory;
        let read = || {
            path.zip(location).map_or(Ok(()), |(path, at)| external::refuse_hidden(path, at))?;
            match Narrow::new(proto.data_type.into()) {
                Some(narrow) => narrow.read_packed(&proto, path, memory),
                None => tensor::read(&proto, path, memory),
            }
        };
        let values =
            read().map_err(|error| error.within(format_args!("tensor {:?}", proto.name)))?;
        *end = external::end(&proto, values.as_bytes().len() as u64).max(*end);
        // Each message around the tensor is copied with it, one after the other.
        self.memory.add(2 * values.as_bytes().len());
        self.data_files.extend(path.zip(location).map(|(path, at)| external::beside(path, at)));
        with_data(message, &values).map(Some)
    }
}
