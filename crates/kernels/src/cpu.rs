//! What the CPU can do.
//!
//! Features are a set, not a ladder: Alder Lake has dot products without AVX-512, and Skylake has
//! AVX-512 without them. A level is a name for the set that one generation of CPUs has.

use fearless_simd::{Level, Simd, dispatch};

bitflags::bitflags! {
    /// The extensions that some kernel uses.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Features: u16 {
        const SSE2 = 1 << 0;
        /// With the rest of x86-64-v2.
        const SSE4_2 = 1 << 1;
        /// With the rest of x86-64-v3, such as FMA.
        const AVX2 = 1 << 2;
        const AVX_VNNI = 1 << 3;
        /// With AVX-512 F, DQ and VL.
        const AVX512_BW = 1 << 4;
        const AVX512_VNNI = 1 << 5;
        const AVX512_VBMI = 1 << 6;
        const AVX512_VPOPCNTDQ = 1 << 7;
        const NEON = 1 << 8;
        const DOTPROD = 1 << 9;
        const I8MM = 1 << 10;
    }
}

/// Each level's name and features, from the oldest to the newest.
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
const LEVELS: &[(&str, Features)] = &[
    ("sse2", Features::SSE2),
    ("sse4.2", Features::NEHALEM),
    ("avx2", Features::HASWELL),
    ("avx-vnni", Features::HASWELL.union(Features::AVX_VNNI)),
    ("avx512bw", Features::SKYLAKE),
    ("avx512-vnni", Features::CASCADE_LAKE),
    ("avx512", Features::ICE_LAKE),
];

#[cfg(target_arch = "aarch64")]
const LEVELS: &[(&str, Features)] = &[
    ("neon", Features::NEON),
    ("dotprod", Features::NEON.union(Features::DOTPROD)),
    ("i8mm", Features::NEON.union(Features::DOTPROD).union(Features::I8MM)),
];

#[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
const LEVELS: &[(&str, Features)] = &[("portable", Features::empty())];

#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
impl Features {
    pub(crate) const NEHALEM: Self = Self::SSE2.union(Self::SSE4_2);
    pub(crate) const HASWELL: Self = Self::NEHALEM.union(Self::AVX2);
    pub(crate) const SKYLAKE: Self = Self::HASWELL.union(Self::AVX512_BW);
    pub(crate) const CASCADE_LAKE: Self = Self::SKYLAKE.union(Self::AVX512_VNNI);
    pub(crate) const ICE_LAKE: Self =
        Self::CASCADE_LAKE.union(Self::AVX512_VBMI).union(Self::AVX512_VPOPCNTDQ);
}

impl Features {
    const NAMES: [(Self, &str); 11] = [
        (Self::SSE2, "sse2"),
        (Self::SSE4_2, "sse4.2"),
        (Self::AVX2, "avx2"),
        (Self::AVX_VNNI, "avx-vnni"),
        (Self::AVX512_BW, "avx512bw"),
        (Self::AVX512_VNNI, "avx512-vnni"),
        (Self::AVX512_VBMI, "avx512-vbmi"),
        (Self::AVX512_VPOPCNTDQ, "avx512-vpopcntdq"),
        (Self::NEON, "neon"),
        (Self::DOTPROD, "dotprod"),
        (Self::I8MM, "i8mm"),
    ];

    fn detect() -> Self {
        let mut found = Self::empty();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        {
            use std::arch::is_x86_feature_detected as has;
            let level = Level::new();
            found.set(Self::SSE2, level.as_sse2().is_some());
            found.set(Self::SSE4_2, level.as_sse4_2().is_some());
            found.set(Self::AVX2, level.as_avx2().is_some());
            found.set(Self::AVX_VNNI, has!("avxvnni"));
            found.set(Self::AVX512_BW, has!("avx512bw") && has!("avx512dq") && has!("avx512vl"));
            found.set(Self::AVX512_VNNI, has!("avx512vnni"));
            found.set(Self::AVX512_VBMI, has!("avx512vbmi"));
            found.set(Self::AVX512_VPOPCNTDQ, has!("avx512vpopcntdq"));
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected as has;
            found.set(Self::NEON, has!("neon"));
            found.set(Self::DOTPROD, has!("dotprod"));
            found.set(Self::I8MM, has!("i8mm"));
        }
        found
    }
}

/// Some of this CPU's features. Holding one proves that the CPU has them.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    features: Features,
    /// The vectors of the loops that are written with `fearless_simd`.
    pub(crate) level: Level,
}

impl Isa {
    /// The names of this architecture's levels, from the oldest to the newest.
    pub fn names() -> impl Iterator<Item = &'static str> {
        LEVELS.iter().map(|&(name, _)| name)
    }

    /// Every level that this CPU has, from the oldest to the newest.
    pub fn supported() -> Vec<Self> {
        let levels = LEVELS.iter().filter(|&&(_, features)| Features::detect().contains(features));
        // An emulator is slow, and is started for one level. The older ones have runs of their own.
        let emulated = std::env::var("EXPECT_ISA").ok().filter(|_| cfg!(test));
        let levels = levels.filter(|(name, _)| emulated.as_ref().is_none_or(|only| only == name));
        levels.map(|&(_, features)| Self::within(features)).collect()
    }

    /// This CPU's features, or those of them that the level `cap` has. `None` if that is not among
    /// [`Self::names`].
    pub fn best(cap: Option<&str>) -> Option<Self> {
        let Some(cap) = cap else { return Some(Self::within(Features::all())) };
        let &(_, features) = LEVELS.iter().find(|(name, _)| name.eq_ignore_ascii_case(cap))?;
        // A CPU that has only the 256-bit dot products may use them in place of the 512-bit ones.
        let has_dot = features.contains(Features::AVX512_VNNI);
        Some(Self::within(if has_dot { features | Features::AVX_VNNI } else { features }))
    }

    fn within(allowed: Features) -> Self {
        let (features, level) = (Features::detect() & allowed, Level::new());
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let level = [
            (Features::AVX512_VBMI, level.as_avx512().map(Simd::level)),
            (Features::AVX2, level.as_avx2().map(Simd::level)),
            (Features::SSE4_2, level.as_sse4_2().map(Simd::level)),
        ]
        .into_iter()
        .find_map(|(needed, level)| level.filter(|_| features.contains(needed)))
        .unwrap_or(Level::baseline());
        Self { features, level }
    }

    /// The newest level whose features are all here.
    pub fn name(self) -> &'static str {
        LEVELS.iter().rfind(|&&(_, features)| self.has(features)).unwrap_or(&LEVELS[0]).0
    }

    /// The names of the features.
    pub fn features(self) -> impl Iterator<Item = &'static str> {
        Features::NAMES.into_iter().filter(move |&(flag, _)| self.has(flag)).map(|(_, name)| name)
    }

    pub(crate) fn has(self, features: Features) -> bool {
        self.features.contains(features)
    }

    /// Runs a plain loop, compiled for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        dispatch!(self.level, simd => simd.vectorize(body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without this, an emulator that hides a feature would pass by testing an older level.
    #[test]
    fn the_best_level_is_the_one_expected() {
        let best = Isa::best(None).unwrap().name();
        match std::env::var("EXPECT_ISA") {
            Ok(expected) => assert_eq!(best, expected),
            Err(_) => assert_eq!(best, Isa::supported().last().unwrap().name()),
        }
    }

    #[test]
    fn a_cap_selects_that_level() {
        for isa in Isa::supported() {
            assert_eq!(Isa::best(Some(isa.name())).unwrap().name(), isa.name());
        }
        assert!(Isa::best(Some("mmx")).is_none());
    }

    #[test]
    fn a_cap_above_the_cpu_grants_nothing() {
        for name in Isa::names() {
            assert!(Features::detect().contains(Isa::best(Some(name)).unwrap().features));
        }
    }

    #[test]
    fn every_feature_has_a_name() {
        assert!(Features::NAMES.map(|(flag, _)| flag).into_iter().eq(Features::all()));
    }
}
