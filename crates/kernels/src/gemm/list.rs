//! Every kernel of this architecture, with its tile's height, and the choice among them.

use std::sync::Arc;

use super::kernel::{AnyKernel, Entry, Method, tiled};
use super::methods::block_scaled::BlockScaled;
use super::methods::byte_sums::Pairs;
use super::methods::depthwise::{DepthwiseFloat, DepthwiseInt16};
use super::methods::float::Float;
use super::methods::int8::Int8;
use super::methods::int16::{Int16, Int16FromBytes};
use super::methods::lookup::Lookup;
use super::methods::rounded::{Rounded, TwoLevel};
use super::methods::tables::{PairedTables16, Tables16};
use super::problem::Problem;
use crate::cpu::Isa;

/// A tile's accumulators, one step's weights and an input or two must fit in the registers. There
/// are 32 vectors' worth with AVX-512, 8 with AVX2 and NEON, and 4 with SSE.
#[cfg(target_arch = "x86_64")]
const KERNELS: &[Entry] = {
    use super::methods::byte_sums::{Dots, SignedPairs, WHOLE_STEP};
    use super::methods::dot::DotProduct;
    use super::methods::int8::Int8Widening;
    use super::methods::popcount::BitPlanes;
    use super::methods::sliding::sliding;
    use super::methods::tables::Tables64;
    use crate::simd::avx_vnni::AvxVnni;
    use crate::simd::avx2::Avx2;
    use crate::simd::avx512::{Avx512, Vbmi, Vnni, Vpopcnt};
    use crate::simd::sse::{Sse2, Sse42};
    &[
        tiled::<BitPlanes<Vpopcnt, 2, 1, 4>, 6>(),
        tiled::<BitPlanes<Vpopcnt, 3, 2, 4>, 6>(),
        tiled::<BitPlanes<Vpopcnt, 4, 2, 4>, 6>(),
        tiled::<BitPlanes<Vpopcnt, 3, 2, 1>, 8>(),
        tiled::<BitPlanes<Vpopcnt, 4, 2, 1>, 8>(),
        tiled::<Lookup<Vbmi, Tables64, 1, 4>, 8>(),
        tiled::<Lookup<Vbmi, Tables64, 2, 8>, 4>(),
        sliding::<Vnni, 3, 4>(),
        sliding::<Vnni, 3, 2>(),
        sliding::<Vnni, 5, 2>(),
        tiled::<DotProduct<Vnni, 4>, 6>(),
        tiled::<DotProduct<Vnni, 2>, 8>(),
        tiled::<DotProduct<Vnni, 1>, 12>(),
        tiled::<BlockScaled<Dots<Vnni>, 8, 10>, 8>(),
        tiled::<BlockScaled<Dots<Vnni>, 4, 6>, 8>(),
        tiled::<Rounded<Dots<Vnni>, 2>, 6>(),
        tiled::<TwoLevel<Dots<Vnni>, 2, 2, 6>, 6>(),
        tiled::<Lookup<Avx512, Tables16, 2, 8>, 4>(),
        tiled::<Lookup<Avx512, Tables16, 1, 4>, 8>(),
        tiled::<Lookup<Avx512, PairedTables16, 1, 4>, 1>(),
        tiled::<Int8<Avx512, 4>, 6>(),
        tiled::<Int8<Avx512, 1>, 8>(),
        tiled::<Int8Widening<Avx512, 4>, 6>(),
        tiled::<Int16<Avx512, 2>, 8>(),
        tiled::<Int16FromBytes<Avx512>, 1>(),
        tiled::<BlockScaled<Pairs<Avx512, WHOLE_STEP>, 8, 10>, 8>(),
        tiled::<BlockScaled<Pairs<Avx512, 1>, 8, 10>, 8>(),
        tiled::<BlockScaled<Pairs<Avx512, 1>, 4, 6>, 8>(),
        tiled::<Rounded<Pairs<Avx512, WHOLE_STEP>, 2>, 6>(),
        tiled::<TwoLevel<Pairs<Avx512, WHOLE_STEP>, 2, 2, 4>, 6>(),
        tiled::<Rounded<Pairs<Avx512, 2>, 2>, 6>(),
        tiled::<TwoLevel<Pairs<Avx512, 2>, 2, 5, 6>, 6>(),
        tiled::<Rounded<SignedPairs<Avx512>, 2>, 6>(),
        tiled::<TwoLevel<SignedPairs<Avx512>, 2, 4, 4>, 6>(),
        tiled::<Float<Avx512, 4>, 6>(),
        tiled::<Float<Avx512, 2>, 8>(),
        tiled::<Float<Avx512, 1>, 12>(),
        tiled::<DepthwiseInt16<Avx512, 2, 4>, 8>(),
        tiled::<DepthwiseInt16<Avx512, 1, 2>, 8>(),
        tiled::<DepthwiseFloat<Avx512, 2>, 8>(),
        sliding::<AvxVnni, 3, 1>(),
        tiled::<DotProduct<AvxVnni, 1>, 6>(),
        tiled::<Rounded<Dots<AvxVnni>, 1>, 4>(),
        tiled::<TwoLevel<Dots<AvxVnni>, 1, 2, 6>, 4>(),
        #[cfg(test)]
        sliding::<crate::simd::avx_vnni::AvxVnniByEvex, 3, 1>(),
        #[cfg(test)]
        tiled::<DotProduct<crate::simd::avx_vnni::AvxVnniByEvex, 1>, 6>(),
        #[cfg(test)]
        tiled::<Rounded<Dots<crate::simd::avx_vnni::AvxVnniByEvex>, 1>, 4>(),
        #[cfg(test)]
        tiled::<TwoLevel<Dots<crate::simd::avx_vnni::AvxVnniByEvex>, 1, 2, 6>, 4>(),
        tiled::<Lookup<Avx2, Tables16, 1, 4>, 6>(),
        tiled::<Lookup<Avx2, PairedTables16, 1, 4>, 1>(),
        tiled::<Int8<Avx2, 1>, 6>(),
        tiled::<Int8Widening<Avx2, 1>, 4>(),
        tiled::<Int16<Avx2, 1>, 6>(),
        tiled::<Int16FromBytes<Avx2>, 1>(),
        tiled::<BlockScaled<Pairs<Avx2, WHOLE_STEP>, 8, 10>, 3>(),
        tiled::<BlockScaled<Pairs<Avx2, 1>, 8, 10>, 3>(),
        tiled::<BlockScaled<Pairs<Avx2, 1>, 4, 6>, 3>(),
        tiled::<Rounded<Pairs<Avx2, WHOLE_STEP>, 1>, 4>(),
        tiled::<TwoLevel<Pairs<Avx2, WHOLE_STEP>, 1, 2, 4>, 3>(),
        tiled::<Rounded<Pairs<Avx2, 2>, 1>, 3>(),
        tiled::<TwoLevel<Pairs<Avx2, 2>, 1, 5, 6>, 3>(),
        tiled::<Rounded<SignedPairs<Avx2>, 1>, 3>(),
        tiled::<TwoLevel<SignedPairs<Avx2>, 1, 4, 4>, 3>(),
        tiled::<Float<Avx2, 1>, 6>(),
        tiled::<DepthwiseInt16<Avx2, 1, 2>, 6>(),
        tiled::<DepthwiseFloat<Avx2, 1>, 6>(),
        tiled::<Lookup<Sse42, Tables16, 1, 4>, 2>(),
        tiled::<Int8<Sse2, 1>, 2>(),
        tiled::<Int16<Sse2, 1>, 2>(),
        tiled::<BlockScaled<Pairs<Sse2, 1>, 8, 10>, 1>(),
        tiled::<BlockScaled<Pairs<Sse2, 1>, 4, 6>, 1>(),
        tiled::<Rounded<SignedPairs<Sse2>, 1>, 1>(),
        tiled::<TwoLevel<SignedPairs<Sse2>, 1, 2, 6>, 1>(),
        tiled::<Float<Sse2, 1>, 2>(),
        tiled::<DepthwiseInt16<Sse2, 1, 2>, 2>(),
        tiled::<DepthwiseFloat<Sse2, 1>, 2>(),
    ]
};

#[cfg(target_arch = "aarch64")]
const KERNELS: &[Entry] = {
    use super::methods::byte_sums::Dots;
    use super::methods::dot::DotProduct;
    use super::methods::long_pairs::LongPairs;
    use super::methods::matrix::MatrixProduct;
    use super::methods::popcount::BitPlanes;
    use super::methods::sliding::sliding;
    use crate::simd::aarch64::{DotProd, I8mm, Neon};
    &[
        tiled::<MatrixProduct<I8mm>, 6>(),
        sliding::<DotProd, 3, 1>(),
        tiled::<DotProduct<DotProd, 1>, 6>(),
        tiled::<BlockScaled<Dots<DotProd>, 8, 10>, 3>(),
        tiled::<BlockScaled<Dots<DotProd>, 4, 6>, 3>(),
        tiled::<Rounded<Dots<DotProd>, 1>, 3>(),
        tiled::<TwoLevel<Dots<DotProd>, 1, 2, 6>, 3>(),
        tiled::<BitPlanes<Neon, 2, 1, 1>, 4>(),
        tiled::<BitPlanes<Neon, 3, 2, 1>, 4>(),
        tiled::<BitPlanes<Neon, 4, 2, 1>, 4>(),
        tiled::<Lookup<Neon, Tables16, 1, 4>, 4>(),
        tiled::<Lookup<Neon, PairedTables16, 1, 4>, 1>(),
        tiled::<Int8<Neon, 1>, 4>(),
        tiled::<Int16<Neon, 1>, 4>(),
        tiled::<Int16FromBytes<Neon>, 1>(),
        tiled::<BlockScaled<Pairs<Neon, 1>, 8, 10>, 2>(),
        tiled::<BlockScaled<Pairs<Neon, 1>, 4, 6>, 2>(),
        tiled::<Rounded<LongPairs<Neon, true>, 1>, 2>(),
        tiled::<TwoLevel<LongPairs<Neon, true>, 1, 2, 6>, 2>(),
        tiled::<Rounded<LongPairs<Neon, false>, 1>, 2>(),
        tiled::<TwoLevel<LongPairs<Neon, false>, 1, 4, 4>, 2>(),
        tiled::<Float<Neon, 1>, 6>(),
        tiled::<DepthwiseInt16<Neon, 1, 2>, 4>(),
        tiled::<DepthwiseFloat<Neon, 1>, 4>(),
    ]
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const KERNELS: &[Entry] = {
    use super::methods::byte_sums::SignedPairs;
    use crate::simd::other::Plain;
    &[
        tiled::<Lookup<Plain, Tables16, 1, 4>, 1>(),
        tiled::<Lookup<Plain, PairedTables16, 1, 4>, 1>(),
        tiled::<Int8<Plain, 1>, 1>(),
        tiled::<Int16<Plain, 1>, 1>(),
        tiled::<Int16FromBytes<Plain>, 1>(),
        tiled::<BlockScaled<Pairs<Plain, 1>, 8, 10>, 1>(),
        tiled::<BlockScaled<Pairs<Plain, 1>, 4, 6>, 1>(),
        tiled::<Rounded<Pairs<Plain, 2>, 1>, 1>(),
        tiled::<Rounded<SignedPairs<Plain>, 1>, 1>(),
        tiled::<TwoLevel<SignedPairs<Plain>, 1, 2, 6>, 1>(),
        tiled::<Float<Plain, 1>, 1>(),
        tiled::<DepthwiseInt16<Plain, 1, 2>, 1>(),
        tiled::<DepthwiseFloat<Plain, 1>, 1>(),
    ]
};

/// Every kernel that can do the problem on this CPU.
pub(crate) fn candidates(isa: Isa, problem: Problem) -> impl Iterator<Item = Arc<dyn AnyKernel>> {
    runnable(isa).filter_map(move |entry| (entry.new)(isa, &problem))
}

pub(crate) fn runnable(isa: Isa) -> impl Iterator<Item = &'static Entry> {
    KERNELS.iter().filter(move |entry| (entry.runs_on)(isa))
}

/// The cheapest of the [`candidates`], and its cycles for one output pixel. There is always one, if
/// the input's codes fit a byte.
pub(crate) fn select(isa: Isa, problem: Problem) -> Option<(Arc<dyn AnyKernel>, f32)> {
    let with_cycles = |kernel: Arc<dyn AnyKernel>| {
        let cycles = kernel.cycles();
        let weights = if problem.is_one_row { cycles.weights } else { 0.0 };
        (kernel, cycles.multiply + cycles.pack_input * problem.input_pixels() + weights)
    };
    // A layer of very few channels could go either way, and should not change its family for that.
    let is_general = |kernel: &dyn AnyKernel| kernel.method() != Method::Depthwise;
    candidates(isa, problem).map(with_cycles).min_by(|(a, a_cycles), (b, b_cycles)| {
        is_general(&**a).cmp(&is_general(&**b)).then(a_cycles.total_cmp(b_cycles))
    })
}
