//! Weights as codes, and the standard operators that decode them. `docs/compression.md` describes
//! the layout.

use half::f16;

use super::super::proto::AttributeProto;
use super::{Editor, Scales, Weight};
use crate::error::Result;
use crate::ops::codebook::CodedBlocks;
use crate::tensor::{DType, Shape, Tensor};

/// Values of `TensorProto.DataType`.
const FLOAT: i64 = 1;
const INT32: i64 = 6;

/// The first opset in which the bounds of `Slice` are inputs.
const SLICE_INPUTS_OPSET: i64 = 10;

/// Weights as a file stores them.
pub(crate) enum Coded {
    Channels(CodedChannels),
    Blocks(CodedBlocks),
}

impl Coded {
    /// The bits that tell the entries apart.
    pub(crate) fn bits(&self) -> u32 {
        match self {
            Self::Channels(coded) => coded.bits(),
            Self::Blocks(coded) => coded.bits,
        }
    }

    /// The size of the codes, the codebook and the scales.
    pub(crate) fn stored_bytes(&self) -> usize {
        match self {
            Self::Channels(coded) => coded.stored_bytes(),
            Self::Blocks(coded) => coded.stored_bytes(),
        }
    }
}

/// A tensor whose elements are `codebook[code] * scale`.
pub(crate) struct CodedChannels {
    pub shape: Shape,
    pub codebook: Vec<f32>,
    pub codes: Vec<u16>,
    pub scales: Option<Scales>,
}

impl CodedChannels {
    fn bits(&self) -> u32 {
        self.codebook.len().next_power_of_two().ilog2().max(1)
    }

    fn stored_bits(&self) -> usize {
        self.bits().next_power_of_two() as usize
    }

    fn stored_bytes(&self) -> usize {
        let scales = self.scales.as_ref().map_or(0, |scales| scales.values.len());
        (self.codes.len() * self.stored_bits()).div_ceil(8)
            + size_of::<f32>() * (self.codebook.len() + scales)
    }

    pub(crate) fn decode(&self) -> Result<Tensor> {
        let mut values = Vec::from_iter(self.codes.iter().map(|&c| self.codebook[usize::from(c)]));
        if let Some(scales) = &self.scales {
            scales.apply(&self.shape, &mut values, |value, scale| value * scale);
        }
        Tensor::new(&self.shape, values)
    }
}

impl Editor<'_> {
    /// Puts codes, and the nodes that decode them, in the place of `weight`.
    pub(crate) fn store(&mut self, weight: &Weight, coded: &Coded) -> Result<()> {
        let decoded = match coded {
            Coded::Channels(coded) => self.decode_channels(&weight.name, coded)?,
            Coded::Blocks(coded) => self.decode_blocks(&weight.name, coded)?,
        };
        self.substitute(&weight.name, &decoded);
        Ok(())
    }

    /// Has `twin` read the values of `weight`, which have been stored, as they are or transposed.
    pub(crate) fn tie(&mut self, twin: &Weight, weight: &Weight, is_transposed: bool) {
        let operator = if is_transposed { "Transpose" } else { "Identity" };
        let value = self.prepend(&twin.name, "tied", operator, [weight.name.clone()], []);
        self.substitute(&twin.name, &value);
    }

    fn decode_blocks(&mut self, name: &str, coded: &CodedBlocks) -> Result<String> {
        let CodedBlocks { rows, columns, block, ref codebook, ref codes, .. } = *coded;
        let (shape, bytes) = ([rows, columns / block, block], codes.tensor());
        let entries = match codes.bits() as usize {
            8 => self.decode_whole(name, codebook, &bytes.reshape(&shape)?),
            bits => self.decode_packed(name, codebook, (bytes, bits), &shape)?,
        };
        let shape = [rows, columns / block, 1];
        let scales = if coded.has_half_scales {
            let halves = Vec::from_iter(coded.scales.iter().copied().map(f16::from_f32));
            let halves = Tensor::from_bytes(DType::F16, &shape, bytemuck::cast_slice(&halves))?;
            let halves = self.constant(name, "scales", &halves);
            self.prepend(name, "factors", "Cast", [halves], [cast_to(FLOAT)])
        } else {
            self.constant(name, "scales", &Tensor::new(&shape, coded.scales.clone())?)
        };
        let scaled = self.prepend(name, "scaled", "Mul", [entries, scales], []);
        let matrix = self.reshape(name, scaled, &[rows, columns]);
        Ok(if coded.is_transposed {
            self.prepend(name, "transposed", "Transpose", [matrix], [])
        } else {
            matrix
        })
    }

    fn decode_channels(&mut self, name: &str, coded: &CodedChannels) -> Result<String> {
        let CodedChannels { shape, codebook, codes, .. } = coded;
        let mut decoded = match coded.stored_bits() {
            bits @ ..8 => {
                let pack =
                    |codes: &[u16]| codes.iter().rfold(0, |byte, &code| byte << bits | code as u8);
                let bytes = Tensor::vector::<u8>(codes.chunks(8 / bits).map(pack).collect());
                self.decode_packed(name, codebook, (&bytes, bits), shape)?
            }
            8 => {
                let codes = codes.iter().map(|&code| code as u8).collect();
                self.decode_whole(name, codebook, &Tensor::new(shape, codes)?)
            }
            _ => self.decode_whole(name, codebook, &Tensor::new(shape, codes.clone())?),
        };
        if let Some(Scales { axis, values }) = &coded.scales {
            let mut shape = Shape::from_elem(1, coded.shape.len());
            shape[*axis] = values.len();
            let scales = self.constant(name, "scales", &Tensor::new(&shape, values.clone())?);
            decoded = self.prepend(name, "scaled", "Mul", [decoded, scales], []);
        }
        Ok(decoded)
    }

    fn decode_whole(&mut self, name: &str, codebook: &[f32], codes: &Tensor) -> String {
        let codebook = self.constant(name, "codebook", &Tensor::vector(codebook.to_vec()));
        let indices = self.indices(name, codes);
        self.prepend(name, "entries", "Gather", [codebook, indices], [])
    }

    /// One lookup in a table of all 256 bytes both unpacks the codes and decodes them. Operators
    /// that shift and mask would need opset 18.
    fn decode_packed(
        &mut self,
        name: &str,
        codebook: &[f32],
        (bytes, bits): (&Tensor, usize),
        shape: &[usize],
    ) -> Result<String> {
        let (per_byte, len) = (8 / bits, shape.iter().product::<usize>());
        let mut codebook = codebook.to_vec();
        codebook.resize(1 << bits, 0.0);
        let codebook = self.constant(name, "codebook", &Tensor::vector(codebook));
        let unpack = self.unpacking_table(bits)?;
        let table = self.prepend(name, "table", "Gather", [codebook, unpack], []);

        let indices = self.indices(name, bytes);
        let mut entries = self.prepend(name, "entries", "Gather", [table, indices], []);
        if !len.is_multiple_of(per_byte) {
            entries = self.truncate(name, entries, len as i64);
        }
        Ok(self.reshape(name, entries, shape))
    }

    fn reshape(&mut self, name: &str, value: String, shape: &[usize]) -> String {
        let shape = Tensor::vector(shape.iter().map(|&size| size as i64).collect());
        let shape = self.constant(name, "shape", &shape);
        self.prepend(name, "shaped", "Reshape", [value, shape], [])
    }

    /// The codes in each possible byte. All weights of one width share it.
    fn unpacking_table(&mut self, bits: usize) -> Result<String> {
        if let Some(name) = self.unpacking_tables.get(&bits) {
            return Ok(name.clone());
        }
        let unpack = |byte: i32| (0..8).step_by(bits).map(move |at| byte >> at & ((1 << bits) - 1));
        let table = Tensor::new(&[256, 8 / bits], (0..256).flat_map(unpack).collect())?;
        let name = self.constant("codes", &format!("unpack{bits}"), &table);
        self.unpacking_tables.insert(bits, name.clone());
        Ok(name)
    }

    fn indices(&mut self, name: &str, codes: &Tensor) -> String {
        let codes = self.constant(name, "codes", codes);
        self.prepend(name, "indices", "Cast", [codes], [cast_to(INT32)])
    }

    /// The first `len` elements of `value`.
    fn truncate(&mut self, name: &str, value: String, len: i64) -> String {
        let any_len = self.constant(name, "any_len", &Tensor::vector(vec![-1i64]));
        let flat = self.prepend(name, "flat", "Reshape", [value, any_len], []);
        let bounds = [("starts", 0), ("ends", len)];
        if self.document.opset < SLICE_INPUTS_OPSET {
            let bounds = bounds.map(|(name, bound)| AttributeProto {
                name: name.into(),
                kind: AttributeProto::INTS,
                ints: vec![bound],
                ..AttributeProto::default()
            });
            return self.prepend(name, "cut", "Slice", [flat], bounds);
        }
        let [starts, ends] =
            bounds.map(|(part, bound)| self.constant(name, part, &Tensor::vector(vec![bound])));
        self.prepend(name, "cut", "Slice", [flat, starts, ends], [])
    }
}

fn cast_to(code: i64) -> AttributeProto {
    AttributeProto {
        name: "to".into(),
        kind: AttributeProto::INT,
        i: code,
        ..AttributeProto::default()
    }
}
