//! The names that `--input` may bind.

use std::collections::HashSet;
use std::fmt;

use demitasse::{Model, Port};

/// It is displayed as the list of the inputs that a run needs.
pub(super) struct Ports<'a> {
    pub needed: &'a [Port],
    /// The needed inputs, and then the optional ones.
    pub all: Vec<&'a Port>,
}

impl<'a> Ports<'a> {
    pub(super) fn new(model: &'a Model) -> Self {
        let needed = model.inputs();
        let names: HashSet<&str> = needed.iter().map(Port::name).collect();
        let is_new = |port: &&Port| !names.contains(port.name());
        let all = needed.iter().chain(model.optional_inputs().iter().filter(is_new)).collect();
        Self { needed, all }
    }

    /// The position of the input that needs no naming: the only one, or the only one with no default.
    pub(super) fn sole(&self) -> Option<usize> {
        let mut required =
            (0..self.needed.len()).filter(|&input| self.needed[input].default_value().is_none());
        match (required.next(), required.next()) {
            (Some(input), None) => Some(input),
            _ => (self.needed.len() == 1).then_some(0),
        }
    }
}

impl fmt::Display for Ports<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<String> = self.needed.iter().map(Port::to_string).collect();
        f.write_str(&if ports.is_empty() { "none".into() } else { ports.join("; ") })
    }
}
