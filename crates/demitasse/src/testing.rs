//! Helpers that the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that tries the same cases on every run.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}
