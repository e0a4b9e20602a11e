//! The steps from a model to its compressed form.

use std::collections::HashMap;

use super::calibration::Calibration;
use super::coding::relative_squared_error;
use super::layer::{Layer, Settings};
use super::progress::Progress;
use super::samples::{self, Feeds};
use super::{CompressedLayer, widths};
use crate::context::Context;
use crate::error::{Error, Result, abridged, bail};
use crate::formats::rewrite::{Coded, Document, Editor, Weight};
use crate::runtime::Model;
use crate::tensor::{Tensor, TensorView};

/// To learn which tensors matter, so many groups of them are each tried on so many batches.
const TRIALS: usize = 12;
const TRIAL_BATCHES: usize = 8;

/// The longest list of names in a warning.
const MAX_LIST_BYTES: usize = 512;

const ALREADY_QUANTIZED: &str = "the model's weights are integers already: run it as it is, or compress the float model that it came from";

pub(super) struct Job<'a> {
    /// Its memory has the document in it, and whatever the job keeps.
    cx: Context<'a>,
    document: &'a Document,
    progress: &'a Progress<'a>,
    /// Whether layers may round their inputs.
    rounds: bool,
    layers: Vec<Layer>,
    calibration: Option<Calibration<'a>>,
    batches: Vec<Feeds>,
    warnings: Vec<String>,
}

pub(super) struct Outcome {
    pub contents: Vec<u8>,
    pub layers: Vec<CompressedLayer>,
    /// The samples, if any were given.
    pub batches: Vec<Feeds>,
    pub warnings: Vec<String>,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        document: &'a Document,
        progress: &'a Progress<'a>,
        rounds: bool,
    ) -> Result<Self> {
        let cx = Context::current()?.with_memory(document.memory());
        Ok(Self {
            cx,
            document,
            progress,
            rounds,
            layers: Vec::new(),
            calibration: None,
            batches: Vec::new(),
            warnings: Vec::new(),
        })
    }

    pub(super) fn run(
        mut self,
        bits: Option<u32>,
        samples: Option<&[(&str, TensorView)]>,
    ) -> Result<Outcome> {
        self.code_without_loss(bits)?;
        let packs_any =
            self.layers.iter().any(|layer| layer.coded.is_some()) || self.document.has_codes();
        let needs_bits =
            bits.is_none() && !packs_any && self.layers.iter().any(Layer::could_be_clustered);
        match (needs_bits, self.document.has_integer_weights()) {
            (true, true) => bail!(Value, "{ALREADY_QUANTIZED}"),
            (true, false) => bail!(
                Value,
                "no weights can be packed without loss, so a number of bits must be given"
            ),
            (false, true) if !packs_any => self.warnings.push(ALREADY_QUANTIZED.into()),
            _ => {}
        }
        if let names @ [_, ..] = &self.document.weights_in_functions()[..] {
            let names = abridged(format!("{names:?}"), MAX_LIST_BYTES);
            self.warnings.push(format!("the weights {names} are not compressed, because they are constants inside functions: inline the functions first"));
        }
        if let Some(bits) = bits {
            if self.layers.is_empty() && !packs_any && self.document.has_half_weights() {
                self.warnings.push("only float32 weights are compressed, but these have 16 bits: export the model in float32".into());
            }
            self.code_with_loss(bits, samples)?;
        }
        let contents = self.write()?;
        let layers = self.layers.iter().flat_map(Layer::report).collect();
        Ok(Outcome { contents, layers, batches: self.batches, warnings: self.warnings })
    }

    /// Lists the layers. A tensor with an earlier one's values becomes its twin.
    fn code_without_loss(&mut self, bits: Option<u32>) -> Result<()> {
        let (weights, mut by_digest) = (self.document.weights(), HashMap::new());
        self.progress.expect(weights.len());
        for weight in weights {
            let blame = blame(&weight);
            let values = self.document.values(&weight).map_err(&blame)?;
            let layer = Layer::new(self.cx, weight, &values, bits).map_err(&blame)?;
            // The sum is the same in any order of the axes.
            let digest =
                values.view().values::<u32>().iter().map(|&bits| u64::from(bits)).sum::<u64>();
            let first = *by_digest.entry((values.len(), digest)).or_insert(self.layers.len());
            let first = self
                .layers
                .get_mut(first)
                .filter(|first| first.weight.is_direct() && layer.weight.is_direct());
            match first
                .map(|first| {
                    Ok::<_, Error>((
                        likeness(&self.document.values(&first.weight)?, &values),
                        first,
                    ))
                })
                .transpose()?
            {
                Some((Some(is_transposed), first)) => {
                    first.twins.push((layer.weight, is_transposed))
                }
                _ => {
                    self.cx.memory.take(layer.bytes(), "the codes").map_err(&blame)?;
                    self.layers.push(layer);
                }
            }
            self.progress.advance()?;
        }
        Ok(())
    }

    fn code_with_loss(&mut self, bits: u32, samples: Option<&[(&str, TensorView)]>) -> Result<()> {
        let lossy = Vec::from_iter(
            (0..self.layers.len()).filter(|&index| self.layers[index].lossy_axis.is_some()),
        );
        let lens = Vec::from_iter(lossy.iter().map(|&index| self.layers[index].len()));
        let scales =
            |layer: &Layer| layer.blocks(bits).map_or(0, |[_, block]| (layer.len() / block) as u64);
        let scale_bits = u64::from(u16::BITS) * self.layers.iter().map(scales).sum::<u64>();
        let spare = widths::spare(&lens, bits, scale_bits, self.rounds);
        let mut widths = widths::by_size(&lens, bits, spare);
        self.progress.expect(lossy.len());
        if let Some(samples) = samples {
            let reference =
                self.calibrate(bits, samples).map_err(|error| error.within("calibration"))?;
            // Where the scales have taken most of the spare bits, the choice is not worth trials.
            if widths.iter().any(|&width| width > bits) && spare >= scale_bits / 2 {
                let harms = self.harms(&lossy, (bits, spare), &reference)?;
                widths = widths::by_harm(&lens, &harms, bits, spare);
            }
        }
        lossy.into_iter().zip(widths).try_for_each(|(index, width)| self.code(index, width, true))
    }

    /// A trial goes without error feedback, which would flatter the layer on its own samples.
    fn code(&mut self, index: usize, bits: u32, feeds_back: bool) -> Result<()> {
        let layer = &mut self.layers[index];
        if layer
            .coded
            .as_ref()
            .is_none_or(|coded| coded.bits() != bits || matches!(coded, Coded::Blocks(_)))
        {
            self.cx.memory.give_back(layer.bytes());
            let settings = Settings { bits, is_whole: self.rounds && bits <= u8::BITS, feeds_back };
            layer
                .code(self.cx, self.document, settings, self.calibration.as_ref())
                .map_err(blame(&layer.weight))?;
            self.cx.memory.add(layer.bytes());
        }
        self.progress.advance()
    }

    /// Gathers the statistics, and gives the original model's outputs for trials.
    fn calibrate(&mut self, bits: u32, samples: &[(&str, TensorView)]) -> Result<Vec<Vec<f32>>> {
        let products = self.layers.iter().flat_map(|layer| {
            let columns = layer.blocks(bits).map(|[columns, _]| columns);
            layer.products().map(move |product| (product, columns))
        });
        let mut calibration = Calibration::new(&mut self.cx, self.document, products)?;
        self.cx
            .memory
            .take(samples.iter().map(|(_, input)| input.as_bytes().len()).sum(), "the samples")?;
        let model = samples::load(self.document.bytes(), self.cx.memory)?;
        self.batches = samples::batches(&model, samples)?;
        calibration.observe(&mut self.cx, &model, &self.batches, self.progress)?;
        self.calibration = Some(calibration);
        self.trial(&model)
    }

    /// The relative squared error that each of the `lossy` layers causes in the outputs, at so many bits.
    /// Only those that the spare bits could widen are tried, in groups of like size.
    fn harms(
        &mut self,
        lossy: &[usize],
        (bits, spare): (u32, u64),
        reference: &[Vec<f32>],
    ) -> Result<Vec<f64>> {
        let len = |place: &usize| self.layers[lossy[*place]].len() as u64;
        let extra = u64::from((bits + 1).next_power_of_two() - bits);
        let mut places =
            Vec::from_iter((0..lossy.len()).filter(|place| len(place) * extra <= spare));
        places.sort_by_key(len);
        let (groups, mut harms) = (places.len().min(TRIALS), vec![0.0; lossy.len()]);
        self.progress.expect(places.len());
        for group in 0..groups {
            let group = &places[group * places.len() / groups..(group + 1) * places.len() / groups];
            let mut editor = Editor::new(self.document);
            for &place in group {
                self.code(lossy[place], bits, false)?;
                self.layers[lossy[place]].store(&mut editor)?;
            }
            let mut memory = self.cx.memory;
            memory.take(2 * self.document.bytes().len(), "a trial of the model")?;
            let outputs = self.trial(&samples::load(editor.finish()?, memory)?)?;
            let error = |(reference, output): (&Vec<f32>, &Vec<f32>)| {
                let error = relative_squared_error(reference, output);
                if reference.len() == output.len() && error.is_finite() { error } else { 1.0 }
            };
            let harm = reference.iter().zip(&outputs).map(error).sum::<f64>() / group.len() as f64;
            group.iter().for_each(|&place| harms[place] = harm);
        }
        Ok(harms)
    }

    /// The first values of each float output, over a few batches.
    fn trial(&self, model: &Model) -> Result<Vec<Vec<f32>>> {
        const MAX_VALUES: usize = 1 << 18;

        let mut joined = vec![Vec::new(); model.outputs().len()];
        for batch in samples::some_of(&self.batches, TRIAL_BATCHES) {
            self.progress.report()?;
            for (joined, output) in joined.iter_mut().zip(samples::run(model, batch, None)?) {
                joined.extend(output.as_slice::<f32>().unwrap_or_default().iter().take(MAX_VALUES));
            }
        }
        Ok(joined)
    }

    fn write(&mut self) -> Result<Vec<u8>> {
        let mut editor = Editor::new(self.document);
        let saved = |layer: &Layer| {
            layer.report().map(|line| line.original_bytes() - line.bytes()).sum::<usize>()
        };
        let len = self.document.bytes().len().saturating_sub(self.layers.iter().map(saved).sum());
        // The tensors, the graph and the model are each a copy.
        self.cx.memory.check(3 * len, "the new file")?;
        self.layers.iter().try_for_each(|layer| layer.store(&mut editor))?;
        if self.rounds {
            editor.allow_rounding();
            self.quantize_images(&mut editor);
        }
        editor.finish()
    }

    /// Gives the inputs of convolutions fixed ranges, with which they stay bytes from layer to layer.
    fn quantize_images(&mut self, editor: &mut Editor) {
        let fits_bytes =
            |layer: &&Layer| layer.coded.as_ref().is_some_and(|coded| coded.bits() <= u8::BITS);
        let mut convolutions = self
            .layers
            .iter()
            .filter(fits_bytes)
            .flat_map(Layer::products)
            .filter(|product| !product.is_dense())
            .peekable();
        let needed = match &self.calibration {
            _ if convolutions.peek().is_none() => return,
            None => "samples to calibrate on, which give the ranges of their inputs",
            Some(_) if !self.document.takes_quantizers() => "a model of opset 10 or later",
            Some(calibration) => {
                return convolutions.for_each(|product| {
                    if let Some(input) = calibration.input_of(product) {
                        editor.quantize_input(product, input.range);
                    }
                });
            }
        };
        self.warnings
            .push(format!("to run on the fastest kernels, the convolutions need {needed}"));
    }
}

fn blame(weight: &Weight) -> impl Fn(Error) -> Error + use<> {
    let name = weight.name.clone();
    move |error| error.within(format_args!("tensor {name:?}"))
}

/// Whether `b` is `a` transposed, if it is either that or `a` itself.
fn likeness(a: &Tensor, b: &Tensor) -> Option<bool> {
    let (left, right) = (a.view().values::<u32>(), b.view().values::<u32>());
    match (a.shape(), b.shape()) {
        (own, other) if own == other && left == right => Some(false),
        (&[rows, columns], other) if other == [columns, rows] => (0..left.len())
            .all(|at| left[at] == right[at % columns * rows + at / columns])
            .then_some(true),
        _ => None,
    }
}
