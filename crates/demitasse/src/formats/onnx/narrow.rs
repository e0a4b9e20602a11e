//! ONNX's integers of 4 and 2 bits. They are read as bytes, which only quantizers may then see.

use std::collections::HashMap;
use std::path::Path;

use super::domain::Domain;
use super::proto::{NodeProto, TensorProto};
use super::tensor;
use crate::error::{Result, bail};
use crate::limits::Memory;
use crate::tensor::{DType, Tensor, byte_count};

/// The `TensorProto.DataType` of bytes.
pub(super) const UINT8: i32 = 2;

/// The operators that pass narrow values on, in another shape or order.
const MOVES: [&str; 6] = ["Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Narrow {
    name: &'static str,
    bits: usize,
    /// What it is read as.
    pub dtype: DType,
}

impl Narrow {
    /// Takes a `TensorProto.DataType`.
    pub(super) fn new(code: i64) -> Option<Self> {
        let (name, bits, dtype) = match code {
            21 => ("uint4", 4, DType::U8),
            22 => ("int4", 4, DType::I8),
            25 => ("uint2", 2, DType::U8),
            26 => ("int2", 2, DType::I8),
            _ => return None,
        };
        Some(Self { name, bits, dtype })
    }

    /// The least and the greatest number.
    pub(super) fn bounds(self) -> [Tensor; 2] {
        let half = 1i8 << (self.bits - 1);
        match self.dtype {
            DType::I8 => [-half, half - 1].map(Tensor::scalar),
            _ => [0, 2 * half as u8 - 1].map(Tensor::scalar),
        }
    }

    /// Reads a tensor's bytes as they are stored. Each has several elements, the first in the lowest bits.
    pub(super) fn read_packed(
        self,
        proto: &TensorProto,
        path: Option<&Path>,
        memory: Memory,
    ) -> Result<Tensor> {
        let shape = tensor::shape(&proto.dims)?;
        let dims = vec![byte_count(self.dtype, &shape)?.div_ceil(8 / self.bits) as i64];
        tensor::read(&TensorProto { dims, data_type: UINT8, ..proto.clone() }, path, memory)
            .map_err(|error| error.within(format_args!("{} {shape:?}, as bytes", self.name)))
    }

    /// Reads a tensor with a byte for each element.
    pub(super) fn read(
        self,
        proto: &TensorProto,
        path: Option<&Path>,
        mut memory: Memory,
    ) -> Result<Tensor> {
        let (shape, in_byte) = (tensor::shape(&proto.dims)?, 8 / self.bits);
        let packed = self.read_packed(proto, path, memory)?;
        let mut widened = Tensor::zeros_within(&mut memory, self.dtype, &shape)?;
        for (out, &byte) in
            widened.view_mut().as_bytes_mut().chunks_mut(in_byte).zip(packed.as_bytes())
        {
            for (out, above) in out.iter_mut().zip((0..in_byte).rev()) {
                let (top, down) = (byte << (above * self.bits), 8 - self.bits);
                *out =
                    if self.dtype == DType::I8 { (top as i8 >> down) as u8 } else { top >> down };
            }
        }
        Ok(widened)
    }
}

/// The values of a graph that have a narrow type, by name.
#[derive(Default)]
pub(super) struct NarrowValues<'a>(pub HashMap<&'a str, Narrow>);

impl<'a> NarrowValues<'a> {
    /// Checks that `node` reads narrow values only as codes or zero points. Gives the type of its
    /// output, if that is narrow too, or of the table that it looks rows up in.
    pub(super) fn follow(&mut self, node: &'a NodeProto) -> Result<Option<Narrow>> {
        let is_onnx =
            matches!(Domain::new(&node.domain), Some(Domain::Standard | Domain::Microsoft));
        let (quantizes, dequantizes) = (
            is_onnx && node.op_type == "QuantizeLinear",
            is_onnx && node.op_type == "DequantizeLinear",
        );
        if Domain::new(&node.domain) == Some(Domain::Microsoft)
            && node.op_type == "GatherBlockQuantized"
        {
            node.input.iter().skip(1).take(2).try_for_each(|name| self.refuse(name))?;
            return Ok(node.input.first().and_then(|codes| self.0.get(codes.as_str()).copied()));
        }
        if is_onnx && MOVES.contains(&&*node.op_type) {
            node.input.iter().skip(1).try_for_each(|name| self.refuse(name))?;
            let moved = node.input.first().and_then(|codes| self.0.get(codes.as_str()).copied());
            self.0.extend(node.output.first().map(String::as_str).zip(moved));
            return Ok(None);
        }
        for (position, name) in node.input.iter().enumerate() {
            if !matches!((position, quantizes, dequantizes), (0 | 2, _, true) | (2, true, _)) {
                self.refuse(name)?;
            }
        }
        let declared = node
            .attribute
            .iter()
            .find(|attribute| attribute.name == "output_dtype")
            .map(|found| found.i);
        let given = node
            .input
            .get(2)
            .filter(|name| !name.is_empty())
            .map(|name| self.0.get(name.as_str()).copied());
        let narrow = match (declared.filter(|&code| code != 0).map(Narrow::new), given) {
            _ if !quantizes => None,
            (Some(declared), Some(given)) if declared != given => {
                bail!(Type, "the zero point's type must be the one that output_dtype names")
            }
            (declared, given) => declared.or(given).flatten(),
        };
        self.0.extend(node.output.first().map(String::as_str).zip(narrow));
        Ok(narrow)
    }

    /// Fails if the value is narrow.
    pub(super) fn refuse(&self, name: &str) -> Result<()> {
        let Some(Narrow { name: dtype, .. }) = self.0.get(name) else { return Ok(()) };
        bail!(
            Unsupported,
            "{name:?} is {dtype}, which is supported only as the codes or the zero point of a quantizer"
        )
    }
}
