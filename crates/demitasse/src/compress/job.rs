//! The steps from a model to its compressed form.

use super::calibration::{Calibration, Correction};
use super::{CompressedLayer, Progress, coding, widths};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::formats::rewrite::{CodedWeights, Document, Editor, Usage, Weight};
use crate::ops::codebook::check_finite;
use crate::tensor::{Tensor, TensorView};

/// About what the nodes that decode a tensor add to the file.
const DECODER_BYTES: usize = 256;

struct Layer {
    weight: Weight,
    len: usize,
    /// None while the weights are floats.
    coded: Option<CodedWeights>,
    /// The axis of the channels, if the weights cannot be coded without loss.
    lossy_axis: Option<usize>,
    corrections: Vec<Correction>,
}

impl Layer {
    /// Whether codes of some width, with loss, would save space.
    fn could_be_clustered(&self) -> bool {
        matches!(self.weight.usage, Usage::Direct { .. })
            && is_worth_decoding(self.len.div_ceil(8), self.len)
    }
}

pub(super) struct Job<'a> {
    pub cx: Context<'a>,
    pub document: &'a Document,
    pub progress: &'a Progress<'a>,
}

impl Job<'_> {
    /// The contents of the new file, and the report.
    pub(super) fn run(
        &self,
        bits: Option<u32>,
        samples: Option<&[(&str, TensorView)]>,
    ) -> Result<(Vec<u8>, Vec<CompressedLayer>)> {
        let weights = self.document.weights();
        self.progress.expect(weights.len());
        let layers = weights.into_iter().map(|weight| self.code_without_loss(weight, bits));
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        let packs_any = layers.iter().any(|layer| layer.coded.is_some());
        ensure!(
            bits.is_some() || packs_any || !layers.iter().any(Layer::could_be_clustered),
            Value,
            "no weights can be packed without loss, so a number of bits must be given"
        );
        if let Some(bits) = bits {
            let lossy = layers.iter_mut().filter(|layer| layer.lossy_axis.is_some());
            self.code_with_loss(&mut Vec::from_iter(lossy), bits, samples)?;
        }

        let mut editor = Editor::new(self.document);
        for Layer { weight, coded, corrections, .. } in &layers {
            coded.iter().try_for_each(|coded| editor.store(weight, coded))?;
            corrections.iter().try_for_each(|(product, shifts)| editor.shift(*product, shifts))?;
        }
        let report = layers.iter().map(|layer| self.report(layer)).collect::<Result<_>>()?;
        Ok((editor.finish()?, report))
    }

    fn code_without_loss(&self, weight: Weight, bits: Option<u32>) -> Result<Layer> {
        let code = || -> Result<(Tensor, Option<CodedWeights>)> {
            let values = self.document.values(&weight)?;
            check_finite(values.as_slice()?)?;
            let coded = match &weight.usage {
                Usage::Direct { .. } => coding::exact(&values, bits.unwrap_or(coding::MAX_BITS)),
                Usage::Latent(quantizer) => {
                    coding::latent(&values, quantizer, self.document.max_memory())?
                }
            };
            Ok((values, coded))
        };
        let (values, coded) =
            code().map_err(|error| error.within(format_args!("tensor {:?}", weight.name)))?;
        let lossy_axis = match weight.usage {
            Usage::Direct { axis, .. } if coded.is_none() => Some(axis),
            _ => None,
        };
        // A tensor that is left for later is counted then.
        if lossy_axis.is_none() || bits.is_none() {
            self.progress.advance()?;
        }
        let coded = coded.filter(saves_space);
        Ok(Layer { weight, len: values.len(), coded, lossy_axis, corrections: Vec::new() })
    }

    fn code_with_loss(
        &self,
        layers: &mut [&mut Layer],
        bits: u32,
        samples: Option<&[(&str, TensorView)]>,
    ) -> Result<()> {
        let lens = Vec::from_iter(layers.iter().map(|layer| layer.len));
        let mut widths = widths::by_size(&lens, bits);
        let Some(samples) = samples else { return self.code_at(layers, &widths) };

        let calibration = Calibration::new(self.document, samples, self.progress)
            .map_err(|error| error.within("calibration"))?;
        if widths.iter().any(|&width| width > bits) {
            self.progress.expect(2 * layers.len());
            self.code_at(layers, &vec![bits; layers.len()])?;
            correct(&calibration, layers)?;
            let harm = |layer: &&mut Layer| {
                self.progress.advance()?;
                let harm = |coded| calibration.harm(&layer.weight, coded, &layer.corrections);
                layer.coded.as_ref().map_or(Ok(0.0), harm)
            };
            let harms = layers.iter().map(harm).collect::<Result<Vec<_>>>()?;
            widths = widths::by_harm(&lens, &harms, bits);
        }
        self.code_at(layers, &widths)?;
        correct(&calibration, layers)
    }

    fn code_at(&self, layers: &mut [&mut Layer], widths: &[u32]) -> Result<()> {
        for (layer, &width) in layers.iter_mut().zip(widths) {
            let is_done = layer.coded.as_ref().is_some_and(|coded| coded.bits() == width);
            if !is_done && let Some(axis) = layer.lossy_axis {
                let values = self.document.values(&layer.weight)?;
                let coded = coding::closest(self.cx, &values, axis, width)?;
                layer.coded = Some(coded).filter(saves_space);
                layer.corrections.clear();
            }
            self.progress.advance()?;
        }
        Ok(())
    }

    fn report(&self, layer: &Layer) -> Result<CompressedLayer> {
        let values = self.document.values(&layer.weight)?;
        let error = match (&layer.coded, layer.lossy_axis) {
            (Some(coded), Some(_)) => {
                coding::relative_squared_error(values.as_slice()?, coded.decode()?.as_slice()?)
            }
            _ => 0.0,
        };
        Ok(CompressedLayer {
            name: layer.weight.name.clone(),
            shape: values.shape().into(),
            bits: layer.coded.as_ref().map_or(32, CodedWeights::bits),
            bytes: layer.coded.as_ref().map_or(values.as_bytes().len(), CodedWeights::stored_bytes),
            error: error.sqrt(),
        })
    }
}

/// Finds the corrections for the layers that are coded.
fn correct(calibration: &Calibration, layers: &mut [&mut Layer]) -> Result<()> {
    let coded = layers.iter().filter_map(|layer| Some((&layer.weight, layer.coded.as_ref()?)));
    let corrections = calibration.corrections(&Vec::from_iter(coded))?;
    let coded = layers.iter_mut().filter(|layer| layer.coded.is_some());
    coded.zip(corrections).for_each(|(layer, corrections)| layer.corrections = corrections);
    Ok(())
}

fn saves_space(coded: &CodedWeights) -> bool {
    is_worth_decoding(coded.stored_bytes(), coded.codes.len())
}

fn is_worth_decoding(stored_bytes: usize, weights: usize) -> bool {
    stored_bytes + DECODER_BYTES < weights * size_of::<f32>()
}
