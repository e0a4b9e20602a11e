//! The instruction set, as a value.

use fearless_simd::{Level, Simd, dispatch};

/// An instruction set. Holding one proves that this CPU has it.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    name: &'static str,
    pub(crate) level: Level,
}

impl Isa {
    /// The names of this architecture's instruction sets, from the weakest to the strongest.
    pub const NAMES: &[&str] = if cfg!(any(target_arch = "x86", target_arch = "x86_64")) {
        &["sse2", "sse4.2", "avx2", "avx512"]
    } else if cfg!(target_arch = "aarch64") {
        &["neon"]
    } else {
        &["portable"]
    };

    /// Every instruction set that this CPU has, from the weakest to the strongest.
    pub fn supported() -> Vec<Self> {
        let best = Level::new();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let levels = [
            Some(Level::baseline()),
            best.as_sse4_2().map(Simd::level),
            best.as_avx2().map(Simd::level),
            best.as_avx512().map(Simd::level),
        ];
        #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
        let levels = [Some(best)];
        let named = Self::NAMES.iter().zip(levels);
        named.filter_map(|(name, level)| Some(Self { name, level: level? })).collect()
    }

    /// The strongest instruction set of this CPU, up to `cap`. `None` if `cap` is not in [`Self::NAMES`].
    pub fn best(cap: Option<&str>) -> Option<Self> {
        let allowed = match cap {
            Some(cap) => 1 + Self::NAMES.iter().position(|name| name.eq_ignore_ascii_case(cap))?,
            None => Self::NAMES.len(),
        };
        Self::supported().into_iter().take(allowed).next_back()
    }

    /// One of [`Self::NAMES`].
    pub fn name(self) -> &'static str {
        self.name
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

    /// Without this, an emulator that hides a feature would pass by testing a weaker level.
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
}
