//! Gated DeltaNet: attention whose memory is one matrix for each head, however long the sequence.
//!
//! For each token, the matrix decays. What it then recalls for the token's key is moved toward the token's
//! value, and what it recalls for the query is the result.

use super::columns::Columns;
use super::history::History;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::normalize::rms_norm;
use crate::ops::state::{NodeStates, StateId, Stateful, refuse_stateless_run};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The first input has each token's queries, keys and values side by side. The other two have the columns
/// `rates` and `steps`, with one for each head of values.
#[derive(Debug)]
pub(crate) struct DeltaRule {
    /// The heads of values take turns among the heads of keys and queries.
    pub key_heads: usize,
    /// The channels of any head.
    pub width: usize,
    /// Their sigmoid is how far a value is learned.
    pub rates: Columns,
    /// The matrix decays by `exp(decay * softplus(step + step_bias))`.
    pub steps: Columns,
    pub decays: Vec<f32>,
    pub step_biases: Vec<f32>,
    /// For the norms that give queries and keys a length of 1.
    pub epsilon: f32,
    pub id: StateId,
}

impl DeltaRule {
    /// Runs one head over all the tokens. Its `matrix` is `[key channel, value channel]`.
    #[inline(always)]
    fn run_head(&self, inputs: &[TensorView], head: usize, matrix: &mut [f32], out: &mut [f32]) {
        let Self { key_heads, width, .. } = *self;
        let [queries, keys, values] =
            [head % key_heads, key_heads + head % key_heads, 2 * key_heads + head]
                .map(|head| Columns { first: head * width, len: width });
        let [mut query, mut key, mut change] = [(); 3].map(|()| vec![0.0; width]);
        // An RMS norm leaves a length of `sqrt(width)`, and queries are divided by that once more.
        let (epsilon, key_unit) = (self.epsilon / width as f32, (width as f32).sqrt().recip());
        for (row, out) in out.chunks_mut(width).enumerate() {
            rms_norm(queries.of(inputs[0], row), epsilon, None, &mut query);
            rms_norm(keys.of(inputs[0], row), epsilon, None, &mut key);
            query.iter_mut().for_each(|channel| *channel /= width as f32);
            key.iter_mut().for_each(|channel| *channel *= key_unit);
            let rate = 1.0 / (1.0 + libm::expf(-self.rates.of(inputs[1], row)[head]));
            let step = softplus(self.steps.of(inputs[2], row)[head] + self.step_biases[head]);
            let decay = libm::expf(self.decays[head] * step);

            change.fill(0.0);
            for (entries, &key) in matrix.chunks_exact(width).zip(&key) {
                change.iter_mut().zip(entries).for_each(|(sum, entry)| *sum += key * entry);
            }
            for (change, value) in change.iter_mut().zip(values.of(inputs[0], row)) {
                *change = (value - decay * *change) * rate;
            }
            out.fill(0.0);
            for ((entries, &key), &query) in matrix.chunks_exact_mut(width).zip(&key).zip(&query) {
                for ((entry, change), out) in entries.iter_mut().zip(&change).zip(&mut *out) {
                    *entry = decay * *entry + key * change;
                    *out += query * *entry;
                }
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}

impl Operator for DeltaRule {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([joined, rates, steps], heads) = (exactly(inputs)?, self.decays.len());
        let all = Columns { first: 0, len: (2 * self.key_heads + heads) * self.width };
        let tokens = all.check("the input", joined)?;
        let others = [self.rates.check("the rates", rates)?, self.steps.check("the steps", steps)?];
        ensure!(
            others == [tokens; 2],
            Value,
            "there are {tokens} tokens, but gates for {others:?}"
        );
        single(TensorType::new(DType::F32, &[tokens, heads * self.width]))
    }

    fn run(&self, _: Context, _: &[TensorView], _: &mut [TensorViewMut]) -> Result<()> {
        refuse_stateless_run()
    }

    fn role(&self) -> Role<'_> {
        Role::Stateful(self)
    }
}

impl Stateful for DeltaRule {
    fn advance(
        &self,
        mut cx: Context,
        states: &mut NodeStates,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let (tokens, heads, width) = (inputs[0].shape()[0], self.decays.len(), self.width);
        let size = width * width;
        let (before, next) = states.get(self.id, History::default).advance(
            &mut cx,
            tokens,
            heads.saturating_mul(size),
        )?;
        let mut by_head = cx.zeros(DType::F32, &[heads, tokens, width])?;
        let mut by_head = by_head.view_mut();
        let tasks = next.chunks_mut(size).zip(by_head.values().chunks_mut(tokens * width));
        let cx = cx.sized_for(heads * tokens * size / 8);
        cx.for_each(tasks.enumerate(), |(head, (matrix, out))| {
            if cx.is_stopped() {
                return;
            }
            match before {
                Some(before) => matrix.copy_from_slice(&before[head * size..][..size]),
                None => matrix.fill(0.0),
            }
            cx.isa.vectorize(
                #[inline(always)]
                || self.run_head(inputs, head, matrix, out),
            );
        });
        let by_head = by_head.values::<f32>();
        for (index, out) in outputs[0].values::<f32>().chunks_mut(width).enumerate() {
            out.copy_from_slice(
                &by_head[(index % heads * tokens + index / heads) * width..][..width],
            );
        }
        Ok(())
    }
}
