//! The steps from a model to its compressed form.

use super::calibration::{Calibration, Statistics};
use super::progress::Progress;
use super::rounding::{Observer, RequestedBits, Roundings};
use super::samples::{self, Batch, Samples};
use super::trials::{self, Outputs};
use super::twins::TwinFinder;
use super::weight_tensor::{Settings, WeightTensor};
use super::widths::Candidate;
use super::{CompressedLayer, leftovers, screening, widths};
use crate::context::Context;
use crate::error::{Error, Result, bail};
use crate::formats::rewrite::{Document, Editor, Scaling, Weight};

/// With at least this many batches, up to an eighth are always held out, since calibration has enough.
const PLENTY: usize = 64;

const ALREADY_QUANTIZED: &str = "the model's weights are integers already: run it as it is, or compress the float model that it came from";

/// What the user has asked for.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub document: &'a Document,
    /// The optional inputs that folding has removed from the document.
    pub removed_inputs: &'a [String],
    pub bits: Option<u32>,
    pub activations: Option<u32>,
    pub samples: Option<&'a Samples<'a>>,
    pub progress: &'a Progress<'a>,
}

pub(super) struct Job<'a> {
    /// Its memory has the document in it, and whatever the job keeps.
    cx: Context<'a>,
    request: Request<'a>,
    tensors: Vec<WeightTensor>,
    calibration: Option<Calibration<'a>>,
    roundings: Roundings<'a>,
    batches: Vec<Batch>,
    /// Whether to keep samples from calibration even if they are few.
    holds_out: bool,
    /// The bits of each tensor that is coded with loss. Empty until they are chosen.
    widths: Vec<u32>,
    held_out: Vec<Batch>,
    warnings: Vec<String>,
}

pub(super) struct Outcome {
    pub contents: Vec<u8>,
    pub layers: Vec<CompressedLayer>,
    /// The samples that it was calibrated on.
    pub batches: Vec<Batch>,
    pub held_out: Vec<Batch>,
    /// Whether most weights were fitted to so few samples that those cannot show how good they are.
    pub is_overfitted: bool,
    /// Whether the samples gave fixed ranges to some inputs.
    pub has_levels: bool,
    pub widths: Vec<u32>,
    pub warnings: Vec<String>,
}

impl<'a> Job<'a> {
    pub(super) fn new(request: Request<'a>) -> Result<Self> {
        Ok(Self {
            cx: Context::current()?.with_memory(request.document.memory()),
            request,
            tensors: Vec::new(),
            calibration: None,
            roundings: Roundings::default(),
            batches: Vec::new(),
            holds_out: false,
            widths: Vec::new(),
            held_out: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// Keeps some of the samples from calibration: half of a few, and a quarter of more. It takes the `widths`
    /// of an earlier outcome, which spares it the trials.
    pub(super) fn holding_out(self, widths: Vec<u32>) -> Self {
        Self { holds_out: true, widths, ..self }
    }

    pub(super) fn run(mut self) -> Result<Outcome> {
        let Request { document, bits, removed_inputs, .. } = self.request;
        self.code_without_loss()?;
        let packs_any =
            self.tensors.iter().any(|tensor| tensor.coded.is_some()) || document.has_codes();
        let needs_bits = bits.is_none()
            && !packs_any
            && self.tensors.iter().any(WeightTensor::could_be_clustered);
        match (needs_bits, document.has_integer_weights()) {
            (true, true) => bail!(Value, "{ALREADY_QUANTIZED}"),
            (true, false) => bail!(
                Value,
                "no weights can be packed without loss, so a number of bits must be given"
            ),
            (false, true) if !packs_any => self.warnings.push(ALREADY_QUANTIZED.into()),
            _ => {}
        }
        if bits.is_some() && document.has_codes() {
            self.warnings.push("the weights that are codes already stay as they are, and so do their layers' inputs: compress the float model that they came from".into());
        }
        if let Some(bits) =
            bits.filter(|&bits| self.request.activations.is_some() && bits > u8::BITS)
        {
            self.warnings.push(format!("layers with weights of {bits} bits stay in float, since integer kernels take at most 8"));
        }
        if let Some(bits) = bits {
            self.code_with_loss(bits)?;
        }
        self.warnings.extend(leftovers::warnings(
            document,
            &self.tensors,
            removed_inputs,
            bits.is_some(),
        ));
        self.warnings.extend(self.what_convolutions_need());
        Ok(Outcome {
            contents: self.write(self.request.activations.and(Some(&self.roundings)))?,
            layers: self.tensors.iter().flat_map(WeightTensor::report).collect(),
            is_overfitted: self.is_overfitted(),
            has_levels: self.roundings.has_levels(),
            widths: self.widths,
            batches: self.batches,
            held_out: self.held_out,
            warnings: self.warnings,
        })
    }

    /// Whether codes of this width are to run on integer kernels.
    fn is_whole(&self, bits: u32) -> bool {
        self.request.activations.is_some() && bits <= u8::BITS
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
    fn code_without_loss(&mut self) -> Result<()> {
        let bits = self.request.bits;
        let is_whole = bits.is_some_and(|bits| self.is_whole(bits));
        let (weights, mut twins) = (self.request.document.weights(), TwinFinder::default());
        self.request.progress.expect(weights.len());
        for weight in weights {
            let blame = blame(&weight);
            let values = self.request.document.values(&weight).map_err(&blame)?;
            let tensor =
                WeightTensor::new(self.cx, weight, &values, bits, is_whole).map_err(&blame)?;
            match twins.find(self.request.document, &mut self.tensors, &tensor.weight, &values)? {
                Some((first, is_transposed)) => first.twins.push((tensor.weight, is_transposed)),
                None => {
                    self.cx.memory.take(tensor.bytes(), "the codes").map_err(&blame)?;
                    self.tensors.push(tensor);
                }
            }
            self.request.progress.advance()?;
        }
        Ok(())
    }

    fn code_with_loss(&mut self, bits: u32) -> Result<()> {
        let lossy = Vec::from_iter(
            (0..self.tensors.len()).filter(|&index| self.tensors[index].lossy_axis.is_some()),
        );
        self.request.progress.expect(lossy.len());
        let reference = self.calibrate(bits).map_err(|error| error.within("calibration"))?;
        if self.widths.is_empty() {
            self.widths = self.choose_widths(&lossy, bits, reference.as_ref())?;
        }
        lossy
            .into_iter()
            .zip(self.widths.clone())
            .try_for_each(|(index, width)| self.code(index, width, true))?;
        match reference.zip(self.request.activations) {
            Some((reference, activations)) => {
                self.limit_rounding(RequestedBits { weights: bits, activations }, &reference)
            }
            None => Ok(()),
        }
    }

    /// The width of each of the `lossy` tensors.
    fn choose_widths(
        &mut self,
        lossy: &[usize],
        bits: u32,
        reference: Option<&Outputs>,
    ) -> Result<Vec<u32>> {
        let lens = Vec::from_iter(lossy.iter().map(|&index| self.tensors[index].len()));
        let candidate = |&index: &usize| {
            let tensor = &self.tensors[index];
            Candidate {
                len: tensor.len(),
                widest: tensor.kernel_needs(self.request.document, bits).1,
            }
        };
        let candidates = Vec::from_iter(lossy.iter().map(candidate));
        let scales = |tensor: &WeightTensor| {
            tensor.blocks(bits).map_or(0, |[_, block]| (tensor.len() / block) as u64)
        };
        let scale_bits = u64::from(u16::BITS) * self.tensors.iter().map(scales).sum::<u64>();
        let spare = widths::spare(&lens, bits, scale_bits, self.request.activations.is_some());
        let widths = widths::by_size(&candidates, bits, spare);
        // Where the scales have taken most of the spare bits, the choice is not worth trials.
        let has_choice = widths.iter().any(|&width| width > bits) && spare >= scale_bits / 2;
        let Some(reference) = reference.filter(|_| has_choice) else { return Ok(widths) };
        let harms = self.harms(lossy, &trials::groups(&lens, spare), bits, reference)?;
        Ok(widths::by_harm(&candidates, &harms, bits, spare))
    }

    /// A trial has no error feedback: that fits the codes to the same samples, and would understate the harm.
    fn code(&mut self, index: usize, bits: u32, feeds_back: bool) -> Result<()> {
        let settings = Settings { bits, is_whole: self.is_whole(bits), feeds_back };
        let tensor = &mut self.tensors[index];
        if tensor.coded.as_ref().is_none_or(|coded| {
            coded.bits() != bits || matches!(coded.scaling, Scaling::Blocks { .. })
        }) {
            self.cx.memory.give_back(tensor.bytes());
            tensor
                .code(self.cx, self.request.document, settings, self.calibration.as_ref())
                .map_err(blame(&tensor.weight))?;
            self.cx.memory.add(tensor.bytes());
        }
        self.request.progress.advance()
    }

    /// Gathers the statistics, and gives the original model's outputs for trials. `None` if there are no
    /// samples, or they tell nothing, or the only one is held out.
    fn calibrate(&mut self, bits: u32) -> Result<Option<Outputs>> {
        const FEW: usize = 16;

        let Some(samples) = self.request.samples else { return Ok(None) };
        let products = self.tensors.iter().flat_map(|tensor| {
            let columns = tensor.blocks(bits).map(|[columns, _]| columns);
            tensor.products().map(move |product| (product, columns))
        });
        let mut calibration = Calibration::new(&mut self.cx, self.request.document, products)?;
        self.cx.memory.take(samples.bytes(), "the samples")?;
        let model =
            samples.options.clone().load_within(self.request.document.bytes(), self.cx.memory)?;
        self.batches = screening::distinct(samples.batches(&model)?);
        if let Some(reason) =
            screening::placeholders(&self.batches, self.request.activations.is_some())?
        {
            self.warnings.push(format!("the result is not calibrated, since {reason}"));
            self.batches.clear();
        }
        let every = match self.batches.len() {
            count @ PLENTY.. => Some((count / PLENTY).max(8)),
            count => self.holds_out.then_some(if count <= FEW { 2 } else { 4 }),
        };
        self.held_out =
            every.map_or(Vec::new(), |every| samples::hold_out(&mut self.batches, every));
        if self.batches.is_empty() {
            return Ok(None);
        }
        let usual = screening::put_outliers_last(&mut self.batches)?;
        let (usual, outliers) = self.batches.split_at(usual);
        calibration.observe(&mut self.cx, &model, usual, self.request.progress)?;
        calibration.check(&model, outliers, self.request.progress)?;
        if let Some(Batch { place, .. }) = outliers.first() {
            let others = if outliers.len() > 1 {
                format!(" and {} more", outliers.len() - 1)
            } else {
                String::new()
            };
            self.warnings.push(format!("the weights are not fitted to {place}{others}, whose values are far larger than most"));
        }
        // A fault in any sample is reported, whichever are held out.
        calibration.check(&model, &self.held_out, self.request.progress)?;
        self.calibration = Some(calibration);
        if let Some(activations) = self.request.activations.filter(|_| self.is_whole(bits)) {
            let observer =
                Observer { model: &model, batches: &self.batches, progress: self.request.progress };
            let requested = RequestedBits { weights: bits, activations };
            self.roundings = Roundings::choose(
                self.cx,
                self.request.document,
                &mut self.tensors,
                requested,
                observer,
            )?;
        }
        Outputs::of(&model, &self.batches, self.request.progress).map(Some)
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
        self.request.progress.expect(groups.iter().map(Vec::len).sum());
        for group in groups {
            let mut editor = Editor::new(self.request.document);
            for &place in group {
                self.code(lossy[place], bits, false)?;
                self.tensors[lossy[place]].store(&mut editor)?;
            }
            let error = self.error_of(editor.finish()?, reference)?;
            group.iter().for_each(|&place| harms[place] = error / group.len() as f64);
        }
        Ok(harms)
    }

    /// The relative squared error in the outputs of a new model.
    fn error_of(&self, contents: Vec<u8>, reference: &Outputs) -> Result<f64> {
        let mut memory = self.cx.memory;
        memory.take(2 * contents.len(), "a trial of the model")?;
        let model = samples::load(contents, memory)?;
        Ok(Outputs::of(&model, &self.batches, self.request.progress)?.error_from(reference))
    }

    /// A model may amplify noise that is small in its own layer, so the rounding is tried on the whole.
    fn limit_rounding(&mut self, requested: RequestedBits, reference: &Outputs) -> Result<()> {
        let mut roundings = std::mem::take(&mut self.roundings);
        let error_with =
            |roundings: Option<&Roundings>| self.error_of(self.write(roundings)?, reference);
        let error = error_with(Some(&roundings))?;
        let limit = requested.error_limit(if error > requested.error_limit(0.0) {
            error_with(None)?
        } else {
            0.0
        });
        if error > limit
            && !roundings.relax(|roundings| Ok(error_with(Some(roundings))? <= limit))?
        {
            // What is left to round is in bodies or fused operators, which cannot be told apart.
            self.request.activations = None;
            self.warnings
                .push("rounded activations would spoil the outputs, so they stay floats".into());
        }
        self.roundings = roundings;
        Ok(())
    }

    /// The new file.
    fn write(&self, roundings: Option<&Roundings>) -> Result<Vec<u8>> {
        let mut editor = Editor::new(self.request.document);
        let lines = self.tensors.iter().flat_map(WeightTensor::report);
        let saved: usize =
            lines.map(|line| line.original_bytes().saturating_sub(line.bytes())).sum();
        // The tensors, the graph and the model are each a copy.
        self.cx
            .memory
            .check(3 * self.request.document.bytes().len().saturating_sub(saved), "the new file")?;
        self.tensors.iter().try_for_each(|tensor| tensor.store(&mut editor))?;
        roundings.into_iter().for_each(|roundings| roundings.store(&self.tensors, &mut editor));
        editor.finish()
    }

    /// A warning, if the inputs of convolutions could not get fixed ranges.
    fn what_convolutions_need(&self) -> Option<String> {
        let products = self
            .tensors
            .iter()
            .filter(|tensor| tensor.fits_bytes())
            .flat_map(WeightTensor::products);
        let mut convolutions = products.filter(|product| !product.is_dense()).peekable();
        self.request.activations.and(convolutions.peek())?;
        let needed = match self.request.samples {
            None => "samples to calibrate on, which give the ranges of their inputs",
            Some(_)
                if convolutions.all(|product| self.request.document.takes_quantizer(product)) =>
            {
                return None;
            }
            Some(_) => "a float32 model of opset 10 or later",
        };
        Some(format!("to run on the fastest kernels, the convolutions need {needed}"))
    }
}

fn blame(weight: &Weight) -> impl Fn(Error) -> Error + use<> {
    let name = weight.name.clone();
    move |error| error.within(format_args!("tensor {name:?}"))
}
