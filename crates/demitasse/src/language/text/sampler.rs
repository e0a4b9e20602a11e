//! Choosing a token by its logit: divide by the temperature, keep the best `top_k`, keep the fewest
//! that have `top_p` of the probability, and draw.
//!
//! A vocabulary may have 262,144 tokens, so it is never sorted whole unless most of it is kept.

use std::cmp::Ordering;

use fastrand::Rng;

use crate::error::{Result, bail, ensure};

/// A token this far below the best, in units of the temperature, has no chance worth its time.
const HOPELESS: f32 = 32.0;

pub(super) struct Sampler {
    temperature: f32,
    /// 0 keeps all.
    top_k: usize,
    top_p: f32,
    random: Rng,
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
struct Candidate {
    /// A logit, and later a weight.
    score: f32,
    token: u32,
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.token.cmp(&b.token))
}

impl Sampler {
    pub(super) fn new(temperature: f32, top_k: usize, top_p: f32, seed: u64) -> Result<Self> {
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            Value,
            "temperature is {temperature}, but must be a finite number from 0"
        );
        ensure!((0.0..=1.0).contains(&top_p), Value, "top_p is {top_p}, but must be from 0 to 1");
        let top_k = if temperature == 0.0 { 1 } else { top_k };
        Ok(Self { temperature, top_k, top_p, random: Rng::with_seed(seed), candidates: Vec::new() })
    }

    pub(super) fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.keep_top_k(logits)?;
        let Some(&best) = self.candidates.iter().min_by(|a, b| best_first(a, b)) else {
            bail!(Value, "every logit is -inf, so no token can be chosen");
        };
        if self.top_k == 1 {
            return Ok(best.token);
        }
        let temperature = self.temperature;
        self.candidates.retain_mut(|candidate| {
            let gap = (best.score - candidate.score) / temperature;
            candidate.score = if gap < HOPELESS { libm::expf(-gap) } else { 0.0 };
            candidate.score > 0.0
        });
        if self.top_p < 1.0 {
            self.keep_top_p();
        }
        let mut left = self.random.f64() * self.total();
        let drawn = self.candidates.iter().find(|candidate| {
            left -= f64::from(candidate.score);
            left < 0.0
        });
        Ok(drawn.unwrap_or(&best).token)
    }

    /// One pass, in which nearly every logit fails one comparison with the worst that is kept.
    fn keep_top_k(&mut self, logits: &[f32]) -> Result<()> {
        let k = if self.top_k == 0 { logits.len() } else { self.top_k.min(logits.len()) };
        let (candidates, mut floor) = (&mut self.candidates, f32::NEG_INFINITY);
        candidates.clear();
        for (token, &score) in (0..).zip(logits) {
            if score <= floor {
                continue;
            }
            ensure!(
                score.is_finite(),
                Value,
                "the logit of token {token} is {score}, so the model's weights may be damaged"
            );
            candidates.push(Candidate { score, token });
            if candidates.len() == 2 * k {
                floor = candidates.select_nth_unstable_by(k - 1, best_first).1.score;
                candidates.truncate(k);
            }
        }
        // The order decides which token a seed draws, so it must not be the selection's own.
        if k < logits.len() {
            candidates.sort_unstable_by(best_first);
            candidates.truncate(k);
        }
        Ok(())
    }

    /// Sorts ever more of the best, until they are enough.
    fn keep_top_p(&mut self) {
        let (mut needed, mut sorted) = (f64::from(self.top_p) * self.total(), 0);
        while sorted < self.candidates.len() {
            let rest = &mut self.candidates[sorted..];
            let more = (64 + 4 * sorted).min(rest.len());
            rest.select_nth_unstable_by(more - 1, best_first);
            rest[..more].sort_unstable_by(best_first);
            let last = rest[..more].iter().position(|candidate| {
                needed -= f64::from(candidate.score);
                needed <= 0.0
            });
            if let Some(last) = last {
                return self.candidates.truncate(sorted + last + 1);
            }
            sorted += more;
        }
    }

    fn total(&self) -> f64 {
        self.candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each token's chance, by sorting them all.
    fn chances(logits: &[f32], temperature: f32, top_k: usize, top_p: f32) -> Vec<f64> {
        let weight = |token: usize| f64::from(logits[token] / temperature).exp();
        let mut order = Vec::from_iter(0..logits.len());
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        order.truncate(if top_k == 0 { logits.len() } else { top_k });
        let sum = |tokens: &[usize]| tokens.iter().map(|&token| weight(token)).sum::<f64>();
        let enough = |&len: &usize| sum(&order[..len]) >= f64::from(top_p) * sum(&order);
        let kept = &order[..(1..=order.len()).find(enough).unwrap()];
        let chance = |token| if kept.contains(&token) { weight(token) / sum(kept) } else { 0.0 };
        (0..logits.len()).map(chance).collect()
    }

    #[test]
    fn tokens_are_drawn_as_often_as_they_should_be() {
        const DRAWS: usize = 2000;

        let mut random = Rng::with_seed(0);
        let logits = Vec::from_iter((0..150).map(|_| 6.0 * random.f32()));
        let cases = [(1.0, 0, 1.0), (0.5, 5, 1.0), (4.0, 0, 0.9), (0.7, 40, 0.5), (1.0, 999, 0.0)];
        for (temperature, top_k, top_p) in cases {
            let mut sampler = Sampler::new(temperature, top_k, top_p, 1).unwrap();
            let mut counts = vec![0.0; logits.len()];
            (0..DRAWS).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1.0);
            for (count, chance) in counts.iter().zip(chances(&logits, temperature, top_k, top_p)) {
                let expected = chance * DRAWS as f64;
                let slack = if chance > 0.0 { 2.0 + 4.0 * expected.sqrt() } else { 0.0 };
                assert!((count - expected).abs() <= slack, "{top_k} {top_p}: {count}, {expected}");
            }
        }
    }

    #[test]
    fn the_coldest_samples_take_the_first_of_the_best() {
        let greedy = Sampler::new(0.0, 40, 0.9, 0).unwrap().sample(&[1.0, 3.0, 3.0, 2.0]);
        let cold = Sampler::new(1e-40, 0, 1.0, 0).unwrap().sample(&[1.0, 3.0, -3.0]);
        assert_eq!((greedy.unwrap(), cold.unwrap()), (1, 1));
    }

    #[test]
    fn logits_that_are_not_numbers_are_refused() {
        for logits in [[9.0, 1.0, f32::NAN], [9.0, 1.0, f32::INFINITY], [f32::NEG_INFINITY; 3]] {
            for temperature in [0.0, 1.0] {
                assert!(Sampler::new(temperature, 0, 1.0, 0).unwrap().sample(&logits).is_err());
            }
        }
    }
}
