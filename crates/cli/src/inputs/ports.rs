//! The names that `--input` may bind.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use demitasse::{Model, Port};

/// The position of the labels among an archive's arrays, if their name is a usual one.
pub(crate) fn find_labels(names: &[String]) -> Option<usize> {
    const USUAL: [&str; 5] = ["labels", "label", "targets", "target", "y"];

    USUAL.iter().find_map(|usual| names.iter().position(|name| name == usual))
}

/// It is displayed as the list of the inputs that a run needs.
pub(crate) struct Ports<'a> {
    pub needed: &'a [Port],
    /// The needed inputs, and then the optional ones.
    pub all: Vec<&'a Port>,
}

impl<'a> Ports<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        let needed = model.inputs();
        let names: HashSet<&str> = needed.iter().map(Port::name).collect();
        let is_new = |port: &&Port| !names.contains(port.name());
        let all = needed.iter().chain(model.optional_inputs().iter().filter(is_new)).collect();
        Self { needed, all }
    }

    /// The input for a file that holds a single array or image.
    pub(crate) fn target(&self, named: Option<usize>) -> Result<usize> {
        named.or_else(|| self.sole()).ok_or_else(|| match self.all.as_slice() {
            [] => anyhow!("the model takes no input"),
            _ => {
                anyhow!("say which input this is, as in --input NAME=FILE (the model takes {self})")
            }
        })
    }

    /// The input for each array of an archive, if any. `named` is the one that `--input` names.
    pub(crate) fn assign(
        &self,
        named: Option<usize>,
        path: &Path,
        names: &[String],
    ) -> Result<Vec<Option<usize>>> {
        if let Some((input, samples)) = self.samples_beside_labels(named, names) {
            return Ok((0..2).map(|at| (at == samples).then_some(input)).collect());
        }
        let lone = named
            .or_else(|| self.sole())
            .or_else(|| self.numbered(path))
            .filter(|_| names.len() == 1);
        if let (Some(input), None) = (named, lone) {
            let name = self.all[input].name();
            let is_there = names.iter().any(|other| other == name);
            ensure!(is_there, "the archive has no array {name:?}; its arrays are {names:?}");
        }
        if let ([name], None) = (names, lone)
            && name.is_empty()
        {
            return self.target(None).map(|input| vec![Some(input)]);
        }
        let choose = |name: &String| {
            let namesake = self.all.iter().position(|port| port.name() == name);
            let chosen = if named.is_some() { lone.or(namesake) } else { namesake.or(lone) };
            chosen.filter(|&input| named.is_none_or(|named| named == input))
        };
        Ok(names.iter().map(choose).collect())
    }

    /// An archive of samples and labels needs no names if there is no choice of input. This gives that
    /// input, and the position of the samples.
    pub(crate) fn samples_beside_labels(
        &self,
        named: Option<usize>,
        names: &[String],
    ) -> Option<(usize, usize)> {
        let is_input = |name: &String| self.all.iter().any(|port| port.name() == name);
        if named.is_some() || names.len() != 2 || names.iter().any(is_input) {
            return None;
        }
        let samples = 1 - find_labels(names)?;
        let input = self.sole().filter(|&input| self.all[input].default_value().is_none())?;
        find_labels(&names[samples..=samples]).is_none().then_some((input, samples))
    }

    /// The input that a file of ONNX's test data, such as `input_1.pb`, is for.
    fn numbered(&self, path: &Path) -> Option<usize> {
        let number = path.file_name()?.to_str()?.strip_prefix("input_")?.strip_suffix(".pb")?;
        number.parse().ok().filter(|&input| input < self.needed.len())
    }

    /// The position of the input that needs no naming: the only one, or the only one with no default.
    fn sole(&self) -> Option<usize> {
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
