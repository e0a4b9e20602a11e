//! The layouts in which ONNX Runtime's operators hold a matrix of codes in blocks.
//!
//! The tensors are the codes, the scales, and then perhaps zero points and each column's block. Either of
//! those two is [absent](Operand::is_absent) if the file leaves it out.

use demitasse_kernels::{Order, Precision, QuantMatrix, Row, Scales, Scheme, Values};

use crate::error::{Result, bail, ensure};
use crate::limits::Memory;
use crate::ops::Operand;
use crate::ops::quant::{Unpacked, WeightFormat};
use crate::tensor::{DType, Shape, TensorView};

/// What an operator's attributes say of its weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockShape {
    pub rows: usize,
    pub columns: usize,
    pub bits: usize,
    pub block: usize,
}

/// That of `MatMulNBits`. Each row has its own blocks, all of them whole. A byte's first code is in its
/// lowest bits.
#[derive(Debug)]
pub(super) struct NBits(pub BlockShape);

/// That of `GatherBlockQuantized`: the same, but a row is the last axis of the codes, and ends with it.
#[derive(Debug)]
pub(super) struct BlockTable {
    pub bits: usize,
    pub block: usize,
}

/// That of `MatMulBnb4`: codes into a codebook, the first in a byte's high half. Blocks run on past a
/// row's end.
#[derive(Debug)]
pub(super) struct Bnb4(pub BlockShape, pub &'static [f32; 16]);

impl WeightFormat for NBits {
    fn shape(&self, tensors: &[Operand]) -> Result<Shape> {
        let BlockShape { rows, columns, bits, block } = self.0;
        self.0.check_rows(tensors, columns.div_ceil(block).saturating_mul(block / 8 * bits))?;
        Ok(Shape::from_slice(&[rows, columns]))
    }

    fn read(&self, memory: Memory, tensors: &[TensorView], order: Order) -> Result<Unpacked> {
        self.0.read_rows(memory, tensors, order)
    }
}

impl BlockTable {
    fn blocks(&self, codes: &[usize]) -> Result<(BlockShape, Shape)> {
        let [_, .., row_bytes] = *codes else {
            bail!(Value, "the table has shape {codes:?}, but must have at least two axes");
        };
        let (outer, columns) = (&codes[..codes.len() - 1], row_bytes.saturating_mul(8 / self.bits));
        let blocks = BlockShape {
            rows: outer.iter().product(),
            columns,
            bits: self.bits,
            block: self.block,
        };
        Ok((blocks, outer.iter().copied().chain([columns]).collect()))
    }
}

impl WeightFormat for BlockTable {
    fn shape(&self, tensors: &[Operand]) -> Result<Shape> {
        let (blocks, shape) = self.blocks(tensors[0].shape)?;
        blocks.check_rows(tensors, blocks.columns / (8 / self.bits)).map(|()| shape)
    }

    fn read(&self, memory: Memory, tensors: &[TensorView], order: Order) -> Result<Unpacked> {
        self.blocks(tensors[0].shape())?.0.read_rows(memory, tensors, order)
    }
}

impl WeightFormat for Bnb4 {
    fn shape(&self, tensors: &[Operand]) -> Result<Shape> {
        let (blocks, len) = (self.0, self.0.len()?);
        blocks.require(tensors[0], "the tensor of codes", DType::U8, len.div_ceil(2))?;
        blocks.require(
            tensors[1],
            "the tensor of scales",
            DType::F32,
            len.div_ceil(blocks.block),
        )?;
        Ok(Shape::from_slice(&[blocks.rows, blocks.columns]))
    }

    fn read(&self, memory: Memory, tensors: &[TensorView], order: Order) -> Result<Unpacked> {
        let (BlockShape { columns, block, .. }, codes, scales) =
            (self.0, tensors[0].as_bytes(), tensors[1].values::<f32>());
        // Both are powers of two, so each of these lies in one row and in one of the file's blocks.
        let part = block.min(1 << columns.trailing_zeros());
        let precision = Precision::of(scales.iter().copied());
        let scheme = Scheme {
            bits: 4,
            block: part,
            scales: Scales::Each(precision),
            values: Values::Codebook(self.1.into()),
        };
        let matrix = self.0.matrix(memory, scheme, order, |index, row| {
            let first = index * columns;
            (first..).zip(&mut row.codes).for_each(|(at, code)| *code = unpack(codes, 4, at ^ 1));
            (first..)
                .step_by(part)
                .zip(&mut row.scales)
                .for_each(|(at, scale)| *scale = scales[at / block]);
        })?;
        Ok(Unpacked { matrix, columns: None })
    }
}

impl BlockShape {
    fn len(self) -> Result<usize> {
        let Self { rows, columns, .. } = self;
        match rows.checked_mul(columns) {
            Some(len @ 1..) => Ok(len),
            _ => bail!(Value, "the weights are {rows} by {columns}, which is empty or too large"),
        }
    }

    fn require(self, tensor: Operand, name: &str, dtype: DType, needed: usize) -> Result<()> {
        let Self { rows, columns, bits, block } = self;
        tensor.require_dtype(name, &[dtype])?;
        ensure!(
            tensor.len() == needed,
            Value,
            "{name} has shape {:?}, but {rows} rows of {columns} {bits}-bit weights in blocks of {block} need {needed} elements",
            tensor.shape
        );
        Ok(())
    }

    /// Checks the tensors of rows that each have their own blocks.
    fn check_rows(self, tensors: &[Operand], row_bytes: usize) -> Result<()> {
        self.len()?;
        let Self { rows, columns, bits, block } = self;
        let (blocks, given) = (columns.div_ceil(block), |at: usize| {
            tensors.get(at).filter(|given| !given.is_absent())
        });
        self.require(tensors[0], "the tensor of codes", DType::U8, rows.saturating_mul(row_bytes))?;
        self.require(tensors[1], "the tensor of scales", DType::F32, rows * blocks)?;
        if let Some(&zero_points) = given(2) {
            let name = "the tensor of zero points";
            zero_points.require_dtype(name, &[DType::U8, DType::F32])?;
            let in_row =
                if zero_points.dtype == DType::U8 { (blocks * bits).div_ceil(8) } else { blocks };
            self.require(zero_points, name, zero_points.dtype, rows * in_row)?;
        }
        // Some writers pad it to whole blocks.
        let len =
            |groups: &Operand| if groups.len() == blocks * block { groups.len() } else { columns };
        given(3).map_or(Ok(()), |groups| self.require(*groups, "g_idx", DType::I32, len(groups)))
    }

    fn read_rows(self, memory: Memory, tensors: &[TensorView], order: Order) -> Result<Unpacked> {
        let Self { rows, columns, bits, .. } = self;
        let given = |at: usize| tensors.get(at).copied().filter(|tensor| !tensor.is_empty());
        let (codes, scales, blocks) =
            (tensors[0].as_bytes(), tensors[1].values::<f32>(), columns.div_ceil(self.block));
        let Arrangement { block, groups, sorted } =
            self.arrange(given(3).map(|groups| &groups.values()[..columns]))?;
        let floats = given(2).and_then(|zero_points| zero_points.as_slice::<f32>().ok());
        let zero_point = |row: usize, group: usize| match floats {
            Some(floats) => floats[row * blocks + group],
            None => {
                unpack(&tensors[2].as_bytes()[row * (blocks * bits).div_ceil(8)..], bits, group)
                    .into()
            }
        };
        let values = match (given(2), floats) {
            (None, _) => Values::Centered((1 << (bits - 1)) as f32),
            (_, Some(floats)) => Values::ZeroPoints(Precision::of(floats.iter().copied())),
            (_, None) => Values::ZeroPoints(if bits <= 4 { Precision::U4 } else { Precision::U8 }),
        };
        let scheme = Scheme {
            bits,
            block,
            scales: Scales::Each(Precision::of(scales.iter().copied())),
            values,
        };
        let matrix = self.matrix(memory, scheme, order, |index, row| {
            let codes = &codes[index * (codes.len() / rows)..];
            match (&sorted, bits) {
                (Some(sorted), _) => row
                    .codes
                    .iter_mut()
                    .zip(sorted)
                    .for_each(|(code, &at)| *code = unpack(codes, bits, at)),
                (None, 2) => unpack_all::<4>(codes, &mut row.codes),
                (None, 4) => unpack_all::<2>(codes, &mut row.codes),
                (None, _) => unpack_all::<1>(codes, &mut row.codes),
            }
            row.scales
                .iter_mut()
                .zip(&groups)
                .for_each(|(scale, group)| *scale = scales[index * blocks + group]);
            row.zero_points
                .iter_mut()
                .zip(&groups)
                .for_each(|(out, &group)| *out = zero_point(index, group));
        })?;
        Ok(Unpacked { matrix, columns: sorted })
    }

    /// Takes the file's block for each column, if it gives that.
    fn arrange(self, groups: Option<&[i32]>) -> Result<Arrangement> {
        let blocks = self.columns.div_ceil(self.block);
        let even =
            |sorted| Arrangement { block: self.block, groups: (0..blocks).collect(), sorted };
        let Some(groups) = groups else { return Ok(even(None)) };
        if let Some(at) =
            groups.iter().position(|&group| !(0..blocks as i64).contains(&group.into()))
        {
            bail!(Value, "g_idx[{at}] is {}, but a row has {blocks} blocks", groups[at]);
        }
        let mut sorted = Vec::from_iter(0..groups.len());
        sorted.sort_by_key(|&column| groups[column]);
        Ok(
            match sorted
                .iter()
                .enumerate()
                .all(|(at, &column)| groups[column] as usize == at / self.block)
            {
                true => even((!groups.is_sorted()).then_some(sorted)),
                false => Arrangement {
                    block: 1,
                    groups: groups.iter().map(|&group| group as usize).collect(),
                    sorted: None,
                },
            },
        )
    }

    fn matrix(
        self,
        memory: Memory,
        scheme: Scheme,
        order: Order,
        unpack: impl FnMut(usize, &mut Row),
    ) -> Result<QuantMatrix> {
        let shape = [self.rows, self.columns];
        memory.check(QuantMatrix::bytes_for(shape, &scheme, order), "packing the weights")?;
        Ok(QuantMatrix::new(shape, scheme, order, unpack))
    }
}

/// How a row's columns become blocks of equal length.
struct Arrangement {
    block: usize,
    /// The file's block that each of those is in.
    groups: Vec<usize>,
    /// The columns in their new order, if that is not their own.
    sorted: Option<Vec<usize>>,
}

fn unpack(bytes: &[u8], bits: usize, index: usize) -> u16 {
    (bytes[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits)).into()
}

/// For `N` codes to a byte.
fn unpack_all<const N: usize>(bytes: &[u8], codes: &mut [u16]) {
    let (whole, rest) = codes.as_chunks_mut::<N>();
    for (codes, &byte) in whole.iter_mut().zip(bytes) {
        *codes = std::array::from_fn(|at| unpack(&[byte], 8 / N, at));
    }
    (N * whole.len()..).zip(rest).for_each(|(at, code)| *code = unpack(bytes, 8 / N, at));
}
