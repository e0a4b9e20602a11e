//! Weights as codes, and the standard operators that decode them. `docs/compression.md` describes
//! the layout.

use half::f16;

use super::super::proto::AttributeProto;
use super::coded::{Coded, Scaling};
use super::{Editor, Weight};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// Values of `TensorProto.DataType`.
const FLOAT: i64 = 1;
const INT32: i64 = 6;

/// The first opset in which the bounds of `Slice` are inputs.
const SLICE_INPUTS_OPSET: i64 = 10;

impl Editor<'_> {
    /// Puts codes, and the nodes that decode them, in the place of `weight`.
    pub(crate) fn store(&mut self, weight: &Weight, coded: &Coded) -> Result<()> {
        let (name, [rows, columns]) = (&weight.name, coded.matrix.shape());
        let scales = Vec::from_iter(coded.scales());
        let decoded = match coded.scaling {
            Scaling::None => self.decode_entries(name, coded, &coded.shape)?,
            Scaling::Channels { axis } => {
                let mut shape = Shape::from_elem(1, coded.shape.len());
                shape[axis] = scales.len();
                let entries = self.decode_entries(name, coded, &coded.shape)?;
                let scales = self.constant(name, "scales", &Tensor::new(&shape, scales)?);
                self.prepend(name, "scaled", "Mul", [entries, scales], [])
            }
            Scaling::Blocks { is_transposed } => {
                let (blocks, block) = (coded.matrix.blocks(), coded.matrix.scheme().block);
                let entries = self.decode_entries(name, coded, &[rows, blocks, block])?;
                let scales =
                    self.block_scales(name, &[rows, blocks, 1], scales, coded.has_half_scales())?;
                let scaled = self.prepend(name, "scaled", "Mul", [entries, scales], []);
                let matrix = self.reshape(name, scaled, &[rows, columns]);
                if is_transposed {
                    self.prepend(name, "transposed", "Transpose", [matrix], [])
                } else {
                    matrix
                }
            }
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

    fn block_scales(
        &mut self,
        name: &str,
        shape: &[usize],
        scales: Vec<f32>,
        are_halves: bool,
    ) -> Result<String> {
        if !are_halves {
            return Ok(self.constant(name, "scales", &Tensor::new(shape, scales)?));
        }
        let halves = Vec::from_iter(scales.into_iter().map(f16::from_f32));
        let halves = Tensor::from_bytes(DType::F16, shape, bytemuck::cast_slice(&halves))?;
        let halves = self.constant(name, "scales", &halves);
        Ok(self.prepend(name, "factors", "Cast", [halves], [cast_to(FLOAT)]))
    }

    /// What the codes stand for before their scales, in this `shape`.
    fn decode_entries(&mut self, name: &str, coded: &Coded, shape: &[usize]) -> Result<String> {
        let bits = coded.stored_bits();
        let bytes = coded.packed_codes(bits);
        if bits < 8 {
            return self.decode_packed(
                name,
                coded.codebook(),
                (&Tensor::vector(bytes), bits),
                shape,
            );
        }
        let codes =
            Tensor::from_bytes(if bits == 8 { DType::U8 } else { DType::U16 }, shape, &bytes)?;
        let codebook = self.constant(name, "codebook", &Tensor::vector(coded.codebook().to_vec()));
        let indices = self.indices(name, &codes);
        Ok(self.prepend(name, "entries", "Gather", [codebook, indices], []))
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
