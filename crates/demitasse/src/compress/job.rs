//! The steps from a model to its compressed form.

use super::calibration::{Calibration, Statistics};
use super::progress::Progress;
use super::samples::{self, Feeds, Samples};
use super::trials::{self, Outputs};
use super::twins::TwinFinder;
use super::weight_tensor::{Settings, WeightTensor};
use super::{CompressedLayer, widths};
use crate::context::Context;
use crate::error::{Error, Result, abridged, bail};
use crate::formats::rewrite::{Document, Editor, Scaling, Weight};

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
    tensors: Vec<WeightTensor>,
    calibration: Option<Calibration<'a>>,
    batches: Vec<Feeds>,
    /// The samples that calibration must not see, if some are to be kept from it.
    held_out: Option<Vec<Feeds>>,
    warnings: Vec<String>,
}

pub(super) struct Outcome {
    pub contents: Vec<u8>,
    pub layers: Vec<CompressedLayer>,
    /// The samples to assess it on, if any were given.
    pub batches: Vec<Feeds>,
    /// Whether most weights were fitted to so few samples that those cannot show how good they are.
    pub is_overfitted: bool,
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
            tensors: Vec::new(),
            calibration: None,
            batches: Vec::new(),
            held_out: None,
            warnings: Vec::new(),
        })
    }

    /// Keeps some of the samples from calibration, and gives only those in the outcome.
    pub(super) fn holding_out(self) -> Self {
        Self { held_out: Some(Vec::new()), ..self }
    }

    pub(super) fn run(mut self, bits: Option<u32>, samples: Option<&Samples>) -> Result<Outcome> {
        self.code_without_loss(bits)?;
        let packs_any =
            self.tensors.iter().any(|tensor| tensor.coded.is_some()) || self.document.has_codes();
        let needs_bits = bits.is_none()
            && !packs_any
            && self.tensors.iter().any(WeightTensor::could_be_clustered);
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
        if let locations @ [_, ..] = &Vec::from_iter(self.document.unused_locations())[..] {
            let locations = abridged(format!("{locations:?}"), MAX_LIST_BYTES);
            self.warnings.push(format!("the nodes and tensors that no output depends on are left out, since some name the files {locations}"));
        }
        if let Some(bits) = bits {
            if self.tensors.is_empty() && !packs_any && self.document.has_half_weights() {
                self.warnings.push("only float32 weights are compressed, but these have 16 bits: export the model in float32".into());
            }
            self.code_with_loss(bits, samples)?;
        }
        let contents = self.write()?;
        let layers = self.tensors.iter().flat_map(WeightTensor::report).collect();
        let (is_overfitted, batches) =
            (self.is_overfitted(), self.held_out.unwrap_or(self.batches));
        Ok(Outcome { contents, layers, batches, is_overfitted, warnings: self.warnings })
    }

    fn is_overfitted(&self) -> bool {
        let Some(calibration) = &self.calibration else { return false };
        let lossy = || self.tensors.iter().filter(|tensor| tensor.lossy_axis.is_some());
        let fitted = lossy().filter(|tensor| {
            let mut inputs = tensor.products().filter_map(|product| calibration.input_of(product));
            inputs.any(Statistics::is_undersampled)
        });
        2 * fitted.map(WeightTensor::len).sum::<usize>() > lossy().map(WeightTensor::len).sum()
    }

    /// Lists the tensors. A tensor with an earlier one's values becomes its twin.
    fn code_without_loss(&mut self, bits: Option<u32>) -> Result<()> {
        let (weights, mut twins) = (self.document.weights(), TwinFinder::default());
        self.progress.expect(weights.len());
        for weight in weights {
            let blame = blame(&weight);
            let values = self.document.values(&weight).map_err(&blame)?;
            let tensor = WeightTensor::new(self.cx, weight, &values, bits).map_err(&blame)?;
            match twins.find(self.document, &mut self.tensors, &tensor.weight, &values)? {
                Some((first, is_transposed)) => first.twins.push((tensor.weight, is_transposed)),
                None => {
                    self.cx.memory.take(tensor.bytes(), "the codes").map_err(&blame)?;
                    self.tensors.push(tensor);
                }
            }
            self.progress.advance()?;
        }
        Ok(())
    }

    fn code_with_loss(&mut self, bits: u32, samples: Option<&Samples>) -> Result<()> {
        let lossy = Vec::from_iter(
            (0..self.tensors.len()).filter(|&index| self.tensors[index].lossy_axis.is_some()),
        );
        let lens = Vec::from_iter(lossy.iter().map(|&index| self.tensors[index].len()));
        let scales = |tensor: &WeightTensor| {
            tensor.blocks(bits).map_or(0, |[_, block]| (tensor.len() / block) as u64)
        };
        let scale_bits = u64::from(u16::BITS) * self.tensors.iter().map(scales).sum::<u64>();
        let spare = widths::spare(&lens, bits, scale_bits, self.rounds);
        let mut widths = widths::by_size(&lens, bits, spare);
        self.progress.expect(lossy.len());
        if let Some(samples) = samples
            && let Some(reference) =
                self.calibrate(bits, samples).map_err(|error| error.within("calibration"))?
        {
            // Where the scales have taken most of the spare bits, the choice is not worth trials.
            if widths.iter().any(|&width| width > bits) && spare >= scale_bits / 2 {
                let groups = trials::groups(&lens, bits, spare);
                let harms = self.harms(&lossy, &groups, bits, &reference)?;
                widths = widths::by_harm(&lens, &harms, bits, spare);
            }
        }
        lossy.into_iter().zip(widths).try_for_each(|(index, width)| self.code(index, width, true))
    }

    /// A trial has no error feedback: that fits the codes to the same samples, and would understate the harm.
    fn code(&mut self, index: usize, bits: u32, feeds_back: bool) -> Result<()> {
        let tensor = &mut self.tensors[index];
        if tensor.coded.as_ref().is_none_or(|coded| {
            coded.bits() != bits || matches!(coded.scaling, Scaling::Blocks { .. })
        }) {
            self.cx.memory.give_back(tensor.bytes());
            let settings = Settings { bits, is_whole: self.rounds && bits <= u8::BITS, feeds_back };
            tensor
                .code(self.cx, self.document, settings, self.calibration.as_ref())
                .map_err(blame(&tensor.weight))?;
            self.cx.memory.add(tensor.bytes());
        }
        self.progress.advance()
    }

    /// Gathers the statistics, and gives the original model's outputs for trials. `None` if the only
    /// sample is held out.
    fn calibrate(&mut self, bits: u32, samples: &Samples) -> Result<Option<Outputs>> {
        let products = self.tensors.iter().flat_map(|tensor| {
            let columns = tensor.blocks(bits).map(|[columns, _]| columns);
            tensor.products().map(move |product| (product, columns))
        });
        let mut calibration = Calibration::new(&mut self.cx, self.document, products)?;
        self.cx.memory.take(
            samples.inputs.iter().map(|(_, input)| input.as_bytes().len()).sum(),
            "the samples",
        )?;
        let model = samples.options.clone().load_within(self.document.bytes(), self.cx.memory)?;
        self.batches = samples::batches(&model, samples.inputs)?;
        if let Some(held_out) = &mut self.held_out {
            *held_out = samples::hold_out(&mut self.batches);
        }
        if self.batches.is_empty() {
            return Ok(None);
        }
        calibration.observe(&mut self.cx, &model, &self.batches, self.progress)?;
        self.calibration = Some(calibration);
        Outputs::of(&model, &self.batches, self.progress).map(Some)
    }

    /// The relative squared error that each of the `lossy` tensors causes in the outputs at this width.
    /// The tensors of a group, given by their places in `lossy`, share its error equally.
    fn harms(
        &mut self,
        lossy: &[usize],
        groups: &[Vec<usize>],
        bits: u32,
        reference: &Outputs,
    ) -> Result<Vec<f64>> {
        let mut harms = vec![0.0; lossy.len()];
        self.progress.expect(groups.iter().map(Vec::len).sum());
        for group in groups {
            let mut editor = Editor::new(self.document);
            for &place in group {
                self.code(lossy[place], bits, false)?;
                self.tensors[lossy[place]].store(&mut editor)?;
            }
            let mut memory = self.cx.memory;
            memory.take(2 * self.document.bytes().len(), "a trial of the model")?;
            let model = samples::load(editor.finish()?, memory)?;
            let error = Outputs::of(&model, &self.batches, self.progress)?.error_from(reference);
            group.iter().for_each(|&place| harms[place] = error / group.len() as f64);
        }
        Ok(harms)
    }

    fn write(&mut self) -> Result<Vec<u8>> {
        let mut editor = Editor::new(self.document);
        let saved = |tensor: &WeightTensor| {
            tensor.report().map(|line| line.original_bytes() - line.bytes()).sum::<usize>()
        };
        let len = self.document.bytes().len().saturating_sub(self.tensors.iter().map(saved).sum());
        // The tensors, the graph and the model are each a copy.
        self.cx.memory.check(3 * len, "the new file")?;
        self.tensors.iter().try_for_each(|tensor| tensor.store(&mut editor))?;
        if self.rounds {
            editor.allow_rounding();
            self.quantize_images(&mut editor);
        }
        editor.finish()
    }

    /// Gives the inputs of convolutions fixed ranges, with which they stay bytes from layer to layer.
    fn quantize_images(&mut self, editor: &mut Editor) {
        let fits_bytes = |tensor: &&WeightTensor| {
            tensor.coded.as_ref().is_some_and(|coded| coded.bits() <= u8::BITS)
        };
        let mut convolutions = self
            .tensors
            .iter()
            .filter(fits_bytes)
            .flat_map(WeightTensor::products)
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
