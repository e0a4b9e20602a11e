//! The codes that the compressor chooses for a tensor of weights.

use demitasse_kernels::{Order, Precision, QuantMatrix, Scales, Scheme, Values};

use crate::error::Result;
use crate::ops::levels::bits_for;
use crate::tensor::{Shape, Tensor};

/// A factor for each position along an axis, or one for all.
#[derive(Clone)]
pub(crate) struct ChannelScales {
    pub axis: usize,
    pub values: Vec<f32>,
}

impl ChannelScales {
    /// Replaces each element of a tensor of this shape by a function of it and its scale.
    pub(crate) fn apply(&self, shape: &[usize], values: &mut [f32], f: impl Fn(f32, f32) -> f32) {
        let runs = values.chunks_mut(shape[self.axis + 1..].iter().product());
        for (run, &scale) in runs.zip(self.values.iter().cycle()) {
            run.iter_mut().for_each(|value| *value = f(*value, scale));
        }
    }
}

/// The bits that each of `len` codes of some width takes in a file.
pub(crate) fn stored_bits(bits: u32, len: usize) -> u32 {
    /// With fewer codes, the nodes and the table that join a code's parts would outweigh the saving.
    const MIN_IN_PARTS: usize = 1 << 14;

    if bits < 8 && len >= MIN_IN_PARTS { bits } else { bits.next_power_of_two() }
}

/// A tensor whose elements are `codebook[code] * scale`.
pub(crate) struct Coded {
    pub matrix: QuantMatrix,
    pub shape: Shape,
    pub scaling: Scaling,
}

/// Which elements of the tensor share a scale. Unless it says otherwise, the matrix has them in order.
#[derive(Clone, Copy)]
pub(crate) enum Scaling {
    None,
    /// Those at one position along an axis.
    Channels {
        axis: usize,
    },
    /// A block of the matrix. The tensor is the matrix, or its transpose.
    Blocks {
        is_transposed: bool,
    },
}

impl Coded {
    /// Takes the codes in order.
    pub(crate) fn by_channels(
        shape: &[usize],
        codebook: &[f32],
        codes: &[u16],
        scales: Option<&ChannelScales>,
    ) -> Self {
        // One row has every channel once, so all rows have the same scales.
        let varied = scales.filter(|scales| scales.values.len() > 1);
        let [columns, block] = [0, 1].map(|skipped| {
            varied.map_or(codes.len(), |scales| shape[scales.axis + skipped..].iter().product())
        });
        let (bits, values) = (
            bits_for(codebook.len()).next_power_of_two() as usize,
            Values::Codebook(codebook.to_vec().into()),
        );
        let scheme = Scheme { bits, block, scales: Scales::Shared, values };
        let matrix = QuantMatrix::new(
            [codes.len() / columns, columns],
            scheme,
            Order::Rows,
            |index, row| {
                row.codes.copy_from_slice(&codes[index * columns..][..columns]);
                row.scales.copy_from_slice(scales.map_or(&[1.0], |scales| &scales.values));
            },
        );
        let scaling =
            scales.map_or(Scaling::None, |scales| Scaling::Channels { axis: scales.axis });
        Self { matrix, shape: shape.into(), scaling }
    }

    pub(crate) fn codebook(&self) -> &[f32] {
        self.matrix.scheme().codebook().expect("the compressor makes codebooks")
    }

    /// The width of a code, before it is rounded up for the file.
    pub(crate) fn bits(&self) -> u32 {
        match self.scaling {
            Scaling::Blocks { .. } => self.matrix.scheme().bits as u32,
            _ => bits_for(self.codebook().len()),
        }
    }

    pub(super) fn stored_bits(&self) -> usize {
        stored_bits(self.bits(), self.shape.iter().product()) as usize
    }

    pub(super) fn has_half_scales(&self) -> bool {
        self.matrix.scheme().scales == Scales::Each(Precision::F16)
    }

    /// The size of the codes, the codebook and the scales in the file.
    pub(crate) fn stored_bytes(&self) -> usize {
        let (len, scale_bytes) =
            (self.shape.iter().product::<usize>(), if self.has_half_scales() { 2 } else { 4 });
        (len * self.stored_bits()).div_ceil(8)
            + size_of_val(self.codebook())
            + scale_bytes * self.scales().count()
    }

    /// Each scale that the file has, in the matrix's order.
    pub(crate) fn scales(&self) -> impl Iterator<Item = f32> {
        let rows = match self.scaling {
            Scaling::None => 0,
            Scaling::Channels { .. } => 1,
            Scaling::Blocks { .. } => self.matrix.shape()[0],
        };
        let blocks = self.matrix.blocks();
        (0..rows * blocks).map(move |at| self.matrix.scale(at / blocks, at % blocks))
    }

    /// So many `bits` of each of the matrix's codes, from bit `place` on. A byte's first is in its lowest bits.
    pub(crate) fn packed_codes(&self, bits: usize, place: usize) -> Vec<u8> {
        let ([rows, columns], mut row) = (self.matrix.shape(), self.matrix.new_row());
        let mut bytes = vec![0; (rows * columns * bits).div_ceil(8)];
        for index in 0..rows {
            self.matrix.read_row(index, &mut row);
            for (at, &code) in (index * columns * bits..).step_by(bits).zip(&row.codes) {
                match bits {
                    16 => bytes[at / 8..][..2].copy_from_slice(&code.to_ne_bytes()),
                    _ => bytes[at / 8] |= ((code >> place & ((1 << bits) - 1)) as u8) << (at % 8),
                }
            }
        }
        bytes
    }

    /// Calls `visit` with each of the tensor's `values`, and what its code makes of it.
    pub(crate) fn for_each(&self, values: &mut [f32], visit: impl Fn(&mut f32, f32)) {
        let ([rows, columns], mut decode) = (self.matrix.shape(), self.matrix.decoder());
        let is_transposed = matches!(self.scaling, Scaling::Blocks { is_transposed: true });
        let ([down, across], mut decoded) =
            (if is_transposed { [1, rows] } else { [columns, 1] }, vec![0.0; columns]);
        for row in 0..rows {
            decode(row, &mut decoded);
            values[row * down..]
                .iter_mut()
                .step_by(across)
                .zip(&decoded)
                .for_each(|(value, &decoded)| visit(value, decoded));
        }
    }

    pub(crate) fn decode(&self) -> Result<Tensor> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.for_each(&mut values, |value, decoded| *value = decoded);
        Tensor::new(&self.shape, values)
    }
}
