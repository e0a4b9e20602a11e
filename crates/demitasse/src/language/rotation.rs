//! Rotary position embeddings, and the ways in which a file stretches them over a longer context.

use std::f64::consts::TAU;

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::decoder::{Pairs, RotaryAngles};

const DEFAULT_BASE: f32 = 10_000.0;

/// The angles of a run's tokens, which all layers share.
#[derive(Clone, Copy)]
pub(super) struct Rotation {
    pub pairing: Pairs,
    pub cos: Value,
    pub sin: Value,
}

impl Builder<'_> {
    /// With the file's base and its scaling.
    pub(super) fn rotation(&mut self, pairing: Pairs) -> Result<Rotation> {
        let settings = self.settings;
        let (base, mut angles) = self.plain_angles("rope.freq_base")?;
        let divisors = self.optional_floats("rope_freqs.weight", angles.frequencies.len())?;
        for (frequency, divisor) in angles.frequencies.iter_mut().zip(divisors.unwrap_or_default())
        {
            ensure!(divisor > 0.0, Format, "rope_freqs.weight has {divisor}, but must be positive");
            *frequency /= f64::from(divisor);
        }
        let factor =
            settings.factor("rope.scaling.factor")?.or(settings.factor("rope.scale_linear")?);
        let factor = f64::from(factor.unwrap_or(1.0));
        match settings.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "linear" => angles.frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            "yarn" => self.apply_yarn(base, factor, &mut angles)?,
            other => {
                let key = settings.key("rope.scaling.type");
                bail!(Unsupported, "{key} is {other:?}, but must be none, linear or yarn")
            }
        }
        angles.magnitude *= f64::from(settings.factor("rope.scaling.attn_factor")?.unwrap_or(1.0));
        self.add_rotation(pairing, angles)
    }

    /// With a `base` of its own, and no scaling.
    pub(super) fn plain_rotation(&mut self, pairing: Pairs, base: &str) -> Result<Rotation> {
        let (_, angles) = self.plain_angles(base)?;
        self.add_rotation(pairing, angles)
    }

    fn plain_angles(&self, base: &str) -> Result<(f64, RotaryAngles)> {
        let (width, name) = (self.sizes.head_width, "rope.dimension_count");
        let channels = self.settings.size(name, Some(width))?;
        ensure!(
            channels <= width && channels.is_multiple_of(2),
            Format,
            "{} is {channels}, but must be even, and at most a head's {width} channels",
            self.settings.key(name)
        );
        let base = f64::from(self.settings.factor(base)?.unwrap_or(DEFAULT_BASE));
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / channels as f64);
        Ok((
            base,
            RotaryAngles {
                frequencies: (0..channels / 2).map(frequency).collect(),
                magnitude: 1.0,
            },
        ))
    }

    /// Pairs that turned many times within the original context keep their speed, those that turned less
    /// than once are slowed by the `factor`, and those between get a mix.
    fn apply_yarn(&self, base: f64, factor: f64, angles: &mut RotaryAngles) -> Result<()> {
        let (settings, pairs) = (self.settings, angles.frequencies.len() as f64);
        let context =
            settings.get("rope.scaling.original_context_length")?.filter(|&len: &usize| len > 0);
        let context = context.unwrap_or(self.sizes.trained_context) as f64;
        let pair_that_turns = |name: &str, default: f32| -> Result<f64> {
            let turns = f64::from(settings.factor(name)?.unwrap_or(default));
            Ok(pairs * libm::log(context / (turns * TAU)) / libm::log(base))
        };
        let fast = pair_that_turns("rope.scaling.yarn_beta_fast", 32.0)?.floor().max(0.0);
        let slow =
            pair_that_turns("rope.scaling.yarn_beta_slow", 1.0)?.ceil().min(2.0 * pairs - 1.0);
        for (pair, frequency) in angles.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / factor;
        }
        let gain = |weight: f32| 1.0 + 0.1 * f64::from(weight) * libm::log(factor.max(1.0));
        let divisor = gain(settings.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
        angles.magnitude = gain(1.0) / divisor;
        Ok(())
    }

    fn add_rotation(&mut self, pairing: Pairs, angles: RotaryAngles) -> Result<Rotation> {
        let tables = self.node_with_outputs("rope", angles, &[self.tokens], 2)?;
        Ok(Rotation { pairing, cos: tables[0], sin: tables[1] })
    }
}
