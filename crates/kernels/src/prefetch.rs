//! Asking for memory ahead of its use, where the hardware cannot guess the address.

/// The bytes of a cache line.
const LINE: usize = 64;

/// The most of one row that is asked for. The hardware follows a longer run by itself.
const MAX_ROW_BYTES: usize = 8 * LINE;

/// Starts to load `values[index]` into the cache. The index may be out of range.
#[inline(always)]
pub fn prefetch<T>(values: &[T], index: usize) {
    prefetch_line(values.as_ptr().wrapping_add(index).cast());
}

/// Starts to load row `row` of a table whose rows have `width` elements. The row may be out of range.
#[inline(always)]
pub fn prefetch_row<T>(table: &[T], row: usize, width: usize) {
    let start = table.as_ptr().wrapping_add(row.wrapping_mul(width)).cast::<u8>();
    let bytes = width.saturating_mul(size_of::<T>()).min(MAX_ROW_BYTES);
    for line in 0..bytes.div_ceil(LINE) {
        prefetch_far(start.wrapping_add(line * LINE));
    }
    // A row that does not start on a line may end on one more.
    if width > 1 {
        prefetch_far(start.wrapping_add(bytes).wrapping_sub(1));
    }
}

/// Starts to load any address into the second-level cache, for a use that is far off.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch_line`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch_line`.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 CPU has SSE, and a prefetch neither faults nor changes memory.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn prefetch_line(address: *const u8) {
    // SAFETY: `prfm` is in the base instruction set, and neither faults nor changes memory.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
fn prefetch_line(_address: *const u8) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_position_is_harmless() {
        let values = [1u32, 2, 3];
        for position in [0, 3, 1 << 30, usize::MAX] {
            prefetch(&values, position);
            for width in [0, 1, 1000, usize::MAX] {
                prefetch_row(&values, position, width);
            }
        }
        assert_eq!(values, [1, 2, 3]);
    }
}
