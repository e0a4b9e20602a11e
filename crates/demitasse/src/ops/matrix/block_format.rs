//! The layouts in which ONNX Runtime's operators hold a matrix of codes in blocks.

use demitasse_kernels::{BlockMatrix, BlockShape, CodeValues};

use super::largest_magnitude;
use crate::error::{Result, bail, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, TensorView};

/// The tensors are the codes, the scales, and then perhaps zero points and each column's block.
/// Either of those two is [absent](Operand::is_absent) if the file leaves it out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockFormat {
    pub shape: BlockShape,
    pub layout: CodeLayout,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CodeLayout {
    /// Each row has so many bytes, whose first codes are in their lowest bits. It has its own blocks.
    Rows(usize),
    /// Codes into this codebook, whose first is a byte's high half. Blocks run on past a row's end.
    Flat(&'static [f32; 16]),
}

impl BlockFormat {
    pub(crate) fn check(&self, tensors: &[Operand]) -> Result<()> {
        let BlockShape { rows, columns, bits, block } = self.shape;
        let Some(len) = rows.checked_mul(columns).filter(|&len| len > 0) else {
            bail!(Value, "the weights are {rows} by {columns}, which is empty or too large");
        };
        let require = |tensor: &Operand, name: &str, dtype: DType, needed: usize| {
            tensor.require_dtype(name, &[dtype])?;
            ensure!(
                tensor.len() == needed,
                Value,
                "{name} has shape {:?}, but {rows} rows of {columns} {bits}-bit weights in blocks of {block} need {needed} elements",
                tensor.shape
            );
            Ok(())
        };
        let blocks = columns.div_ceil(block);
        let (bytes, scales) = match self.layout {
            CodeLayout::Rows(row_bytes) => (rows.saturating_mul(row_bytes), rows * blocks),
            CodeLayout::Flat(_) => (len.div_ceil(2), len.div_ceil(block)),
        };
        require(&tensors[0], "the tensor of codes", DType::U8, bytes)?;
        require(&tensors[1], "the tensor of scales", DType::F32, scales)?;
        if let Some(given) = tensors.get(2).filter(|given| !given.is_absent()) {
            let name = "the tensor of zero points";
            given.require_dtype(name, &[DType::U8, DType::F32])?;
            let packed = rows * (blocks * bits).div_ceil(8);
            require(
                given,
                name,
                given.dtype,
                if given.dtype == DType::U8 { packed } else { scales },
            )?;
        }
        let groups = tensors.get(3).filter(|given| !given.is_absent());
        // Some writers pad it to whole blocks.
        let padded =
            |given: &Operand| if given.len() == blocks * block { given.len() } else { columns };
        groups.map_or(Ok(()), |given| require(given, "g_idx", DType::I32, padded(given)))
    }

    /// Takes tensors that have passed the [check](Self::check).
    pub(crate) fn read<'a>(self, tensors: &[TensorView<'a>]) -> Result<BlockCodes<'a>> {
        let given = |at: usize| tensors.get(at).copied().filter(|tensor| !tensor.is_empty());
        let (columns, blocks) = (self.shape.columns, self.shape.columns.div_ceil(self.shape.block));
        let groups = given(3).map(|groups| &groups.values::<i32>()[..columns]);
        let is_outside = |&(_, &group): &(usize, &i32)| !(0..blocks as i64).contains(&group.into());
        if let Some((at, group)) = groups.into_iter().flatten().enumerate().find(is_outside) {
            bail!(Value, "g_idx[{at}] is {group}, but a row has {blocks} blocks");
        }
        let (codes, scales) = (tensors[0].values(), tensors[1].values());
        Ok(BlockCodes { format: self, blocks, codes, scales, zero_points: given(2), groups })
    }
}

/// A matrix in its file's own tensors.
pub(crate) struct BlockCodes<'a> {
    format: BlockFormat,
    /// In a row.
    blocks: usize,
    codes: &'a [u8],
    scales: &'a [f32],
    zero_points: Option<TensorView<'a>>,
    groups: Option<&'a [i32]>,
}

impl BlockCodes<'_> {
    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        for (column, out) in out.iter_mut().enumerate() {
            let (code, block) = (self.code(row, column), self.block_of(row, column));
            let value = match self.format.layout {
                CodeLayout::Rows(_) => {
                    f32::from(code) - self.zero_point(row, block - row * self.blocks)
                }
                CodeLayout::Flat(codebook) => codebook[usize::from(code)],
            };
            *out = value * self.scales[block];
        }
    }

    /// No element has a larger magnitude. It is NaN if one may be.
    pub(crate) fn bound(&self) -> f32 {
        let floats = self.zero_points.and_then(|given| given.as_slice().ok());
        (f32::from(u8::MAX) + largest_magnitude(floats.unwrap_or_default()))
            * largest_magnitude(self.scales)
    }

    /// The shape of [`Self::to_matrix`], and the order of its columns if that is not their own. `None`
    /// if no order gives blocks that a kernel takes.
    pub(crate) fn arrangement(&self) -> Option<(BlockShape, Option<Vec<usize>>)> {
        let mut shape = self.format.shape;
        if let CodeLayout::Flat(_) = self.format.layout {
            // The block is a power of two.
            shape.block = shape.block.min(1 << shape.columns.trailing_zeros());
        }
        let order = self.groups.filter(|groups| !groups.is_sorted()).map(|groups| {
            let mut order = Vec::from_iter(0..groups.len());
            order.sort_by_key(|&column| groups[column]);
            order
        });
        let is_in_place = |(at, &group): (usize, &i32)| group as usize == at / shape.block;
        let are_even = self.groups.is_none_or(|groups| {
            (0..groups.len())
                .map(|at| (at, &groups[order.as_ref().map_or(at, |order| order[at])]))
                .all(is_in_place)
        });
        (are_even && shape.is_valid()).then_some((shape, order))
    }

    /// Takes the [arrangement](Self::arrangement).
    pub(crate) fn to_matrix(&self, shape: BlockShape, order: Option<&[usize]>) -> BlockMatrix {
        let BlockShape { columns, bits, block, .. } = shape;
        let codes = |row: usize, out: &mut [u8]| match (self.format.layout, order) {
            (CodeLayout::Rows(row_bytes), None) => {
                out.copy_from_slice(&self.codes[row * row_bytes..][..out.len()])
            }
            (CodeLayout::Flat(_), _) if columns.is_multiple_of(2) => {
                let bytes = &self.codes[row * columns / 2..];
                out.iter_mut().zip(bytes).for_each(|(out, byte)| *out = byte.rotate_left(4));
            }
            _ => {
                out.fill(0);
                for at in 0..columns {
                    let code = self.code(row, order.map_or(at, |order| order[at]));
                    out[at * bits / 8] |= code << (at * bits % 8);
                }
            }
        };
        match self.format.layout {
            CodeLayout::Rows(_) => {
                let scale = |row: usize, block: usize| self.scales[row * self.blocks + block];
                BlockMatrix::new(
                    shape,
                    &codes,
                    &scale,
                    CodeValues::Even(&|row, block| self.zero_point(row, block)),
                )
            }
            CodeLayout::Flat(codebook) => {
                let scale =
                    |row: usize, index: usize| self.scales[self.block_of(row, index * block)];
                BlockMatrix::new(shape, &codes, &scale, CodeValues::Codebook(codebook))
            }
        }
    }

    fn code(&self, row: usize, column: usize) -> u8 {
        match self.format.layout {
            CodeLayout::Rows(row_bytes) => self.unpack(&self.codes[row * row_bytes..], column),
            CodeLayout::Flat(_) => {
                self.unpack(self.codes, (row * self.format.shape.columns + column) ^ 1)
            }
        }
    }

    /// Counted over all rows.
    fn block_of(&self, row: usize, column: usize) -> usize {
        let BlockShape { columns, block, .. } = self.format.shape;
        match (self.format.layout, self.groups) {
            (CodeLayout::Flat(_), _) => (row * columns + column) / block,
            (_, Some(groups)) => row * self.blocks + groups[column] as usize,
            (_, None) => row * self.blocks + column / block,
        }
    }

    fn zero_point(&self, row: usize, block: usize) -> f32 {
        let bits = self.format.shape.bits;
        match self.zero_points {
            None => (1 << (bits - 1)) as f32,
            Some(given) if given.dtype() == DType::F32 => given.values()[row * self.blocks + block],
            Some(given) => {
                self.unpack(&given.values()[row * (self.blocks * bits).div_ceil(8)..], block).into()
            }
        }
    }

    fn unpack(&self, bytes: &[u8], index: usize) -> u8 {
        let bits = self.format.shape.bits;
        bytes[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits)
    }
}
