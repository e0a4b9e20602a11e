//! One sequence of tokens, and what a model remembers of it.

use std::fmt;
use std::ops::Range;

use demitasse_kernels::TABLE_ROWS;

use super::model::LanguageModel;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::runtime::{RunOptions, State};
use crate::tensor::{DType, Tensor};

/// The most tokens in one run. More would take more memory, and be no faster.
const CHUNK: usize = 256;

/// Which tokens' logits a call gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    /// The last one's, as a vector.
    Last,
    /// A row for each.
    All,
}

/// A sequence that a [`LanguageModel`] is reading. Its cache grows with use.
///
/// A token's logits are the same bits however the tokens were fed, and on any number of threads. A call
/// that fails or is stopped leaves the session as it was.
pub struct Session {
    model: LanguageModel,
    tokens: Vec<u32>,
    /// It lags behind the tokens when a recurrent layer could not go back to exactly their length.
    state: State,
}

impl LanguageModel {
    /// A session with no tokens.
    pub fn session(&self) -> Session {
        Session { model: self.clone(), tokens: Vec::new(), state: State::default() }
    }
}

impl Session {
    /// The model that reads it.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many tokens there are so far.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Appends some tokens, and gives the logits of the token that follows them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.feed_with(tokens, Logits::Last, RunOptions::new())
    }

    /// Like [`feed`](Self::feed). Progress is counted in tokens.
    pub fn feed_with(
        &mut self,
        tokens: &[u32],
        logits: Logits,
        options: RunOptions,
    ) -> Result<Tensor> {
        ensure!(
            options.fetch.is_none(),
            Value,
            "a session gives logits, and cannot fetch other values"
        );
        self.check(tokens)?;
        let len = self.len();
        self.tokens.extend(tokens);
        let wanted = if logits == Logits::All { tokens.len() } else { 1 };
        let rows = self.catch_up(wanted, options).inspect_err(|_| self.truncate(len))?;
        match logits {
            Logits::Last => rows.reshape(&[self.model.vocabulary_size()]),
            Logits::All => Ok(rows),
        }
    }

    /// Keeps the first `len` tokens. A model with recurrent layers reads some of them again in the next call.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        let own = self.len();
        ensure!(len <= own, Value, "cannot rewind to {len} tokens, since the session has {own}");
        self.truncate(len);
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.state.rewind(len);
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (own, more, context) = (self.len(), tokens.len(), self.model.context());
        ensure!(more > 0, Value, "there are no tokens, but at least one is needed");
        ensure!(
            more <= context - own,
            Value,
            "the session has {own} tokens and cannot take {more} more, since the context is {context}"
        );
        let size = self.model.vocabulary_size();
        match tokens.iter().position(|&token| token as usize >= size) {
            Some(at) => {
                bail!(Index, "tokens[{at}] is {}, but the vocabulary has {size}", tokens[at])
            }
            None => Ok(()),
        }
    }

    /// Runs the tokens that the state lacks, and gives the logits of the last so many.
    fn catch_up(&mut self, wanted: usize, options: RunOptions) -> Result<Tensor> {
        let (model, stop) = (self.model.clone(), options.stop());
        let cx = model.0.runtime.context(stop.as_ref());
        let (first, end, size) = (self.state.len(), self.len(), model.vocabulary_size());
        let first_wanted = end - wanted;
        // Equal chunks leave no short one, which would read all the weights for a few tokens.
        let len =
            (end - first).div_ceil((end - first).div_ceil(CHUNK)).next_multiple_of(TABLE_ROWS);
        let mut chunks = (first..end).step_by(len).map(|start| start..end.min(start + len));
        let mut run = |chunk: Range<usize>| {
            let logits = self.run(cx, chunk.clone(), first_wanted)?;
            options.report(chunk.end - first, end - first).map(|()| logits)
        };
        if wanted == 1 || len >= end - first {
            return chunks
                .try_fold(None, |_, chunk| run(chunk).map(Some))
                .map(|last| last.expect("there is a chunk"));
        }
        let mut all = cx.with_memory(model.memory()).zeros(DType::F32, &[wanted, size])?;
        for chunk in chunks {
            let (row, logits) = (chunk.start.saturating_sub(first_wanted), run(chunk)?);
            let logits = logits.as_slice::<f32>()?;
            all.view_mut().values()[row * size..][..logits.len()].copy_from_slice(logits);
        }
        Ok(all)
    }

    /// Gives the logits of those in the `chunk` from `first_wanted` on.
    fn run(&mut self, cx: Context, chunk: Range<usize>, first_wanted: usize) -> Result<Tensor> {
        let tokens = Vec::from_iter(self.tokens[chunk.clone()].iter().copied().map(i64::from));
        let wanted = (first_wanted.max(chunk.start)..chunk.end).map(|at| (at - chunk.start) as i64);
        let [tokens, wanted] =
            [tokens, wanted.collect()].map(|list| Tensor::new(&[list.len()], list));
        let (tokens, wanted) = (tokens?, wanted?);
        let inputs = (&[tokens.view(), wanted.view()][..], chunk.len());
        Ok(self.state.run(cx, &self.model.0.program, inputs)?.swap_remove(0))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("model", &self.model).field("len", &self.len()).finish()
    }
}
