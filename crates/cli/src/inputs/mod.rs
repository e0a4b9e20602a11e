//! From `--input` arguments to the tensors that a model takes.

mod array;
mod image;
mod ports;
mod stand_in;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap_lex::OsStrExt;
use demitasse::{Model, Port, Tensor, TensorView};

use self::ports::Ports;
use crate::arguments::InputFiles;
use crate::budget::Budget;
use crate::files::{self, Archive, Contents};
use crate::remarks::Remarks;

pub(crate) use stand_in::StandIn;

/// A tensor for each of a model's inputs that has one, in the model's order.
pub(crate) struct Inputs<'a> {
    ports: Ports<'a>,
    tensors: Vec<Option<Tensor>>,
    budget: Budget,
    /// Arrays in archives that no input is named after.
    unused: Vec<String>,
    /// The files that form the batch, each with its number of samples.
    pub files: Vec<(String, usize)>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn read(
        model: &'a Model,
        arguments: &InputFiles,
        Remarks { warnings, notes }: &mut Remarks,
    ) -> Result<Self> {
        let ports = Ports::new(model);
        let parts = ports.all.iter().map(|_| Vec::new()).collect();
        let mut binder = Binder {
            ports: &ports,
            arguments,
            budget: Budget::new(model.max_memory()),
            notes,
            parts,
            unused: Vec::new(),
            has_image: false,
        };
        for argument in &arguments.files {
            let (input, path) = split_argument(&ports, argument)?;
            binder.bind_file(input, path).with_context(|| format!("{path:?}"))?;
        }
        let Binder { budget, parts, unused, has_image, .. } = binder;
        ensure!(
            has_image || !arguments.normalizes(),
            "--mean and --std apply to images, but no input is one"
        );

        let samples = |(path, tensor): &Part| {
            (path.display().to_string(), tensor.shape().first().copied().unwrap_or(1))
        };
        let batch = parts.iter().rev().max_by_key(|parts| parts.len());
        let files = batch.into_iter().flatten().map(samples).collect();
        let join = |(port, parts): (&&Port, &Vec<Part>)| {
            array::join(parts).with_context(|| format!("input {:?}", port.name()))
        };
        let tensors = ports.all.iter().zip(&parts).map(join).collect::<Result<_>>()?;
        let inputs = Self { ports, tensors, budget, unused, files };

        if !inputs.unused.is_empty() {
            // A misspelt name must not pass for an extra array.
            inputs.require_all()?;
            notes.push(format!("skipped {:?}: the model has no such input", inputs.unused));
        }
        warnings.extend(model.input_warnings(&inputs.views()));
        Ok(inputs)
    }

    pub(crate) fn require_all(&self) -> Result<()> {
        let Some(port) = self.missing().find(|port| port.default_value().is_none()) else {
            return Ok(());
        };
        let (name, ports) = (port.name(), &self.ports);
        match self.unused.as_slice() {
            [] => {
                bail!("input {name:?} is missing; give it with --input (the model takes {ports})")
            }
            unused => bail!(
                "input {name:?} is missing, and no input is named like the arrays {unused:?} \
                 (the model takes {ports})"
            ),
        }
    }

    /// The inputs that a run needs, and that have no tensor.
    pub(crate) fn missing(&self) -> impl Iterator<Item = &Port> {
        let pairs = self.ports.needed.iter().zip(&self.tensors);
        pairs.filter(|(_, tensor)| tensor.is_none()).map(|(port, _)| port)
    }

    /// Makes up each missing input whose type and shape the model fixes.
    pub(crate) fn fill(&mut self, stand_in: StandIn) -> Result<()> {
        for (port, tensor) in self.ports.needed.iter().zip(&mut self.tensors) {
            if tensor.is_none() {
                *tensor = stand_in
                    .make(port, self.budget)
                    .with_context(|| format!("input {:?}", port.name()))?;
                tensor.iter().for_each(|made| self.budget.add(made));
            }
        }
        Ok(())
    }

    pub(crate) fn views(&self) -> Vec<(&str, TensorView<'_>)> {
        let pairs = self.ports.all.iter().zip(&self.tensors);
        pairs.filter_map(|(port, tensor)| Some((port.name(), tensor.as_ref()?.view()))).collect()
    }
}

/// What one file gives to one input.
type Part<'a> = (&'a Path, Tensor);

/// Hands the contents of files to inputs, which are known by their positions among the ports.
struct Binder<'a> {
    ports: &'a Ports<'a>,
    arguments: &'a InputFiles,
    budget: Budget,
    notes: &'a mut Vec<String>,
    parts: Vec<Vec<Part<'a>>>,
    unused: Vec<String>,
    has_image: bool,
}

impl<'a> Binder<'a> {
    fn bind_file(&mut self, named: Option<usize>, path: &'a Path) -> Result<()> {
        match files::read(path, self.budget)? {
            Contents::Archive(mut archive) => self.bind_archive(named, path, archive.as_mut()),
            Contents::Array(array) => self.bind_array(self.target(named)?, path, array),
            Contents::Image(image) => {
                let input = self.target(named)?;
                let tensor = image::fit(
                    &image,
                    self.ports.all[input],
                    self.arguments,
                    self.budget,
                    self.notes,
                )?;
                ensure!(
                    self.parts[input].is_empty() || tensor.shape()[0] == 1,
                    "the model takes {}, which has no batch axis for a second image",
                    self.ports.all[input]
                );
                self.keep(input, path, tensor);
                self.has_image = true;
                Ok(())
            }
        }
    }

    fn bind_archive(
        &mut self,
        named: Option<usize>,
        path: &'a Path,
        archive: &mut dyn Archive,
    ) -> Result<()> {
        let names = archive.names();
        let lone = self.target(named).ok().filter(|_| names.len() == 1);
        if let (Some(input), None) = (named, lone) {
            let name = self.ports.all[input].name();
            let is_there = names.iter().any(|other| other == name);
            ensure!(is_there, "the archive has no array {name:?}; its arrays are {names:?}");
        }
        for (index, name) in names.into_iter().enumerate() {
            let namesake = self.ports.all.iter().position(|port| port.name() == name);
            let chosen = if named.is_some() { lone.or(namesake) } else { namesake.or(lone) };
            match chosen {
                Some(input) if named.is_none_or(|named| named == input) => {
                    let array = archive
                        .read(index, self.budget)
                        .with_context(|| format!("array {name:?}"))?;
                    self.bind_array(input, path, array)?;
                }
                None if named.is_none() => self.unused.push(name),
                _ => {}
            }
        }
        Ok(())
    }

    fn bind_array(&mut self, input: usize, path: &'a Path, array: Tensor) -> Result<()> {
        let tensor = array::fit(array, self.ports.all[input], self.budget, self.notes)?;
        self.keep(input, path, tensor);
        Ok(())
    }

    fn keep(&mut self, input: usize, path: &'a Path, tensor: Tensor) {
        self.budget.add(&tensor);
        self.parts[input].push((path, tensor));
    }

    /// The input for a file that holds a single array or image.
    fn target(&self, named: Option<usize>) -> Result<usize> {
        let ports = self.ports;
        named.or_else(|| ports.sole()).ok_or_else(|| match ports.all.as_slice() {
            [] => anyhow!("the model takes no input"),
            _ => anyhow!(
                "say which input this is, as in --input NAME=FILE (the model takes {ports})"
            ),
        })
    }
}

/// Splits `[NAME=]FILE`. Either part may hold a `=`, so the model's names and the files that exist decide.
fn split_argument<'a>(ports: &Ports, argument: &'a OsStr) -> Result<(Option<usize>, &'a Path)> {
    let named = ports.all.iter().enumerate().filter_map(|(input, port)| {
        let path = argument.strip_prefix(port.name())?.strip_prefix("=")?;
        Some((Some(input), Path::new(path)))
    });
    let readings: Vec<_> = named.chain([(None, Path::new(argument))]).collect();
    if let Some(&reading) = readings.iter().find(|(_, path)| path.exists()) {
        return Ok(reading);
    }
    if let Some((name, path)) = argument.split_once("=")
        && Path::new(path).exists()
    {
        bail!("the model has no input {name:?} (it takes {ports})");
    }
    Ok(readings[0])
}

/// Adds a note, unless an earlier file of the batch led to the same one.
fn note_once(notes: &mut Vec<String>, note: String) {
    if !notes.contains(&note) {
        notes.push(note);
    }
}
