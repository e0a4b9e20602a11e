use std::ops::Range;

use super::*;
use crate::simd::half_to_f32;
use crate::testing::Random;
use crate::{Isa, Poll};

/// One head whose keys and values are float16, in a cache and as rows of floats.
struct Head {
    cache: HeadCache,
    keys: Vec<f32>,
    values: Vec<f32>,
}

fn plain(depth: usize, width: usize) -> Attention<'static> {
    let (softcap, quantize_scores, quantize_weights) = (None, None, None);
    Attention { depth, width, scale: 0.4, softcap, quantize_scores, quantize_weights }
}

fn floats(random: &mut Random, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.float()).collect()
}

impl Head {
    fn new(op: Attention, tokens: usize) -> Self {
        let mut random = Random(tokens as u64);
        let mut halves = |len| -> Vec<u16> {
            (0..len)
                .map(|_| (0x3000 + random.below(0x1000) + (random.below(2) << 15)) as u16)
                .collect()
        };
        let (keys, values) = (halves(tokens * op.depth), halves(tokens * op.width));
        let mut cache = HeadCache::new(Isa::best(None).unwrap(), op.depth, op.width);
        for (key, value) in keys.chunks(op.depth).zip(values.chunks(op.width)) {
            cache.push(key, value);
        }
        let [keys, values] = [keys, values].map(|all| all.into_iter().map(half_to_f32).collect());
        Self { cache, keys, values }
    }

    fn reference(&self, op: Attention, query: &Query) -> Vec<f64> {
        let mapped = |map: Option<FloatMap>, x: f64| {
            let mut y = [0.0];
            map.map_or(x, |map| {
                map(&[x as f32], &mut y);
                y[0].into()
            })
        };
        let term = |key: usize| {
            let pairs = self.keys[key * op.depth..][..op.depth].iter().zip(query.channels);
            let product = pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            let score = mapped(op.quantize_scores, product) * f64::from(op.scale);
            let score = op.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let score = if query.filled.is_some_and(|all| all[key] == 1.0) { 0.0 } else { score };
            (score + query.bias.map_or(0.0, |bias| bias[key].into())).exp()
        };
        let (total, mut out) = (query.seen.clone().map(term).sum::<f64>(), vec![0.0; op.width]);
        for key in query.seen.clone() {
            let weight = mapped(op.quantize_weights, term(key) / total);
            for (out, &value) in out.iter_mut().zip(&self.values[key * op.width..]) {
                *out += weight * f64::from(value);
            }
        }
        out
    }

    /// Checks the cache, and floats in each order in memory, against the reference.
    fn check(&self, op: Attention, queries: &[Query]) {
        let tokens = self.cache.tokens();
        let expected = Vec::from_iter(queries.iter().flat_map(|query| self.reference(op, query)));
        for isa in Isa::supported() {
            let cached = run(isa, op, queries, KeysAndValues::Cached(&self.cache));
            for (&actual, expected) in cached.iter().zip(&expected) {
                let is_close = (f64::from(actual) - expected).abs() < 1e-5;
                assert!(is_close, "{isa:?}, {tokens} tokens: {actual} is not {expected}");
            }
            for order in 0..3 {
                let stored =
                    [(&self.keys, op.depth), (&self.values, op.width)].map(|(rows, len)| {
                        let [token, channel] = [[len, 1], [1, tokens], [2 * len, 2]][order];
                        let mut values =
                            vec![f32::NAN; (tokens - 1) * token + (len - 1) * channel + 1];
                        for (at, &value) in rows.iter().enumerate() {
                            values[at / len * token + at % len * channel] = value;
                        }
                        (values, token, channel)
                    });
                let floats =
                    stored.each_ref().map(|&(ref values, token_stride, channel_stride)| Strided {
                        values,
                        token_stride,
                        channel_stride,
                    });
                assert_eq!(run(isa, op, queries, KeysAndValues::Floats(floats)), cached, "{isa:?}");
            }
        }
    }
}

fn mix(
    isa: Isa,
    op: Attention,
    queries: &[Query],
    head: KeysAndValues,
    tiles: Range<usize>,
) -> Mix {
    let scratch = &mut AttentionScratch::default();
    op.attend((isa, &Poll::never()), queries, (head, tiles), scratch).clone()
}

fn run(isa: Isa, op: Attention, queries: &[Query], head: KeysAndValues) -> Vec<f32> {
    let mut out = vec![f32::NAN; queries.len() * op.width];
    mix(isa, op, queries, head, Attention::tiles(queries)).write(-7.0, &mut out);
    out
}

/// A query for each `depth` of `channels`. They are the last of so many `tokens`, or else see one key.
fn causal(channels: &[f32], depth: usize, tokens: usize, window: usize) -> Vec<Query<'_>> {
    let query = |(age, channels)| {
        let end = tokens.saturating_sub(age).max(1);
        Query { channels, seen: end.saturating_sub(window)..end, bias: None, filled: None }
    };
    channels.rchunks(depth).enumerate().map(query).rev().collect()
}

#[test]
fn every_size_matches_the_reference() {
    for (depth, width) in [(1, 1), (9, 37), (32, 32), (40, 112)] {
        for (count, tokens) in [(1, 1), (2, 15), (3, 64), (5, 256), (31, 270), (10, 600)] {
            let (op, channels) = (plain(depth, width), floats(&mut Random(0), count * depth));
            for window in [usize::MAX, 20] {
                Head::new(op, tokens).check(op, &causal(&channels, depth, tokens, window));
            }
        }
    }
}

#[test]
fn a_bias_a_softcap_and_quantizers_match_the_reference() {
    // Unlike real quantizers they are smooth, so a rounding error cannot move a result by a step.
    let bend: FloatMap = &|x, y| y.iter_mut().zip(x).for_each(|(y, x)| *y = x / (1.0 + x.abs()));
    for tokens in [50, 600] {
        let (op, mut random) = (plain(8, 20), Random(1));
        let (channels, mut bias) = (floats(&mut random, 27 * 8), floats(&mut random, tokens));
        bias[..tokens / 2 - 5].fill(f32::NEG_INFINITY);
        bias[tokens - 9] = f32::MIN;
        let mut queries = causal(&channels, 8, tokens, usize::MAX);
        queries.iter_mut().for_each(|query| query.bias = Some(&bias));
        for op in [
            op,
            Attention { softcap: Some(1.5), ..op },
            Attention { quantize_scores: Some(bend), quantize_weights: Some(bend), ..op },
        ] {
            Head::new(op, tokens).check(op, &queries);
        }
    }
}

#[test]
fn a_result_depends_on_neither_the_other_queries_nor_who_merges_the_tiles() {
    let (op, channels) =
        (Attention { softcap: Some(9.0), ..plain(24, 80) }, floats(&mut Random(2), 960));
    let head = Head::new(op, 530);
    let head = KeysAndValues::Cached(&head.cache);
    for (isa, window) in Isa::supported().into_iter().flat_map(|isa| [(isa, 999), (isa, 260)]) {
        let queries = causal(&channels, 24, 530, window);
        let together = run(isa, op, &queries, head);
        for (query, expected) in queries.chunks(1).zip(together.chunks(80)) {
            let (mut merged, mut alone) = (mix(isa, op, query, head, 0..0), [0.0; 80]);
            (0..3).for_each(|tile| merged.merge(&mix(isa, op, query, head, tile..tile + 1)));
            merged.write(0.0, &mut alone);
            assert_eq!(cast(&alone), cast(expected), "{isa:?}");
        }
    }
}

fn cast(floats: &[f32]) -> &[u32] {
    bytemuck::cast_slice(floats)
}

#[test]
fn a_score_that_is_not_finite_affects_only_its_own_query() {
    let (op, hidden) = (plain(1, 1), vec![f32::NEG_INFINITY; 600]);
    let head = Head::new(op, 600);
    for (isa, key) in Isa::supported().into_iter().flat_map(|isa| [(isa, 3), (isa, 599)]) {
        let biases = [f32::NEG_INFINITY, f32::NAN, f32::INFINITY, 0.0].map(|term| {
            let mut bias = hidden.clone();
            bias[key] = term;
            bias
        });
        let queries = biases.each_ref().map(|bias| Query {
            channels: &[1.0],
            seen: 0..600,
            bias: Some(bias),
            filled: None,
        });
        let out = run(isa, op, &queries, KeysAndValues::Cached(&head.cache));
        assert!(out[1].is_nan() && out[2].is_nan(), "{isa:?}");
        assert_eq!([out[0], out[3]], [-7.0, head.values[key]], "{isa:?}");
    }
}

#[test]
fn a_fill_replaces_any_score() {
    let (op, mut random) = (plain(1, 3), Random(3));
    let bias = floats(&mut random, 300);
    let some = Vec::from_iter((0..300).map(|_| random.below(2) as f32));
    let all = vec![1.0; 300];
    let cases = [([0.7], &some), ([f32::NAN], &all), ([f32::INFINITY], &all), ([1e30], &all)];
    let queries = cases.each_ref().map(|(channels, filled)| Query {
        channels,
        seen: 0..300,
        bias: Some(&bias),
        filled: Some(filled),
    });
    Head::new(op, 300).check(op, &queries);
}
