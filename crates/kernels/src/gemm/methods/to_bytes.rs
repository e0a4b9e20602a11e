//! Decoding a [`QuantMatrix`] to bytes, sixteen columns of one strip at a time.

use crate::gemm::byte_values::ByteValues;
use crate::quant::strip::{Block, prefetch_after, quad};
use crate::quant::{QUADS, QuantMatrix, UNIT};
use crate::simd::{Target, Vector};

/// The quads in half a unit. Every step is made of such halves.
pub(super) const HALF: usize = QUADS / 2;

/// How a kernel wants the weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct ByteReader<T> {
    pub target: T,
    pub values: ByteValues,
    /// The columns in a step.
    pub span: usize,
    /// Whether the bytes will be read as signed.
    pub is_signed: bool,
}

impl<T: Target> ByteReader<T> {
    /// Calls `visit` with the bytes of each half unit, and if that ends a step, with the step's scales and
    /// shifts. A shift is an offset, or else a zero point with its sign changed.
    #[inline(always)]
    pub(super) fn for_each_half<const BITS: usize>(
        self,
        matrix: &QuantMatrix,
        strip: usize,
        mut visit: impl FnMut([T::Vector; HALF], Option<Block<T::Vector>>),
    ) {
        let Self { target, values, span, is_signed } = self;
        let flip = if is_signed && values.largest > i8::MAX as u8 { 0x80 } else { 0 };
        let table = target.splat_block(&values.table.unwrap_or_default().map(|byte| byte ^ flip));
        let (unit, shift) =
            (target.splat(values.unit), target.splat(f32::from(flip) - values.zero_point));
        let (strip, [_, columns]) = (matrix.strip(strip), matrix.shape());
        let [block_len, columns] =
            [matrix.scheme().block, columns].map(|len| len.next_multiple_of(span));
        let (mut column, mut step_end, mut block_end, mut blocks) = (0, span, 0, 0);
        let mut block = Block { scales: target.zero(), shifts: target.zero() };
        for lines in strip.codes.as_chunks::<BITS>().0 {
            prefetch_after(lines);
            // A loop would not be unrolled.
            macro_rules! halves {
                ($($first:literal)*) => {$(
                    if column == block_end {
                        // The last unit may be half padding.
                        if column >= columns {
                            return;
                        }
                        block = strip.block(target, blocks);
                        if values.unit != 1.0 {
                            block.scales = block.scales.mul_f32(unit);
                        }
                        if !values.has_offsets {
                            block.shifts = shift.sub_f32(block.shifts);
                        }
                        (block_end, blocks) = (columns.min(block_end + block_len), blocks + 1);
                    }
                    let mut quads = [target.zero(); HALF];
                    for (index, bytes) in quads.iter_mut().enumerate() {
                        *bytes = quad(target, lines, $first + index);
                        if BITS == 8 && is_signed {
                            *bytes = bytes.add_i8(target.splat([flip; 4]));
                        }
                    }
                    if BITS <= 4 && values.table.is_some() {
                        for bytes in &mut quads {
                            *bytes = table.shuffle(*bytes);
                        }
                    }
                    column += UNIT / 2;
                    if column == step_end {
                        step_end += span;
                        visit(quads, Some(block));
                    } else {
                        visit(quads, None);
                    }
                )*};
            }
            halves!(0 4);
        }
    }
}
