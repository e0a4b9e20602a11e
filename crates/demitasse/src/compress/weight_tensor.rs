//! One tensor of weights on its way to codes.

use super::block_coding::{Matrix, REACH, block_length, bytes_to_code, code_blocks};
use super::calibration::{Calibration, Statistics};
use super::channel_coding::Spacing;
use super::codebook::{MAX_BITS, check_finite};
use super::feedback::Feedback;
use super::{CompressedLayer, channel_coding, samples, winograd};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::formats::rewrite::{ChannelScales, Coded, Document, Editor, Product, Usage, Weight};
use crate::tensor::{Shape, Tensor};

/// About what the nodes that decode a tensor add to the file.
const DECODER_BYTES: usize = 256;

/// The widest inputs and weights that the lookup kernels take.
const LOOKUP_INPUT_BITS: u32 = 4;
const LOOKUP_BITS: u32 = 2;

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
    /// The width of a convolution's input, if that is rounded to fixed levels.
    pub input_bits: u32,
    /// What each channel of a convolution's input is multiplied by. The weights are divided by it.
    pub factors: Option<Vec<f32>>,
    /// How many of a dense layer's inputs share a scale, if the file says.
    pub span: Option<usize>,
    /// What to add to each output channel of some nodes.
    corrections: Vec<(Product, Vec<f32>)>,
    error: f64,
}

impl WeightTensor {
    /// Codes the weights, if that loses nothing. If `is_whole`, layers are to run on integer kernels, so
    /// their weights are left for [`Self::code`].
    pub(super) fn new(
        cx: Context,
        weight: Weight,
        values: &Tensor,
        bits: Option<u32>,
        is_whole: bool,
    ) -> Result<Self> {
        check_finite(values.as_slice()?)?;
        let mut cx = cx;
        cx.memory.add(values.as_bytes().len());
        let coded = match &weight.usage {
            Usage::Direct { products, .. } if is_whole && !products.is_empty() => None,
            Usage::Direct { axis, .. } => {
                channel_coding::exact(values, *axis, bits.unwrap_or(MAX_BITS))
            }
            Usage::Latent(quantizer) => {
                channel_coding::latent(values, quantizer, cx.memory.room())?
            }
        };
        let lossy_axis = match weight.usage {
            Usage::Direct { axis, .. } if coded.is_none() => Some(axis),
            _ => None,
        };
        let original_bytes = values.len() * weight.dtype.size();
        let coded = coded.filter(|coded| saves_space(coded.stored_bytes(), original_bytes));
        let shape = values.shape().into();
        Ok(Self {
            weight,
            shape,
            coded,
            lossy_axis,
            twins: Vec::new(),
            input_bits: u8::BITS,
            factors: None,
            span: None,
            corrections: Vec::new(),
            error: 0.0,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether codes of some width, with loss, would save space.
    pub(super) fn could_be_clustered(&self) -> bool {
        self.weight.is_direct() && saves_space(self.len().div_ceil(8), self.original_bytes())
    }

    pub(super) fn original_bytes(&self) -> usize {
        self.len() * self.weight.dtype.size()
    }

    /// Its own name, and those of its twins.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.weight]
            .into_iter()
            .chain(self.twins.iter().map(|twin| &twin.0))
            .map(|weight| &*weight.name)
    }

    pub(super) fn fits_bytes(&self) -> bool {
        self.coded.as_ref().is_some_and(|coded| coded.bits() <= u8::BITS)
    }

    pub(super) fn is_convolution(&self) -> bool {
        self.products().any(|product| !product.is_dense())
    }

    /// Whether it can make up for [`Self::factors`] without touching another layer.
    pub(super) fn can_be_evened(&self, document: &Document) -> bool {
        self.twins.is_empty() && document.is_read_once(&self.weight.name)
    }

    /// For each channel of the input of `product`, its share of the squares of the weights.
    pub(super) fn gains(&self, document: &Document, product: Product) -> Result<Vec<f32>> {
        let (values, mut sums) = (document.values(&self.weight)?, Vec::new());
        let square = |weight: f32| f64::from(weight) * f64::from(weight);
        if let (&[_, _], Some(axis)) = (&self.shape[..], self.lossy_axis) {
            sums = channel_coding::fold_channels(&values, 1 - axis, |sum, weight| {
                sum + weight * weight
            });
        } else {
            let runs = values.as_slice::<f32>()?.chunks(self.shape[2..].iter().product());
            for (taps, channel) in runs.zip(self.input_channels(document, product)) {
                sums.resize(sums.len().max(channel + 1), 0.0);
                sums[channel] += taps.iter().copied().map(square).sum::<f64>();
            }
        }
        let total = sums.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        Ok(sums.iter().map(|sum| (sum / total) as f32).collect())
    }

    /// The channel of the input that each of a convolution's runs of taps reads.
    fn input_channels(
        &self,
        document: &Document,
        product: Product,
    ) -> impl Iterator<Item = usize> + use<> {
        let (filters, channels) = (self.shape[0], self.shape[1]);
        let in_group = (filters / document.groups_of(product)).max(1);
        (0..filters * channels)
            .map(move |run| run / channels / in_group * channels + run % channels)
    }

    /// The codebook that the fastest kernel for its input can run at so many `bits`, and the widest codes
    /// that this kernel takes.
    pub(super) fn kernel_needs(&self, document: &Document, bits: u32) -> (Spacing, u32) {
        let suits_winograd = || {
            let is_plain =
                |product| document.has_dense_windows(product) && document.groups_of(product) == 1;
            self.shape.get(2..) == Some(&[3, 3]) && self.products().all(is_plain)
        };
        match bits {
            ..=LOOKUP_BITS if self.input_bits <= LOOKUP_INPUT_BITS => (Spacing::Even, bits),
            _ if self.input_bits <= winograd::INPUT_BITS && suits_winograd() => {
                (Spacing::Winograd, 6)
            }
            ..=4 => (Spacing::Whole { reach: REACH as u8 }, u8::BITS),
            _ => (Spacing::Whole { reach: i8::MAX as u8 }, u8::BITS),
        }
    }

    /// The values to be coded.
    fn values(&self, document: &Document) -> Result<Tensor> {
        let mut values = document.values(&self.weight)?;
        if let Some((factors, product)) = self.factors.as_ref().zip(self.products().next()) {
            let mut view = values.view_mut();
            let runs = view.values::<f32>().chunks_mut(self.shape[2..].iter().product());
            for (taps, channel) in runs.zip(self.input_channels(document, product)) {
                taps.iter_mut().for_each(|weight| *weight /= factors[channel]);
            }
        }
        Ok(values)
    }

    /// The memory that its codes hold.
    pub(super) fn bytes(&self) -> usize {
        self.coded.as_ref().map_or(0, |coded| coded.matrix.bytes())
    }

    /// The length of a row and of a block, if lossy codes of this width get blocks.
    pub(super) fn blocks(&self, bits: u32) -> Option<[usize; 2]> {
        let (&[_, _], axis) = (&self.shape[..], self.lossy_axis?) else { return None };
        Some([self.shape[1 - axis], block_length(self.shape[1 - axis], bits, self.span)?])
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
        let (values, products) = (self.values(document)?, Vec::from_iter(self.products()));
        let spacing = if is_whole { self.kernel_needs(document, bits).0 } else { Spacing::Free };
        let needs_integers = is_whole && self.is_convolution();
        let exact = match (channel_coding::exact(&values, axis, bits), spacing) {
            (Some(exact), _) if !needs_integers || channel_coding::is_whole(exact.codebook()) => {
                Some(exact)
            }
            // The codes of a fine-tuned tensor stay, and its few entries move a little.
            (Some(_), Spacing::Whole { reach }) => {
                channel_coding::made_whole(&values, bits.min(4), reach)
            }
            (Some(_), _) => channel_coding::made_whole(&values, bits.min(4), winograd::SAFE_REACH),
            (None, _) => None,
        };
        let coded = match (exact, self.blocks(bits)) {
            (Some(exact), _) => exact,
            (None, None) => {
                channel_coding::closest(cx, &values, axis, (bits, spacing), self.diffusion(bits))?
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
        // A convolution with few weights may still have many pixels.
        if !saves_space(coded.stored_bytes(), self.original_bytes()) && !needs_integers {
            return Ok(());
        }
        let lost = self.subtract(values, &coded);
        for (product, calibration) in
            products.into_iter().flat_map(|product| calibration.map(|known| (product, known)))
        {
            let mean = calibration.input_of(product).and_then(Statistics::mean);
            let Some(mut mean) = mean.filter(|_| self.error > 0.0) else { continue };
            if let Some(values) = self.factors.clone() {
                let shape = Shape::from_slice(mean.shape());
                ChannelScales { axis: 1, values }.apply(
                    &shape,
                    mean.view_mut().values(),
                    |mean, factor| mean * factor,
                );
            }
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
        match self.is_convolution() {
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
        self.error = (squares(lost) / length.max(f64::MIN_POSITIVE)).sqrt();
        values
    }

    pub(super) fn store(&self, editor: &mut Editor) -> Result<()> {
        let Some(coded) = &self.coded else { return Ok(()) };
        editor.store(&self.weight, coded)?;
        if let Some((factors, product)) = self.factors.clone().zip(self.products().next()) {
            editor.scale_input(product, factors)?;
        }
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
            bits: self.coded.as_ref().map_or(8 * weight.dtype.size() as u32, Coded::bits),
            original_bytes: self.original_bytes(),
            bytes: self.coded.as_ref().map_or(self.original_bytes(), |coded| {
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
    let output = probe.run(&[(probe.inputs()[0].name(), input.view())])?.remove(0).1;
    let sums = channel_coding::fold_channels(&output, 1, |sum, value| sum + value);
    Ok(sums.iter().map(|sum| (sum * sums.len() as f64 / output.len() as f64) as f32).collect())
}

fn saves_space(stored_bytes: usize, original_bytes: usize) -> bool {
    stored_bytes + DECODER_BYTES < original_bytes
}
