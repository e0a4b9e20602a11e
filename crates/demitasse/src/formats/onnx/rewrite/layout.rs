//! Weights as codes, and the standard operators that decode them. `docs/compression.md` describes
//! the layout.

use super::super::proto::AttributeProto;
use super::coded::{Coded, Scaling};
use super::messages::{float_tensor, type_code};
use super::{Editor, Weight};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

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
        let decoded = match weight.dtype {
            DType::F32 => decoded,
            half => self.prepend(name, "narrowed", "Cast", [decoded], [cast_to(half)]),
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
        let halves = self.constant(name, "scales", &float_tensor(shape, scales, DType::F16)?);
        Ok(self.prepend(name, "factors", "Cast", [halves], [cast_to(DType::F32)]))
    }

    /// What the codes stand for before their scales, in this `shape`.
    fn decode_entries(&mut self, name: &str, coded: &Coded, shape: &[usize]) -> Result<String> {
        let bits = coded.stored_bits();
        if !bits.is_power_of_two() {
            return self.decode_planes(name, coded, shape);
        }
        let bytes = coded.packed_codes(bits, 0);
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
        let unpack = self.unpacking_table(bits, 0)?;
        let table = self.prepend(name, "table", "Gather", [codebook, unpack], []);

        let indices = self.indices(name, bytes);
        let mut entries = self.prepend(name, "entries", "Gather", [table, indices], []);
        if !len.is_multiple_of(per_byte) {
            entries = self.truncate(name, entries, len as i64);
        }
        Ok(self.reshape(name, entries, shape))
    }

    /// No byte holds a whole number of these codes, so each is cut into parts of 4, 2 and 1 bits, which are
    /// packed apart and added up again.
    fn decode_planes(&mut self, name: &str, coded: &Coded, shape: &[usize]) -> Result<String> {
        let (len, mut place, mut total) = (shape.iter().product::<usize>(), 0, None);
        for bits in [4, 2, 1].into_iter().filter(|bits| coded.stored_bits() & bits != 0) {
            let (owner, unpack) =
                (format!("{name}.bits{place}"), self.unpacking_table(bits, place)?);
            let indices = self.indices(&owner, &Tensor::vector(coded.packed_codes(bits, place)));
            let mut part = self.prepend(&owner, "parts", "Gather", [unpack, indices], []);
            if !len.is_multiple_of(8 / bits) {
                part = self.truncate(&owner, part, len as i64);
            }
            let part = self.reshape(&owner, part, shape);
            total = Some(match total {
                Some(total) => self.prepend(&owner, "sum", "Add", [total, part], []),
                None => part,
            });
            place += bits;
        }
        let codebook = self.constant(name, "codebook", &Tensor::vector(coded.codebook().to_vec()));
        Ok(self.prepend(name, "entries", "Gather", [codebook, total.expect("a code has bits")], []))
    }

    fn reshape(&mut self, name: &str, value: String, shape: &[usize]) -> String {
        let shape = Tensor::vector(shape.iter().map(|&size| size as i64).collect());
        let shape = self.constant(name, "shape", &shape);
        self.prepend(name, "shaped", "Reshape", [value, shape], [])
    }

    /// The parts of codes in each possible byte, each moved up to its `place`. All weights share it.
    fn unpacking_table(&mut self, bits: usize, place: usize) -> Result<String> {
        if let Some(name) = self.unpacking_tables.get(&[bits, place]) {
            return Ok(name.clone());
        }
        let unpack = |byte: i32| {
            (0..8).step_by(bits).map(move |at| (byte >> at & ((1 << bits) - 1)) << place)
        };
        let table = Tensor::new(&[256, 8 / bits], (0..256).flat_map(unpack).collect())?;
        let part =
            if place == 0 { format!("unpack{bits}") } else { format!("unpack{bits}at{place}") };
        let name = self.constant("codes", &part, &table);
        self.unpacking_tables.insert([bits, place], name.clone());
        Ok(name)
    }

    fn indices(&mut self, name: &str, codes: &Tensor) -> String {
        let codes = self.constant(name, "codes", codes);
        self.prepend(name, "indices", "Cast", [codes], [cast_to(DType::I32)])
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

fn cast_to(dtype: DType) -> AttributeProto {
    AttributeProto {
        name: "to".into(),
        kind: AttributeProto::INT,
        i: type_code(dtype).into(),
        ..AttributeProto::default()
    }
}
