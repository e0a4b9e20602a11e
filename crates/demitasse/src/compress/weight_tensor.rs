//! One tensor of weights on its way to codes.

use super::block_coding::{Matrix, block_length, bytes_to_code, code_blocks};
use super::calibration::{Calibration, Statistics};
use super::codebook::check_finite;
use super::feedback::Feedback;
use super::{CompressedLayer, channel_coding, samples};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::formats::rewrite::{Coded, Document, Editor, Product, Usage, Weight};
use crate::tensor::{Shape, Tensor};

/// About what the nodes that decode a tensor add to the file.
const DECODER_BYTES: usize = 256;

/// How to code a tensor with loss.
pub(super) struct Settings {
    pub bits: u32,
    /// Whether integer kernels must be able to use the codebook.
    pub is_whole: bool,
    /// Whether to use any statistics for error feedback.
    pub feeds_back: bool,
}

pub(super) struct WeightTensor {
    pub weight: Weight,
    pub shape: Shape,
    /// None while the weights are floats.
    pub coded: Option<Coded>,
    /// The axis of the channels, if the weights cannot be coded without loss.
    pub lossy_axis: Option<usize>,
    /// The other tensors that have these values, and whether each has them transposed.
    pub twins: Vec<(Weight, bool)>,
    /// What to add to each output channel of some nodes.
    corrections: Vec<(Product, Vec<f32>)>,
    error: f64,
}

impl WeightTensor {
    /// Codes the weights, if that loses nothing.
    pub(super) fn new(
        cx: Context,
        weight: Weight,
        values: &Tensor,
        bits: Option<u32>,
    ) -> Result<Self> {
        check_finite(values.as_slice()?)?;
        let mut cx = cx;
        cx.memory.add(values.as_bytes().len());
        let coded = match &weight.usage {
            Usage::Direct { .. } => {
                channel_coding::exact(values, bits.unwrap_or(channel_coding::MAX_BITS))
            }
            Usage::Latent(quantizer) => {
                channel_coding::latent(values, quantizer, cx.memory.room())?
            }
        };
        let lossy_axis = match weight.usage {
            Usage::Direct { axis, .. } if coded.is_none() => Some(axis),
            _ => None,
        };
        let coded = coded.filter(|coded| saves_space(coded.stored_bytes(), values.len()));
        let shape = values.shape().into();
        Ok(Self {
            weight,
            shape,
            coded,
            lossy_axis,
            twins: Vec::new(),
            corrections: Vec::new(),
            error: 0.0,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether codes of some width, with loss, would save space.
    pub(super) fn could_be_clustered(&self) -> bool {
        self.weight.is_direct() && saves_space(self.len().div_ceil(8), self.len())
    }

    /// The memory that its codes hold.
    pub(super) fn bytes(&self) -> usize {
        self.coded.as_ref().map_or(0, |coded| coded.matrix.bytes())
    }

    /// The length of a row and of a block, if lossy codes of this width get blocks.
    pub(super) fn blocks(&self, bits: u32) -> Option<[usize; 2]> {
        let (&[_, _], axis) = (&self.shape[..], self.lossy_axis?) else { return None };
        Some([self.shape[1 - axis], block_length(self.shape[1 - axis], bits)?])
    }

    /// The nodes whose filters are its channels, through any twin.
    pub(super) fn products(&self) -> impl Iterator<Item = Product> {
        let weights =
            self.twins.iter().map(|(twin, swaps)| (twin, *swaps)).chain([(&self.weight, false)]);
        weights
            .flat_map(|(weight, swaps)| match &weight.usage {
                Usage::Direct { axis, products }
                    if Some(axis ^ usize::from(swaps)) == self.lossy_axis =>
                {
                    &products[..]
                }
                _ => &[],
            })
            .copied()
    }

    /// Codes the weights with loss.
    pub(super) fn code(
        &mut self,
        mut cx: Context,
        document: &Document,
        Settings { bits, is_whole, feeds_back }: Settings,
        calibration: Option<&Calibration>,
    ) -> Result<()> {
        let Some(axis) = self.lossy_axis else { return Ok(()) };
        cx.memory.take(self.len() * size_of::<f32>(), "the weights")?;
        let (values, products) = (document.values(&self.weight)?, Vec::from_iter(self.products()));
        let coded = match (channel_coding::exact(&values, bits), self.blocks(bits)) {
            (Some(exact), _) => exact,
            (None, None) => {
                channel_coding::closest(cx, &values, axis, (bits, is_whole), self.diffusion(bits))?
            }
            (None, Some([_, block])) => {
                let (matrix, sizes) = (Matrix::new(values.view(), axis), [bits as usize, block]);
                // With several inputs, what suits one could harm another.
                let gram =
                    calibration.zip(products.first().filter(|_| feeds_back && products.len() == 1));
                let gram = gram.and_then(|(calibration, &product)| {
                    calibration.input_of(product)?.gram.as_ref()
                });
                let bytes = bytes_to_code(matrix, sizes, cx.threads)
                    + gram.map_or(0, |gram| gram.bytes_to_factor());
                cx.memory.check(bytes, "coding the weights")?;
                let feedback = gram.and_then(|gram| Feedback::new(cx.isa, gram));
                code_blocks(cx, matrix, sizes, feedback.as_ref())
            }
        };
        (self.coded, self.error, self.corrections) = (None, 0.0, Vec::new());
        if !saves_space(coded.stored_bytes(), self.len()) {
            return Ok(());
        }
        let lost = self.subtract(values, &coded);
        for (product, calibration) in
            products.into_iter().flat_map(|product| calibration.map(|known| (product, known)))
        {
            let Some(mean) = calibration.input_of(product).and_then(Statistics::mean) else {
                continue;
            };
            let shifts = mean_output(cx, document, product, (&lost, axis), mean)?;
            ensure!(
                shifts.iter().all(|shift| shift.is_finite()),
                Value,
                "the samples lead to NaN or infinity in its layer, but must not"
            );
            self.corrections.push((product, shifts));
        }
        self.coded = Some(coded);
        Ok(())
    }

    /// The share of a filter's rounding error so far that its next weight makes up for.
    ///
    /// Neighbouring pixels are alike, so errors that cancel across a kernel's taps cancel in the output
    /// too, and a large share pays. A small one suits a 1 × 1 kernel, whose channels have only their mean
    /// in common, and 2 bits or fewer, where a quick correction adds more error than it removes.
    fn diffusion(&self, bits: u32) -> f32 {
        match self.products().any(|product| !product.is_dense()) {
            true if bits > 2 && self.shape[2..].iter().any(|&taps| taps > 1) => 0.5,
            true => 1.0 / 32.0,
            false => 0.0,
        }
    }

    /// Turns `values` into what the codes lose of them, and notes how much that is.
    fn subtract(&mut self, mut values: Tensor, coded: &Coded) -> Tensor {
        let squares = |values: &[f32]| {
            values.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>()
        };
        let mut view = values.view_mut();
        let lost = view.values::<f32>();
        let length = squares(lost);
        coded.for_each(lost, |lost, kept| *lost -= kept);
        self.error = (squares(lost) / length).sqrt();
        values
    }

    pub(super) fn store(&self, editor: &mut Editor) -> Result<()> {
        let Some(coded) = &self.coded else { return Ok(()) };
        editor.store(&self.weight, coded)?;
        self.twins
            .iter()
            .for_each(|(twin, is_transposed)| editor.tie(twin, &self.weight, *is_transposed));
        self.corrections.iter().try_for_each(|(product, shifts)| editor.shift(*product, shifts))
    }

    /// A line for the tensor, and one for each twin.
    pub(super) fn report(&self) -> impl Iterator<Item = CompressedLayer> {
        let line = |weight: &Weight, is_transposed: bool, is_twin: bool| CompressedLayer {
            name: weight.name.clone(),
            shape: if is_transposed {
                self.shape.iter().rev().copied().collect()
            } else {
                self.shape.to_vec()
            },
            bits: self.coded.as_ref().map_or(32, Coded::bits),
            bytes: self.coded.as_ref().map_or(self.len() * size_of::<f32>(), |coded| {
                if is_twin { 0 } else { coded.stored_bytes() }
            }),
            error: self.error,
        };
        let own = line(&self.weight, false, false);
        std::iter::once(own)
            .chain(self.twins.iter().map(move |(twin, swaps)| line(twin, *swaps, true)))
    }
}

/// The mean of each channel that `product` gives for an `input`, with `weights` whose filters lie along
/// an axis, and no bias.
fn mean_output(
    cx: Context,
    document: &Document,
    product: Product,
    (weights, axis): (&Tensor, usize),
    input: Tensor,
) -> Result<Vec<f32>> {
    if product.is_dense() {
        let (matrix, factor, mut sums) =
            (Matrix::new(weights.view(), axis), document.factor_of(product), Vec::new());
        matrix.for_each_row(0..matrix.rows, |_, row| {
            let terms = row
                .iter()
                .zip(input.view().values::<f32>())
                .map(|(&weight, &x)| f64::from(weight) * f64::from(x));
            sums.push(terms.sum::<f64>() as f32 * factor);
        });
        return Ok(sums);
    }
    let probe = samples::load(document.probe(product, weights), cx.memory)?;
    let output =
        samples::run(&probe, &vec![(probe.inputs()[0].name().into(), input)], None)?.remove(0);
    let sums = channel_coding::fold_channels(&output, 1, |sum, value| sum + value);
    Ok(sums.iter().map(|sum| (sum * sums.len() as f64 / output.len() as f64) as f32).collect())
}

fn saves_space(stored_bytes: usize, weights: usize) -> bool {
    stored_bytes + DECODER_BYTES < weights * size_of::<f32>()
}
