//! Cutting files into samples.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use demitasse::{Model, Port, Tensor};

use super::{Sample, Sink};
use crate::arguments::InputFiles;
use crate::budget::Budget;
use crate::files::{self, Archive, Contents, DataFile, Rows};
use crate::inputs::{Ports, Unreadable, array, image};
use crate::remarks::note_once;

/// How many images each thread decodes before the model sees them.
const IMAGES_AHEAD: usize = 8;

/// What one file gives to one input.
pub(super) struct InputFile {
    pub input: usize,
    pub path: PathBuf,
    /// The array's position in its file, or `None` for an image.
    pub array: Option<usize>,
}

/// Files for each input, which hold the same samples.
pub(super) type Group = Vec<InputFile>;

pub(super) struct Reader<'a> {
    pub ports: Ports<'a>,
    pub arguments: &'a InputFiles,
    pub budget: Budget,
    pub notes: Vec<String>,
    pub unreadable: Unreadable,
    /// An input that images feed.
    pub image_input: Option<usize>,
    /// Whether any sample could be read.
    pub has_sample: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(model: &'a Model, arguments: &'a InputFiles) -> Self {
        let (ports, budget) = (Ports::new(model), Budget::new(model.max_memory()));
        Self {
            ports,
            arguments,
            budget,
            notes: Vec::new(),
            unreadable: Unreadable::default(),
            image_input: None,
            has_sample: false,
        }
    }

    /// How many groups [`feed`](Self::feed) should get at once.
    pub(super) fn groups_at_once() -> usize {
        IMAGES_AHEAD * demitasse::get_num_threads()
    }

    pub(super) fn open(&self, path: &Path) -> Result<DataFile> {
        let is_special = path.metadata().is_ok_and(|metadata| !metadata.is_file());
        ensure!(!is_special, "eval reads it more than once, so it must be a regular file");
        DataFile::open(path, self.budget)
    }

    /// What a file gives to the inputs. The array at `labels` is not one of them.
    pub(super) fn sources(
        &mut self,
        named: Option<usize>,
        path: &Path,
        labels: Option<usize>,
    ) -> Result<Group> {
        let source = |input, array| InputFile { input, path: path.into(), array };
        if files::is_image(path) {
            let input = self.ports.target(named)?;
            self.image_input = Some(input);
            return Ok(vec![source(input, None)]);
        }
        let arrays = self.open(path)?.into_archive()?.names().into_iter().enumerate();
        let (positions, names): (Vec<_>, Vec<_>) =
            arrays.filter(|&(at, _)| Some(at) != labels).unzip();
        let inputs = self.ports.assign(named, path, &names)?;
        for (name, _) in
            names.iter().zip(&inputs).filter(|pair| pair.1.is_none() && named.is_none())
        {
            note_once(&mut self.notes, format!("skipped {name:?}: the model has no such input"));
        }
        let sources = inputs
            .into_iter()
            .zip(positions)
            .filter_map(|(input, at)| Some(source(input?, Some(at))));
        let sources = Vec::from_iter(sources);
        ensure!(
            !sources.is_empty(),
            "no input is named like the arrays {names:?} (the model takes {})",
            self.ports
        );
        Ok(sources)
    }

    /// How many samples a source holds.
    pub(super) fn count(&self, source: &InputFile) -> Result<usize> {
        let Some(array) = source.array else { return Ok(1) };
        let mut archive = self.open(&source.path)?.into_archive()?;
        let rows = archive.rows(array, self.budget)?;
        Ok(cut(&rows.shape, self.ports.all[source.input])?.0)
    }

    /// Gives `sink` the samples of each group in turn. `label` gives the next sample's.
    pub(super) fn feed(
        &mut self,
        groups: &[Group],
        label: &mut dyn FnMut() -> Result<usize>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let mut images = self.decode_images(groups)?.into_iter();
        // Once the command is bound to fail, the rest is read only to name every bad image.
        let is_doomed =
            !self.unreadable.is_empty() && !self.arguments.normalization.skip_unreadable;
        for group in groups {
            let count = group.iter().filter(|source| source.array.is_none()).count();
            let own = Vec::from_iter(images.by_ref().take(count).flatten());
            self.has_sample |= own.len() == count;
            if is_doomed || own.len() < count {
                for _ in 0..self.count(&group[0])? {
                    label()?;
                }
                continue;
            }
            let mut images = own.into_iter();
            let open = |source: &InputFile| {
                let archive = source.array.map(|_| self.open(&source.path)?.into_archive());
                archive.transpose().with_context(|| format!("{:?}", source.path))
            };
            let mut archives = group.iter().map(open).collect::<Result<Vec<_>>>()?;
            let mut columns = Vec::new();
            for (source, archive) in group.iter().zip(&mut archives) {
                let column = self.column(source, archive.as_deref_mut(), &mut images);
                columns.push(column.with_context(|| format!("{:?}", source.path))?);
            }
            self.feed_columns(columns, label, sink)?;
        }
        Ok(())
    }

    fn column<'b>(
        &self,
        source: &'b InputFile,
        archive: Option<&'b mut (dyn Archive + 'static)>,
        images: &mut impl Iterator<Item = Tensor>,
    ) -> Result<Column<'b>> {
        let Some((archive, array)) = archive.zip(source.array) else {
            let image = images.next().expect("every image has been decoded");
            return Ok(Column {
                source,
                samples: 1,
                shape: image.shape().into(),
                rows: Rows::whole(image),
            });
        };
        let rows = archive.rows(array, self.budget)?;
        let (samples, shape) = cut(&rows.shape, self.ports.all[source.input])?;
        Ok(Column { source, samples, shape, rows })
    }

    fn feed_columns(
        &mut self,
        mut columns: Vec<Column>,
        label: &mut dyn FnMut() -> Result<usize>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (first, samples) = (columns[0].source, columns[0].samples);
        if let Some(other) = columns.iter().find(|column| column.samples != samples) {
            let [a, b] = [first, other.source].map(|source| {
                format!("input {:?} in {:?}", self.ports.all[source.input].name(), source.path)
            });
            bail!("{a} has {samples} samples, but {b} has {}", other.samples);
        }
        for row in 0..samples {
            let mut inputs = Vec::new();
            for Column { source, shape, rows, .. } in &mut columns {
                let tensor = rows.read(shape, self.budget).and_then(|tensor| {
                    array::fit(tensor, self.ports.all[source.input], self.budget, &mut self.notes)
                });
                inputs.push((
                    source.input,
                    tensor.with_context(|| format!("{:?}: sample {row}", source.path))?,
                ));
            }
            sink.take(Sample { inputs, label: label()?, file: &first.path })?;
        }
        let finish = |Column { source, rows, .. }| {
            rows.finish().with_context(|| format!("{:?}", source.path))
        };
        columns.into_iter().try_for_each(finish)
    }

    /// Decoding an image often takes longer than classifying it, so the threads share that too.
    /// An image that cannot be read gives `None`.
    fn decode_images(&mut self, groups: &[Group]) -> Result<Vec<Option<Tensor>>> {
        let sources =
            Vec::from_iter(groups.iter().flatten().filter(|source| source.array.is_none()));
        // The inner error is the file's own. The outer one would recur with any other file.
        let decode = |source: &InputFile, notes: &mut Vec<String>| {
            let decoded = match self.open(&source.path).and_then(DataFile::read) {
                Ok(Contents::Image(decoded)) => decoded,
                Ok(_) => bail!("the file has changed since it was first read"),
                Err(error) => return Ok(Err(error)),
            };
            let port = self.ports.all[source.input];
            image::fit(&decoded, port, self.arguments, self.budget, notes).map(Ok)
        };
        let decode_all = |share: &[&InputFile]| -> Result<(Vec<Result<Tensor>>, Vec<String>)> {
            let mut notes = Vec::new();
            let tensors = share.iter().map(|source| {
                decode(source, &mut notes).with_context(|| format!("{:?}", source.path))
            });
            Ok((tensors.collect::<Result<_>>()?, notes))
        };
        let mut shares =
            sources.chunks(sources.len().div_ceil(demitasse::get_num_threads()).max(1));
        let results = thread::scope(|scope| -> Result<Vec<_>> {
            let own = shares.next().unwrap_or_default();
            let helpers = shares
                .map(|share| thread::Builder::new().spawn_scoped(scope, || decode_all(share)));
            let helpers =
                helpers.collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
            let joined = helpers.into_iter().map(|helper| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            std::iter::once(decode_all(own)).chain(joined).collect()
        })?;
        let (tensors, notes): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        notes.into_iter().flatten().for_each(|note| note_once(&mut self.notes, note));
        let keep = |(tensor, source): (Result<Tensor>, &InputFile)| {
            tensor.map_err(|error| self.unreadable.add(&source.path, error)).ok()
        };
        Ok(tensors.into_iter().flatten().zip(sources).map(keep).collect())
    }
}

/// An open source.
struct Column<'a> {
    source: &'a InputFile,
    samples: usize,
    /// That of one sample.
    shape: Vec<usize>,
    rows: Rows<'a>,
}

/// How many samples an array holds for this input, and the shape of each.
fn cut(shape: &[usize], port: &Port) -> Result<(usize, Vec<usize>)> {
    let Some((&samples, row)) = shape.split_first() else {
        bail!("the array has no axis, but must have one for its samples");
    };
    ensure!(!row.contains(&0), "the array has the shape {shape:?}, so its samples are empty");
    let matches = |declared: &[Option<usize>], shape: &[usize]| {
        declared.len() == shape.len()
            && declared
                .iter()
                .zip(shape)
                .all(|(declared, &size)| declared.is_none_or(|declared| declared == size))
    };
    Ok(match port.shape() {
        // The array is one sample that lacks the batch axis.
        Some([_, declared @ ..]) if matches(declared, shape) => (1, [&[1], shape].concat()),
        // The model has no batch axis.
        Some(declared)
            if matches(declared, row) && declared.first().is_some_and(Option::is_some) =>
        {
            (samples, row.into())
        }
        _ => (samples, [&[1], row].concat()),
    })
}
