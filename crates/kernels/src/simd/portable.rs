//! [`Vector`], for the instruction sets that `fearless_simd` has.

use bytemuck::Pod;
use fearless_simd::{
    f32x16, i8x64, i16x32, i32x16, prelude::*, u8x16, u8x64, u16x8, u16x32, u32x4, u32x16,
};

use super::vector::{LANES, Line, Vector, entries_one_by_one, half_to_f32};

/// One of `fearless_simd`'s instruction sets. It overrides the steps that it can do better.
pub(crate) trait Backend: Simd {
    /// As in [`Vector`].
    const CYCLES: f32;
    const REGISTERS: usize;
    const DOT_I8_OPS: f32 = 4.0;
    const UNROLLS: bool = false;
    const HAS_SHUFFLE: bool = true;
    /// Whether `max` and `min` of floats pass on a NaN in their second operand.
    const EXTREMES_KEEP_NAN: bool = true;

    /// # Safety
    ///
    /// The CPU must have this instruction set.
    unsafe fn assume() -> Self;

    /// Adds `terms`, which are integers, to an accumulator.
    #[inline(always)]
    fn accumulate<V: SimdInt<Self, ByteVector = u8x64<Self>>>(
        sums: u8x64<Self>,
        terms: V,
    ) -> u8x64<Self> {
        (V::from_bytes(sums) + terms).to_bytes()
    }

    /// As [`Vector::accumulate_f32`].
    #[inline(always)]
    fn accumulate_product(sums: f32x16<Self>, a: f32x16<Self>, b: f32x16<Self>) -> f32x16<Self> {
        a.mul_add(b, sums)
    }

    /// As [`Vector::pinned`].
    #[inline(always)]
    fn pinned(vector: u8x64<Self>) -> u8x64<Self> {
        vector
    }

    /// As [`Vector::load_widened`].
    #[inline(always)]
    fn load_widened(self, bytes: &[u8; LANES]) -> i32x16<Self> {
        i32x16::load_array(self, bytes.map(i32::from))
    }

    /// As [`Vector::load_signed`].
    #[inline(always)]
    fn load_signed(self, bytes: &[u8; LANES]) -> i32x16<Self> {
        i32x16::load_array(self, bytes.map(|byte| i32::from(byte as i8)))
    }

    /// As [`Vector::load_halves`].
    #[inline(always)]
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> f32x16<Self> {
        widen_halves(self, bytes)
    }

    /// As [`Vector::entries`].
    #[inline(always)]
    fn entries(self, entries: &[f32; 256], quad: &Line) -> [[f32; LANES]; 4] {
        entries_one_by_one(entries, quad)
    }

    /// As [`Vector::shuffle`].
    #[inline(always)]
    fn shuffle(table: u8x64<Self>, indices: u8x64<Self>) -> u8x64<Self> {
        table.swizzle_dyn_within_blocks(indices)
    }

    /// As [`Vector::times_sign_i8`].
    #[inline(always)]
    #[cfg_attr(target_arch = "aarch64", allow(dead_code))]
    fn times_sign(bytes: i8x64<Self>, signs: i8x64<Self>) -> i8x64<Self> {
        let zeros = i8x64::splat(bytes.simd, 0);
        signs.simd_lt(zeros).select(zeros - bytes, bytes)
    }

    /// Multiplies unsigned bytes by signed ones, and adds neighbours.
    #[inline(always)]
    fn dot_i8(unsigned: u8x64<Self>, signed: u8x64<Self>) -> i16x32<Self> {
        let (unsigned, signed): (u16x32<Self>, i16x32<Self>) =
            (unsigned.bitcast(), signed.bitcast());
        (unsigned & 0xff).cast_signed() * (signed << 8 >> 8)
            + (unsigned >> 8).cast_signed() * (signed >> 8)
    }

    /// Multiplies 16-bit lanes and adds neighbours, in an inner loop.
    #[inline(always)]
    fn dot_i16(a: u8x64<Self>, b: u8x64<Self>) -> i32x16<Self> {
        a.bitcast::<i16x32<Self>>().pairwise_dot_product(b.bitcast::<i16x32<Self>>())
    }

    /// As [`Vector::lookup_32`].
    #[inline(always)]
    fn lookup_32(table: u8x64<Self>, indices: u8x64<Self>) -> u8x64<Self> {
        let first_bytes = (indices.bitcast::<u32x16<Self>>() & 15) * 0x0404_0404;
        table.swizzle_dyn((first_bytes + 0x0302_0100).bitcast::<u8x64<Self>>())
    }

    /// As [`Vector::zip`].
    #[inline(always)]
    fn zip<const BYTES: usize>(a: u8x64<Self>, b: u8x64<Self>) -> [u8x64<Self>; 2] {
        let blocks = |vector: u8x64<Self>| bytemuck::cast::<_, [[u8; 16]; 4]>(vector.to_array());
        let (simd, mut out) = (a.simd, [[[0; 16]; 4]; 2]);
        for (index, (a, b)) in blocks(a).into_iter().zip(blocks(b)).enumerate() {
            let (a, b) = (u8x16::load_array(simd, a), u8x16::load_array(simd, b));
            macro_rules! zip {
                ($lanes:ident) => {{
                    let (low, high) =
                        a.bitcast::<$lanes<Self>>().interleave(b.bitcast::<$lanes<Self>>());
                    (low.to_bytes().to_array(), high.to_bytes().to_array())
                }};
            }
            (out[0][index], out[1][index]) = match BYTES {
                1 => zip!(u8x16),
                2 => zip!(u16x8),
                _ => zip!(u32x4),
            };
        }
        [
            u8x64::load_array(simd, bytemuck::cast(out[0])),
            u8x64::load_array(simd, bytemuck::cast(out[1])),
        ]
    }

    /// As [`Vector::join_i16`].
    #[inline(always)]
    fn join_i16(low: u32x16<Self>, high: u32x16<Self>) -> u32x16<Self> {
        low & 0xffff | high << 16
    }

    /// Half of [`Vector::narrow`].
    #[inline(always)]
    fn narrow(low: i32x16<Self>, high: i32x16<Self>) -> fearless_simd::u8x32<Self> {
        let words = low.saturating_narrow(high).max(i16x32::splat(low.simd, 0));
        let (low, high) = words.cast_unsigned().split();
        low.saturating_narrow(high)
    }
}

/// A newtype, so that the methods of [`Vector`] do not clash with those of `fearless_simd`.
#[derive(Clone, Copy)]
pub(crate) struct Portable<S: Simd>(pub u8x64<S>);

/// Implements methods of two vectors, whose lanes are of one type.
macro_rules! binary {
    ($($name:ident($a:ident, $b:ident: $lanes:ident) = $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            let ($a, $b): ($lanes<S>, $lanes<S>) = (self.0.bitcast(), other.0.bitcast());
            Self($result.bitcast())
        }
    )*};
}

impl<S: Backend> Vector for Portable<S> {
    const CYCLES: f32 = S::CYCLES;
    const REGISTERS: usize = S::REGISTERS;
    const DOT_I8_OPS: f32 = S::DOT_I8_OPS;
    const UNROLLS: bool = S::UNROLLS;
    const HAS_SHUFFLE: bool = S::HAS_SHUFFLE;

    #[inline(always)]
    unsafe fn load(bytes: &[u8; 64]) -> Self {
        // SAFETY: the caller knows that the CPU has the instruction set.
        Self(u8x64::load_array_ref(unsafe { S::assume() }, bytes))
    }

    #[inline(always)]
    unsafe fn load_widened(bytes: &[u8; LANES]) -> Self {
        // SAFETY: as in `load`.
        Self(Backend::load_widened(unsafe { S::assume() }, bytes).bitcast())
    }

    #[inline(always)]
    unsafe fn load_signed(bytes: &[u8; LANES]) -> Self {
        // SAFETY: as in `load`.
        Self(Backend::load_signed(unsafe { S::assume() }, bytes).bitcast())
    }

    #[inline(always)]
    unsafe fn load_halves(bytes: &[u8; 2 * LANES]) -> Self {
        // SAFETY: as in `load`.
        Self(Backend::load_halves(unsafe { S::assume() }, bytes).bitcast())
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        // SAFETY: as in `load`.
        Self(u32x16::splat(unsafe { S::assume() }, word).bitcast())
    }

    #[inline(always)]
    unsafe fn splat_block(block: &[u8; 16]) -> Self {
        // SAFETY: as in `load`.
        Self(u8x64::block_splat(u8x16::load_array_ref(unsafe { S::assume() }, block)))
    }

    #[inline(always)]
    unsafe fn entries(entries: &[f32; 256], quad: &Line) -> [[f32; LANES]; 4] {
        // SAFETY: as in `load`.
        Backend::entries(unsafe { S::assume() }, entries, quad)
    }

    #[inline(always)]
    fn cast<T: Pod>(self) -> T {
        bytemuck::cast(self.0.to_array())
    }

    binary! {
        and(a, b: u8x64) = a & b;
        or(a, b: u8x64) = a | b;
        times_sign_i8(a, b: i8x64) = S::times_sign(a, b);
        add_i8(a, b: u8x64) = a + b;
        min_u8(a, b: u8x64) = a.min(b);
        max_u8(a, b: u8x64) = a.max(b);
        add_i16(a, b: i16x32) = a + b;
        sub_i16(a, b: i16x32) = a - b;
        mul_i16(a, b: i16x32) = a * b;
        add_i32(a, b: i32x16) = a + b;
        mul_i32(a, b: i32x16) = a * b;
        max_i32(a, b: i32x16) = a.max(b);
        join_i16(a, b: u32x16) = S::join_i16(a, b);
        shuffle(a, b: u8x64) = S::shuffle(a, b);
        lookup_32(a, b: u8x64) = S::lookup_32(a, b);
        dot_i8(a, b: u8x64) = S::dot_i8(a, b);
        dot_i16(a, b: i16x32) = a.pairwise_dot_product(b);
        accumulate_i8(a, b: u8x64) = S::accumulate(a, b);
        accumulate_i16(a, b: i16x32) = S::accumulate(a.to_bytes(), b);
        add_f32(a, b: f32x16) = a + b;
        sub_f32(a, b: f32x16) = a - b;
        mul_f32(a, b: f32x16) = a * b;
        at_least_f32(a, b: f32x16) = keeping_nan(a, b.max(a));
        at_most_f32(a, b: f32x16) = keeping_nan(a, b.min(a));
    }

    #[inline(always)]
    fn shl_i16(self, bits: u32) -> Self {
        Self((self.0.bitcast::<i16x32<S>>() << bits).bitcast())
    }

    #[inline(always)]
    fn shr_i16(self, bits: u32) -> Self {
        Self((self.0.bitcast::<i16x32<S>>() >> bits).bitcast())
    }

    #[inline(always)]
    fn shr_u16(self, bits: u32) -> Self {
        Self((self.0.bitcast::<u16x32<S>>() >> bits).bitcast())
    }

    #[inline(always)]
    fn shl_i32(self, bits: u32) -> Self {
        Self((self.0.bitcast::<u32x16<S>>() << bits).bitcast())
    }

    #[inline(always)]
    fn shr_u32(self, bits: u32) -> Self {
        Self((self.0.bitcast::<u32x16<S>>() >> bits).bitcast())
    }

    #[inline(always)]
    fn select_by_top_bit(self, set: Self, clear: Self) -> Self {
        let is_set = self.0.bitcast::<i8x64<S>>().simd_lt(i8x64::splat(self.0.simd, 0));
        Self(is_set.select(set.0, clear.0))
    }

    #[inline(always)]
    fn sum_u8(self) -> u32 {
        self.0.to_array().iter().map(|&byte| u32::from(byte)).sum()
    }

    #[inline(always)]
    fn widen_i16(self) -> [Self; 2] {
        let (low, high) = self.0.bitcast::<i16x32<S>>().widen();
        [Self(low.bitcast()), Self(high.bitcast())]
    }

    #[inline(always)]
    fn zip<const BYTES: usize>(self, other: Self) -> [Self; 2] {
        let [low, high] = S::zip::<BYTES>(self.0, other.0);
        [Self(low), Self(high)]
    }

    #[inline(always)]
    fn narrow([a, b, c, d]: [Self; 4]) -> Self {
        let low = S::narrow(a.0.bitcast(), b.0.bitcast());
        Self(low.combine(S::narrow(c.0.bitcast(), d.0.bitcast())))
    }

    #[inline(always)]
    fn accumulate_dot_i8(self, unsigned: Self, signed: Self) -> Self {
        Self(S::accumulate(self.0, S::dot_i8(unsigned.0, signed.0)))
    }

    #[inline(always)]
    fn accumulate_dot_i16(self, a: Self, b: Self) -> Self {
        Self(S::accumulate(self.0, S::dot_i16(a.0, b.0)))
    }

    #[inline(always)]
    fn mul_add_f32(self, factor: Self, term: Self) -> Self {
        Self(self.floats().mul_add(factor.floats(), term.floats()).bitcast())
    }

    #[inline(always)]
    fn accumulate_f32(self, a: Self, b: Self) -> Self {
        Self(S::accumulate_product(self.floats(), a.floats(), b.floats()).bitcast())
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        Self(S::pinned(self.0))
    }

    #[inline(always)]
    fn i32_to_f32(self) -> Self {
        Self(self.0.bitcast::<i32x16<S>>().to_float::<f32x16<S>>().bitcast())
    }

    #[inline(always)]
    fn f32_to_i32(self) -> Self {
        Self(self.floats().to_int::<i32x16<S>>().bitcast())
    }

    #[inline(always)]
    fn count_if_reached(self, values: Self, thresholds: Self) -> Self {
        let minus_ones: i32x16<S> = values.floats().simd_ge(thresholds.floats()).to_vector();
        Self((self.0.bitcast::<i32x16<S>>() - minus_ones).bitcast())
    }

    #[inline(always)]
    fn all_below_f32(self, bounds: Self) -> bool {
        self.floats().simd_lt(bounds.floats()).all_true()
    }
}

impl<S: Simd> Portable<S> {
    /// As [`Dot::zip_rows`](super::vector::Dot::zip_rows).
    #[inline(always)]
    pub(super) fn zip_rows(simd: S, [a, b, c]: [&[u8; LANES]; 3]) -> Self {
        let (ab_low, ab_high) =
            u8x16::load_array_ref(simd, a).interleave(u8x16::load_array_ref(simd, b));
        let (c_low, c_high) = u8x16::load_array_ref(simd, c).interleave(u8x16::splat(simd, 0));
        let (first, second) = ab_low.bitcast::<u16x8<S>>().interleave(c_low.bitcast::<u16x8<S>>());
        let (third, fourth) =
            ab_high.bitcast::<u16x8<S>>().interleave(c_high.bitcast::<u16x8<S>>());
        Self(first.combine(second).combine(third.combine(fourth)).bitcast())
    }

    #[inline(always)]
    fn floats(self) -> f32x16<S> {
        self.0.bitcast()
    }
}

#[inline(always)]
fn keeping_nan<S: Backend>(values: f32x16<S>, bounded: f32x16<S>) -> f32x16<S> {
    if S::EXTREMES_KEEP_NAN { bounded } else { values.simd_ne(values).select(values, bounded) }
}

/// Float16 values as float32, with no instruction for that.
#[inline(always)]
pub(super) fn widen_halves<S: Simd>(simd: S, bytes: &[u8; 2 * LANES]) -> f32x16<S> {
    let mut lanes = [0.0; LANES];
    for (lane, &half) in lanes.iter_mut().zip(bytes.as_chunks().0) {
        *lane = half_to_f32(u16::from_ne_bytes(half));
    }
    f32x16::load_array(simd, lanes)
}
