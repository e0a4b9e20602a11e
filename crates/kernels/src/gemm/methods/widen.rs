//! Packing an input by giving each byte a wider type.

use bytemuck::Pod;

use crate::gemm::kernel::PackedInput;
use crate::simd::Target;

pub(super) fn widen<T: Target, W: Pod + From<u8>>(target: T, bytes: &[u8], out: &mut PackedInput) {
    let out = out.reserve::<W>(bytes.len());
    target.vectorize(
        #[inline(always)]
        || {
            for (out, &byte) in out.iter_mut().zip(bytes) {
                *out = byte.into();
            }
        },
    );
}
