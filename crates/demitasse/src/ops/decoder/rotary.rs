//! Rotary position embeddings: pairs of a head's channels turn by angles that grow with the position.

use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Which channels turn together.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pairs {
    Neighbours,
    /// One from each half of the channels that turn.
    Halves,
}

/// Cosines and sines, with a row of `pairs` for each position.
#[derive(Clone, Copy)]
pub(super) struct Angles<'a> {
    cos: &'a [f32],
    sin: &'a [f32],
    pairs: usize,
    pairing: Pairs,
}

impl<'a> Angles<'a> {
    /// Checks tables of some `rank`, for heads of `width` channels.
    pub(super) fn check([cos, sin]: [Operand; 2], rank: usize, width: usize) -> Result<()> {
        cos.require_dtype("the table of cosines", &[DType::F32])?;
        sin.require_dtype("the table of sines", &[DType::F32])?;
        ensure!(
            cos.shape == sin.shape
                && cos.rank() == rank
                && (1..=width / 2).contains(&cos.shape[rank - 1]),
            Value,
            "the cosines have shape {:?} and the sines {:?}, but both must have one shape of rank {rank}, which ends in at most half of a head's {width} channels",
            cos.shape,
            sin.shape
        );
        Ok(())
    }

    pub(super) fn new([cos, sin]: [TensorView<'a>; 2], pairing: Pairs) -> Self {
        Self {
            cos: cos.values(),
            sin: sin.values(),
            pairs: cos.shape()[cos.shape().len() - 1],
            pairing,
        }
    }

    /// The row for a position.
    pub(super) fn row(self, position: i64) -> Result<usize> {
        let rows = self.cos.len() / self.pairs;
        match usize::try_from(position) {
            Ok(row) if row < rows => Ok(row),
            _ => bail!(
                Value,
                "a token is at position {position}, but the rotary tables have {rows} positions"
            ),
        }
    }

    /// Turns the first `pairs` pairs of a head, or as many as the tables have.
    #[inline(always)]
    pub(super) fn rotate(self, row: usize, pairs: Option<usize>, head: &mut [f32]) {
        let pairs = pairs.unwrap_or(self.pairs);
        let angles =
            self.cos[row * self.pairs..][..pairs].iter().zip(&self.sin[row * self.pairs..]);
        let turn =
            |a: f32, b: f32, (cos, sin): (&f32, &f32)| (a * cos - b * sin, b * cos + a * sin);
        match self.pairing {
            Pairs::Neighbours => {
                for ([a, b], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
            Pairs::Halves => {
                let (first, second) = head.split_at_mut(pairs);
                for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
        }
    }
}

/// Inputs: `[batch, heads, tokens, width]` or `[batch, tokens, heads * width]`, cosines, sines and
/// positions. Those are `[batch, tokens]`, or a vector with the first token's. If they are
/// [absent](Operand::is_absent), the tables have a row for each token of each sequence.
#[derive(Debug)]
pub(crate) struct Rotary {
    pub pairing: Pairs,
    /// For an input of rank 3. By default, a head is as wide as the tables allow.
    pub heads: Option<usize>,
    /// How many of a head's channels turn, if not all.
    pub channels: Option<usize>,
    /// ONNX's own operator, unlike ONNX Runtime's, needs a position for each token, and tables with no
    /// pairs to spare.
    pub is_standard: bool,
}

impl Rotary {
    /// The batch, the tokens, the heads and their width.
    fn sizes(&self, x: &[usize], tables: &[usize]) -> Result<[usize; 4]> {
        let in_tables = tables.last().map_or(0, |pairs| pairs.saturating_mul(2));
        match (x, self.heads) {
            (&[batch, heads, tokens, width], _) => Ok([batch, tokens, heads, width]),
            (&[batch, tokens, all], Some(heads)) if all.is_multiple_of(heads) => {
                Ok([batch, tokens, heads, all / heads])
            }
            (&[batch, tokens, all], None) if in_tables > 0 && all.is_multiple_of(in_tables) => {
                Ok([batch, tokens, all / in_tables, in_tables])
            }
            _ => bail!(
                Value,
                "the input has shape {x:?}, but must have rank 4, or rank 3 and whole heads"
            ),
        }
    }
}

impl Operator for Rotary {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, cos, sin, positions] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        let [batch, tokens, _, width] = self.sizes(x.shape, cos.shape)?;
        Angles::check([cos, sin], if positions.is_absent() { 3 } else { 2 }, width)?;
        let (channels, pairs) = (self.channels.unwrap_or(width), cos.shape[cos.rank() - 1]);
        ensure!(
            channels.is_multiple_of(2) && channels <= 2 * pairs,
            Value,
            "{channels} channels turn, but that must be even, and the tables have {pairs} pairs"
        );
        ensure!(
            !self.is_standard || channels == 2 * pairs,
            Value,
            "the tables have {pairs} pairs, but must have {}, since {channels} channels turn",
            channels / 2
        );
        let (name, shape) = match positions.is_absent() {
            true => ("the tables", &cos.shape[..2]),
            false => positions
                .require_dtype("the tensor of positions", &[DType::I64])
                .map(|()| ("the positions", positions.shape))?,
        };
        ensure!(
            (matches!(*shape, [] | [1]) && !self.is_standard)
                || matches!(*shape, [own, len] if len == tokens && (own == batch || own == 1)),
            Value,
            "{name} are for {shape:?} tokens, but the input has {batch} sequences of {tokens}"
        );
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [x, cos, sin, positions] = exactly(inputs)?;
        let [_, tokens, heads, width] = self.sizes(x.shape(), cos.shape())?;
        let angles = Angles::new([cos, sin], self.pairing);
        let rows: Vec<usize> = match *positions.shape() {
            _ if x.is_empty() => return Ok(()),
            [0] => (0..cos.shape()[0] * tokens).collect(),
            [] | [1] => (0..tokens as i64)
                .map(|token| angles.row(positions.values::<i64>()[0].saturating_add(token)))
                .collect::<Result<_>>()?,
            _ => positions
                .values()
                .iter()
                .map(|&position| angles.row(position))
                .collect::<Result<_>>()?,
        };
        let token = |head: usize| match x.shape().len() {
            4 => head / (heads * tokens) * tokens + head % tokens,
            _ => head / heads,
        };
        let pairs = self.channels.unwrap_or(width) / 2;
        cx.sized_for(x.len()).for_each_share(outputs[0].values(), width, |first, out| {
            out.copy_from_slice(&x.values()[first * width..][..out.len()]);
            for (head, out) in (first..).zip(out.chunks_mut(width)) {
                angles.rotate(rows[token(head) % rows.len()], Some(pairs), out);
            }
        });
        Ok(())
    }
}
