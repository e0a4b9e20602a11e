//! The instructions of each architecture, behind the traits in [`vector`].

#[cfg(target_arch = "aarch64")]
pub(crate) mod aarch64;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx_vnni;
mod math;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) mod other;
mod portable;
#[cfg(target_arch = "x86_64")]
pub(crate) mod sse;
mod vector;

pub(crate) use self::math::{TRANSPOSE_BYTES, exp2, polynomial, transpose_blocks};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::vector::Permute;
pub(crate) use self::vector::{Dot, LANES, Line, Popcount, Target, Vector, half_to_f32};
#[cfg(target_arch = "aarch64")]
pub(crate) use self::vector::{LongProduct, MatrixDot};
use crate::cpu::Isa;

/// Repeats a block for each index below a small constant. A loop with a long body would not be unrolled,
/// and the vectors that it indexes would then move from registers to memory.
macro_rules! unrolled {
    ($index:ident in 0..$len:expr => $body:block) => {
        const { assert!($len <= 8) };
        unrolled!(@each $index, $len, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $index:ident, $len:expr, $body:block, $($at:literal)*) => {$(
        if const { $at < $len } {
            #[allow(clippy::modulo_one, reason = "it keeps the copies that never run in bounds")]
            let $index: usize = $at % $len;
            $body
        }
    )*};
}
pub(crate) use unrolled;

/// Work that any target can do.
pub(crate) trait Task {
    type Output;

    fn run<T: Target>(self, target: T) -> Self::Output;
}

/// Runs `task` on the widest vectors that `isa` has.
pub(crate) fn dispatch<W: Task>(isa: Isa, task: W) -> W::Output {
    macro_rules! try_each {
        ($($target:ty),*) => {$(
            if let Some(target) = <$target>::new(isa) {
                return task.run(target);
            }
        )*};
    }
    #[cfg(target_arch = "x86_64")]
    try_each!(avx512::Avx512, avx2::Avx2, sse::Sse42, sse::Sse2);
    #[cfg(target_arch = "aarch64")]
    try_each!(aarch64::Neon);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    try_each!(other::Plain);
    unreachable!("every CPU has its architecture's baseline")
}
