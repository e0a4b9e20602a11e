//! What a kernel may ask of a CPU.
//!
//! Every vector has 64 bytes: one register of AVX-512, two of AVX2, or four of NEON. `fearless_simd`
//! supplies most of them, but its AVX-512 starts at Ice Lake and it has no dot products. So kernels
//! are written against these traits instead.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable};

use crate::cpu::{Features, Isa};

/// The 32-bit lanes of a vector.
pub(crate) const LANES: usize = 16;

/// A vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u8; 64]);

/// Proof that the CPU has some features, and the way to run code that is compiled for them.
///
/// # Safety
///
/// A value may exist only if the CPU has all that the target's vectors and other methods need.
pub(crate) unsafe trait Target: Copy + Debug + Send + Sync + 'static {
    type Vector: Vector;
    const NAME: &str;

    fn new(isa: Isa) -> Option<Self>;

    /// Runs `body`, compiled for this target. It and all that it calls must be `#[inline(always)]`.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// Takes any value of 64 bytes.
    #[inline(always)]
    fn load<T: Pod>(self, value: &T) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::load(bytemuck::cast_ref(value)) }
    }

    #[inline(always)]
    fn load_each<T: Pod, const N: usize>(self, values: &[T; N]) -> [Self::Vector; N] {
        let mut vectors = [self.zero(); N];
        for (vector, value) in vectors.iter_mut().zip(values) {
            *vector = self.load(value);
        }
        vectors
    }

    /// Puts each byte in a 32-bit lane.
    #[inline(always)]
    fn load_widened(self, bytes: &[u8; LANES]) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::load_widened(bytes) }
    }

    /// The same for signed bytes.
    #[inline(always)]
    fn load_signed(self, bytes: &[u8; LANES]) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::load_signed(bytes) }
    }

    /// Float16 values, as float32.
    #[inline(always)]
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::load_halves(bytes) }
    }

    /// For each of the four bytes of a `quad`'s lanes, the entries that those bytes name.
    #[inline(always)]
    fn load_entries(self, entries: &[f32; 256], quad: &Line) -> [Self::Vector; 4] {
        // SAFETY: `self` exists.
        self.load_each(&unsafe { Self::Vector::entries(entries, quad) })
    }

    /// Repeats any value of four bytes.
    #[inline(always)]
    fn splat<T: Pod>(self, value: T) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::splat(bytemuck::cast(value)) }
    }

    #[inline(always)]
    fn splat_block(self, block: &[u8; 16]) -> Self::Vector {
        // SAFETY: `self` exists.
        unsafe { Vector::splat_block(block) }
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0)
    }
}

/// Defines a [`Target`] that needs some [`Features`], which the compiler knows by the names in `enable`.
macro_rules! target {
    ($(#[$doc:meta])* $target:ident, $name:literal, $vector:ty, $features:expr, [$($enable:literal),*]) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $target(());

        // SAFETY: only `new` makes one, and an `Isa` has no feature that the CPU lacks.
        unsafe impl $crate::simd::vector::Target for $target {
            type Vector = $vector;
            const NAME: &str = $name;

            fn new(isa: $crate::cpu::Isa) -> Option<Self> {
                $crate::simd::vector::allows(isa, &$features).then_some(Self(()))
            }

            #[inline(always)]
            fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
                #[inline(never)]
                $(#[target_feature(enable = $enable)])*
                unsafe fn call<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `self` proves that the CPU has those features.
                unsafe { call(body) }
            }
        }
    };
}
pub(super) use target;

pub(super) fn allows(isa: Isa, needed: &[Features]) -> bool {
    needed.iter().all(|&features| isa.has(features))
}

/// 64 bytes, which each method reads as the lanes that its name says. Integers wrap.
///
/// Holding one proves that the CPU has its instructions, so only the constructors are unsafe:
/// their caller must know that. [`Target`] has safe ones.
pub(crate) trait Vector: Copy {
    /// Roughly how long one simple operation takes, when many are in flight.
    const CYCLES: f32;
    /// How many fit in the registers.
    const REGISTERS: usize;
    /// The operations in [`Self::accumulate_dot_i8`].
    const DOT_I8_OPS: f32 = 2.0;
    /// Whether the CPU has an instruction for [`Self::shuffle`].
    const HAS_SHUFFLE: bool = true;
    /// Whether [`Self::lookup_16`] and [`Self::lookup_32`] are one instruction each.
    const HAS_WIDE_LOOKUPS: bool = false;
    /// Whether inner loops must take four steps in a turn to keep the arithmetic units busy.
    const UNROLLS: bool = false;
    /// How many bytes ahead a stream from memory is asked for. Without AVX-512 that is short: each
    /// prefetch from memory holds one of the CPU's few buffers, and its hardware prefetcher reaches further.
    const STREAM_AHEAD: usize = if Self::REGISTERS >= 32 { 2048 } else { 512 };

    unsafe fn load(bytes: &[u8; 64]) -> Self;
    unsafe fn load_widened(bytes: &[u8; LANES]) -> Self;
    unsafe fn load_signed(bytes: &[u8; LANES]) -> Self;
    unsafe fn load_halves(bytes: &[u8; 2 * LANES]) -> Self;
    unsafe fn splat(word: u32) -> Self;
    unsafe fn splat_block(block: &[u8; 16]) -> Self;
    #[inline(always)]
    unsafe fn entries(entries: &[f32; 256], quad: &Line) -> [[f32; LANES]; 4] {
        entries_one_by_one(entries, quad)
    }

    /// Gives any value of 64 bytes.
    fn cast<T: Pod>(self) -> T;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add_i8(self, other: Self) -> Self;
    /// Negates the bytes where those of `signs` are negative. Where they are 0, a byte may become 0.
    #[cfg_attr(target_arch = "aarch64", allow(dead_code))]
    fn times_sign_i8(self, signs: Self) -> Self;
    fn min_u8(self, other: Self) -> Self;
    fn max_u8(self, other: Self) -> Self;
    fn add_i16(self, other: Self) -> Self;
    fn sub_i16(self, other: Self) -> Self;
    fn mul_i16(self, other: Self) -> Self;
    fn shl_i16(self, bits: u32) -> Self;
    fn shr_i16(self, bits: u32) -> Self;
    fn shr_u16(self, bits: u32) -> Self;
    fn add_i32(self, other: Self) -> Self;
    fn mul_i32(self, other: Self) -> Self;
    fn max_i32(self, other: Self) -> Self;
    fn shl_i32(self, bits: u32) -> Self;
    fn shr_u32(self, bits: u32) -> Self;

    /// Looks each of `indices`, which are below 16, up in its own 16 bytes of `self`.
    fn shuffle(self, indices: Self) -> Self;
    /// The 16-bit lanes of two vectors that the low six bits of each lane of `indices` name.
    fn lookup_16(_table: [Self; 2], _indices: Self) -> Self {
        unreachable!("this is only for vectors that have wide lookups")
    }
    /// The 32-bit lanes of `self` that the low four bits of each lane of `indices` name.
    fn lookup_32(self, indices: Self) -> Self;
    /// The bytes of `set` where those of `self` have their top bit set, and elsewhere those of `clear`.
    fn select_by_top_bit(self, set: Self, clear: Self) -> Self;
    /// The sum of the bytes.
    fn sum_u8(self) -> u32;
    /// The sum of the two products in each 16-bit lane, which must fit. `self` is unsigned.
    fn dot_i8(self, signed: Self) -> Self;
    /// The sum of the two 16-bit products in each 32-bit lane.
    fn dot_i16(self, other: Self) -> Self;
    /// The first half of the 16-bit lanes and the second, as 32-bit lanes.
    fn widen_i16(self) -> [Self; 2];
    /// Within each 16 bytes, lanes of `BYTES` from `self` and `other` in turn: the first half, and the second.
    fn zip<const BYTES: usize>(self, other: Self) -> [Self; 2];
    /// The low half of each 32-bit lane, and above it that of `other`'s.
    fn join_i16(self, other: Self) -> Self;
    /// 32-bit lanes as unsigned bytes, with saturation.
    fn narrow(vectors: [Self; 4]) -> Self;

    /// [`Self::narrow`] for one vector, whose lanes all fit.
    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        Self::narrow([self; 4]).cast::<[[u8; LANES]; 4]>()[0]
    }

    /// [`Self::add_i8`], for an accumulator in an inner loop.
    fn accumulate_i8(self, terms: Self) -> Self;
    /// [`Self::add_i16`], likewise.
    fn accumulate_i16(self, terms: Self) -> Self;
    /// Adds to each 16-bit lane its two products of bytes, whose sum must fit.
    fn accumulate_dot_i8(self, unsigned: Self, signed: Self) -> Self;
    /// Adds [`Self::dot_i16`] of `a` and `b`.
    fn accumulate_dot_i16(self, a: Self, b: Self) -> Self;

    fn add_f32(self, other: Self) -> Self;
    fn sub_f32(self, other: Self) -> Self;
    fn mul_f32(self, other: Self) -> Self;
    /// `self * factor + term`, rounded once where the CPU can, and otherwise twice.
    fn mul_add_f32(self, factor: Self, term: Self) -> Self;
    /// Adds `a * b` as [`Self::mul_add_f32`] does, for an accumulator in a loop that uses every register.
    #[inline(always)]
    fn accumulate_f32(self, a: Self, b: Self) -> Self {
        a.mul_add_f32(b, self)
    }
    /// Passes on a NaN in `self`.
    fn at_least_f32(self, bound: Self) -> Self;
    /// Passes on a NaN in `self`.
    fn at_most_f32(self, bound: Self) -> Self;
    fn i32_to_f32(self) -> Self;
    /// Rounds toward zero. The result must fit.
    fn f32_to_i32(self) -> Self;
    /// Adds one to the 32-bit lanes where the float in `values` is at least its threshold.
    fn count_if_reached(self, values: Self, thresholds: Self) -> Self;
    /// Whether every float is less than its bound. NaN is not.
    fn all_below_f32(self, bounds: Self) -> bool;

    #[inline(always)]
    fn all_finite_f32(self) -> bool {
        // SAFETY: `self` exists.
        self.abs_f32().all_below_f32(unsafe { Self::splat(f32::INFINITY.to_bits()) })
    }

    /// The same vector, computed by this point. In a long step the compiler would otherwise regroup the
    /// sums, and spill what it has loaded for them.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Combines the floats by halves.
    #[inline(always)]
    fn fold_f32(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let [a, b, c, d]: [[f32; 4]; 4] = self.cast();
        let [a, b, c, d] = std::array::from_fn(|lane| {
            combine(combine(a[lane], c[lane]), combine(b[lane], d[lane]))
        });
        combine(combine(a, c), combine(b, d))
    }

    #[inline(always)]
    fn abs_f32(self) -> Self {
        // SAFETY: `self` exists.
        self.and(unsafe { Self::splat(u32::MAX >> 1) })
    }
}

/// A target that multiplies four pairs of bytes and adds them to a 32-bit lane, in one instruction.
pub(crate) trait Dot: Target {
    /// Whether the inputs are signed. The weights always are.
    const IS_SIGNED: bool;
    /// What the instruction costs, in simple operations.
    const OPS: f32 = 1.0;

    /// Adds to each lane the products of its four inputs with its four weights.
    fn dot(self, sums: Self::Vector, inputs: Self::Vector, weights: Self::Vector) -> Self::Vector;

    /// [`Target::zero`] for a loop that is bound by its products, made without taking an arithmetic unit.
    #[inline(always)]
    fn zero_sums(self) -> Self::Vector {
        self.zero()
    }

    /// [`Self::dot`] with the same `inputs` in every lane.
    #[inline(always)]
    fn dot_splat(self, sums: Self::Vector, inputs: [u8; 4], weights: Self::Vector) -> Self::Vector {
        self.dot(sums, self.splat(inputs), weights)
    }

    /// [`Self::dot_splat`] with the quad `at` of four, which some CPUs keep in one register.
    #[inline(always)]
    fn dot_quad(
        self,
        sums: Self::Vector,
        (quads, at): (&[[u8; 4]; 4], usize),
        weights: Self::Vector,
    ) -> Self::Vector {
        self.dot_splat(sums, quads[at], weights)
    }

    /// Gives each lane its byte of each of three rows, and then a zero.
    fn zip_rows(self, rows: [&[u8; LANES]; 3]) -> Self::Vector;
}

/// A target that multiplies signed bytes into 16-bit lanes, but has no instruction that adds the neighbours too.
#[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
pub(crate) trait LongProduct: Target {
    /// Adds the products of two quads of inputs with their weights to any `sums`. Any two products must
    /// fit 16 bits, or with `IS_NARROW` any four.
    fn dot_two<const IS_NARROW: bool>(
        self,
        sums: Option<Self::Vector>,
        quads: [([u8; 4], Self::Vector); 2],
    ) -> Self::Vector;
}

/// A target that multiplies a 2×8 matrix of unsigned bytes by an 8×2 matrix of signed ones.
#[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
pub(crate) trait MatrixDot: Target {
    /// `weights` has eight for each of eight filters. Each four lanes of `sums` have two filters'
    /// sums for the first of the `inputs`, and then for the second.
    fn dot_2x8(
        self,
        sums: Self::Vector,
        inputs: [&[u8; 8]; 2],
        weights: Self::Vector,
    ) -> Self::Vector;

    /// Turns the sums of eight filters and of the next eight into those of each row.
    fn split_rows(self, sums: [Self::Vector; 2]) -> [Self::Vector; 2];
}

/// A target that looks bytes or words up in a table that fills a vector.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) trait Permute: Target {
    /// Only the low six bits of an index count.
    fn permute(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;

    /// The same in 16-bit lanes, where the low five bits count.
    fn permute_words(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
}

/// A target that counts the bits of a vector.
pub(crate) trait Popcount: Target {
    /// The most that can be added to the count of each byte's bits, before [`Self::totals`].
    const CAPACITY: usize;

    /// Adds the number of bits that are set in each 32-bit lane, times `1 << plane`.
    fn count(self, counts: Self::Vector, bits: Self::Vector, plane: usize) -> Self::Vector;

    /// The bits of `ones` where `mask` has a one, and elsewhere those of `zeros`.
    fn select(self, mask: Self::Vector, ones: Self::Vector, zeros: Self::Vector) -> Self::Vector;

    /// The counts as 32-bit lanes.
    fn totals(self, counts: Self::Vector) -> Self::Vector;

    /// Bit `plane` of each byte.
    fn bit_plane(self, bytes: Self::Vector, plane: usize) -> u64;
}

/// A float16 as float32. No step makes a subnormal float32, which some CPUs are very slow at.
#[inline(always)]
pub(crate) fn half_to_f32(half: u16) -> f32 {
    let (sign, magnitude) = (u32::from(half & 0x8000) << 16, i32::from(half & 0x7fff));
    // The exponent's offset grows from 15 to 127, and that of infinity and NaN becomes all ones.
    let exponent = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let normal = ((magnitude << 13) + (exponent << 23)) as u32;
    let subnormal = (magnitude as f32 / (1 << 24) as f32).to_bits();
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}

/// [`Target::load_entries`], as the compiler sees fit.
#[inline(always)]
pub(super) fn entries_one_by_one(entries: &[f32; 256], quad: &Line) -> [[f32; LANES]; 4] {
    let mut columns = [[0.0; LANES]; 4];
    for (byte, column) in columns.iter_mut().enumerate() {
        for (lane, value) in column.iter_mut().enumerate() {
            *value = entries[usize::from(quad.0[4 * lane + byte])];
        }
    }
    columns
}
