//! From `--input` arguments to the tensors that a model takes.

pub(crate) mod array;
pub(crate) mod image;
pub(crate) mod paths;
mod ports;
mod runs;
mod stand_in;
mod unreadable;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use demitasse::{Model, Port, Tensor, TensorView};

use self::array::Part;
use crate::arguments::InputFiles;
use crate::budget::Budget;
use crate::files::{self, Archive, Contents};
use crate::remarks::Remarks;

pub(crate) use ports::{Ports, find_labels};
pub(crate) use runs::Runs;
pub(crate) use stand_in::StandIn;
pub(crate) use unreadable::Unreadable;

/// A tensor for each of a model's inputs that has one, in the model's order.
pub(crate) struct Inputs<'a> {
    ports: Ports<'a>,
    tensors: Vec<Option<Tensor>>,
    budget: Budget,
    /// Arrays in archives that no input is named after.
    unused: Vec<String>,
    /// Every file that was read.
    pub sources: Vec<PathBuf>,
    /// The files that form the batch, each with its number of samples.
    pub files: Vec<(String, usize)>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn read(
        model: &'a Model,
        arguments: &InputFiles,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        Self::read_with(model, arguments, remarks, join_all)
    }

    /// `combine` makes each input's tensor from its parts.
    fn read_with(
        model: &'a Model,
        arguments: &InputFiles,
        Remarks { warnings, notes, .. }: &mut Remarks,
        combine: impl FnOnce(&Ports, &[Vec<Part>]) -> Result<Vec<Option<Tensor>>>,
    ) -> Result<Self> {
        let ports = Ports::new(model);
        let paths = paths::list(&ports, arguments, notes)?;
        let parts = ports.all.iter().map(|_| Vec::new()).collect();
        let mut binder = Binder {
            ports: &ports,
            arguments,
            budget: Budget::new(model.max_memory()),
            notes,
            parts,
            unused: Vec::new(),
            labelled: Vec::new(),
            has_image: false,
        };
        let mut unreadable = Unreadable::default();
        for (input, path) in &paths {
            match files::read(path, binder.budget) {
                Err(error) if files::is_image(path) => unreadable.add(path, error),
                contents => contents
                    .and_then(|contents| binder.bind(*input, path, contents))
                    .with_context(|| format!("{path:?}"))?,
            }
        }
        binder.bind_labelled()?;
        // With several inputs, leaving out an image would pair the later ones with the wrong samples.
        let fed = binder.parts.iter().filter(|parts| !parts.is_empty()).count();
        let may_skip = binder.has_image && fed == 1;
        warnings.extend(unreadable.finish(arguments.normalization.skip_unreadable, may_skip)?);
        let Binder { budget, parts, unused, has_image, .. } = binder;
        check_image_flags(arguments, has_image)?;

        let samples = |(path, tensor): &Part| {
            (path.display().to_string(), tensor.shape().first().copied().unwrap_or(1))
        };
        let batch = parts.iter().rev().max_by_key(|parts| parts.len());
        let files = batch.into_iter().flatten().map(samples).collect();
        let tensors = combine(&ports, &parts)?;
        let sources = paths.iter().map(|(_, path)| path.to_path_buf()).collect();
        let inputs = Self { ports, tensors, budget, unused, sources, files };

        if !inputs.unused.is_empty() {
            // A misspelt name must not pass for an extra array.
            inputs.require_all()?;
            notes.push(format!("skipped {:?}: the model has no such input", inputs.unused));
        }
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

    /// The file of each row of the batch, with the row's place in it if the file has several.
    pub(crate) fn row_files(&self) -> impl Iterator<Item = String> {
        self.files.iter().flat_map(|(file, rows)| {
            (0..*rows)
                .map(move |row| if *rows == 1 { file.clone() } else { format!("{file}[{row}]") })
        })
    }

    pub(crate) fn views(&self) -> Vec<(&str, TensorView<'_>)> {
        let pairs = self.ports.all.iter().zip(&self.tensors);
        pairs.filter_map(|(port, tensor)| Some((port.name(), tensor.as_ref()?.view()))).collect()
    }
}

fn join_all(ports: &Ports, parts: &[Vec<Part>]) -> Result<Vec<Option<Tensor>>> {
    let join = |(port, parts): (&&Port, &Vec<Part>)| {
        array::join(parts).with_context(|| format!("input {:?}", port.name()))
    };
    ports.all.iter().zip(parts).map(join).collect()
}

/// Hands the contents of files to inputs, which are known by their positions among the ports.
struct Binder<'a> {
    ports: &'a Ports<'a>,
    arguments: &'a InputFiles,
    budget: Budget,
    notes: &'a mut Vec<String>,
    parts: Vec<Vec<Part<'a>>>,
    unused: Vec<String>,
    /// Archives of samples and labels, each with its input. They feed it only if no other file does.
    labelled: Vec<(usize, &'a Path, Box<dyn Archive>)>,
    has_image: bool,
}

impl<'a> Binder<'a> {
    fn bind(&mut self, named: Option<usize>, path: &'a Path, contents: Contents) -> Result<()> {
        match contents {
            Contents::Archive(mut archive) => {
                match self.ports.samples_beside_labels(named, &archive.names()) {
                    Some((input, _)) => self.labelled.push((input, path, archive)),
                    None => self.bind_archive(named, path, archive.as_mut())?,
                }
                Ok(())
            }
            Contents::Array(array) => self.bind_array(self.ports.target(named)?, path, array),
            Contents::Image(image) => {
                let input = self.ports.target(named)?;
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

    fn bind_labelled(&mut self) -> Result<()> {
        let labelled = std::mem::take(&mut self.labelled);
        let is_fed = labelled.iter().any(|(input, ..)| !self.parts[*input].is_empty());
        for (_, path, mut archive) in labelled {
            if is_fed {
                self.unused.extend(archive.names());
            } else {
                self.bind_archive(None, path, archive.as_mut())
                    .with_context(|| format!("{path:?}"))?;
            }
        }
        Ok(())
    }

    fn bind_archive(
        &mut self,
        named: Option<usize>,
        path: &'a Path,
        archive: &mut dyn Archive,
    ) -> Result<()> {
        let names = archive.names();
        let inputs = self.ports.assign(named, path, &names)?;
        for (index, (name, input)) in names.into_iter().zip(inputs).enumerate() {
            match input {
                Some(input) => {
                    let array = archive
                        .read(index, self.budget)
                        .with_context(|| format!("array {name:?}"))?;
                    self.bind_array(input, path, array)?;
                }
                None if named.is_none() => self.unused.push(name),
                None => {}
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
}

pub(crate) fn check_image_flags(arguments: &InputFiles, has_image: bool) -> Result<()> {
    for (is_given, flags) in
        [(arguments.normalizes(), "--mean and --std"), (arguments.crops(), "--resize and --crop")]
    {
        ensure!(has_image || !is_given, "{flags} apply to images, but no input is one");
    }
    ensure!(
        has_image || arguments.normalization.background.is_none(),
        "--background applies to images, but no input is one"
    );
    Ok(())
}
