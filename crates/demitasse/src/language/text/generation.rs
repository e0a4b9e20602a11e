//! The loop that writes an answer, a token at a time.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use super::sampler::Sampler;
use super::stream::TextStream;
use super::tokenizer::Tokenizer;
use super::vocabulary::Kind;
use crate::error::{Result, bail, ensure};
use crate::language::model::LanguageModel;
use crate::language::session::{Logits, Session};
use crate::runtime::RunOptions;

/// How to choose an answer's tokens, and where to end it.
///
/// The temperature, `top_k` and `top_p` apply in that order. Their defaults are those that the file
/// recommends, or else 0.8, 40 and 0.95.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
    stops: Vec<String>,
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the answer after so many tokens. By default only the model ends it.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = Some(tokens);
        self
    }

    /// Divides the logits. At 0, the likeliest token is always chosen.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = Some(temperature);
        self
    }

    /// Chooses among so many of the likeliest tokens. 0 means all.
    pub fn top_k(mut self, tokens: usize) -> Self {
        self.top_k = Some(tokens);
        self
    }

    /// Chooses among the fewest tokens that together have this probability.
    pub fn top_p(mut self, probability: f32) -> Self {
        self.top_p = Some(probability);
        self
    }

    /// Makes the answer repeatable. By default each has a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Ends the answer just before this text. It may be called for several.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    fn sampler(&self, model: &LanguageModel) -> Result<Sampler> {
        // A recommendation that makes no sense, such as a top_k of -1, is no reason to refuse a file.
        let metadata = model.metadata();
        let advised = |key, most: f32| {
            metadata.get::<f32>(key).ok().flatten().filter(|value| (0.0..=most).contains(value))
        };
        Sampler::new(
            self.temperature.or(advised("general.sampling.temp", f32::MAX)).unwrap_or(0.8),
            self.top_k.or(metadata.get("general.sampling.top_k").ok().flatten()).unwrap_or(40),
            self.top_p.or(advised("general.sampling.top_p", 1.0)).unwrap_or(0.95),
            self.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
        )
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose one of its [end tokens](Tokenizer::end_tokens).
    EndToken,
    /// The text reached a [stop string](GenerateOptions::stop).
    Stop,
    /// It has [as many tokens as it may](GenerateOptions::max_tokens).
    MaxTokens,
}

/// An answer that is being written. [`Session::generate`] is the short way to use one.
pub struct Generation {
    tokenizer: Tokenizer,
    sampler: Sampler,
    stream: TextStream,
    /// Tokens that the file says must never be chosen.
    suppressed: Vec<i64>,
    /// The prompt, and then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    max_tokens: usize,
    finish: Option<Finish>,
}

impl Generation {
    /// Checks the options, and the `prompt`: a whole sequence, from [`Tokenizer::encode_chat`] or
    /// [`Tokenizer::encode_prompt`]. It computes nothing yet.
    pub fn new(model: &LanguageModel, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        let (tokenizer, len, context) = (model.tokenizer()?.clone(), prompt.len(), model.context());
        ensure!(
            len > 0,
            Value,
            "the prompt is empty, and this model has no first token to start from"
        );
        ensure!(len <= context, Value, "the prompt has {len} tokens, but the context is {context}");
        ensure!(!options.stops.iter().any(String::is_empty), Value, "a stop string is empty");
        tokenizer.vocabulary().check(prompt)?;
        Ok(Self {
            tokenizer,
            sampler: options.sampler(model)?,
            stream: TextStream::new(options.stops.clone()),
            suppressed: model.metadata().get("tokenizer.ggml.suppress_tokens")?.unwrap_or_default(),
            tokens: prompt.to_vec(),
            prompt_len: len,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            finish: (options.max_tokens == Some(0)).then_some(Finish::MaxTokens),
        })
    }

    /// The next piece of text, which is never empty and has whole characters, or `None` at the end.
    /// Control tokens give no text. An answer that outgrows the context ends in an error.
    ///
    /// `session` must be of the same model. It keeps the tokens that it has in common with the start
    /// of the prompt, and forgets the rest. `options` apply to each feed. After an error or a stop,
    /// another call goes on from the same place.
    pub fn next(&mut self, session: &mut Session, options: RunOptions) -> Result<Option<String>> {
        while self.finish.is_none() {
            let context = session.model().context();
            let text = if self.tokens.len() <= context {
                self.step(session, options)?
            } else {
                match self.stream.finish() {
                    held if !held.is_empty() => held,
                    _ => bail!(Value, "the answer has filled the context of {context} tokens"),
                }
            };
            if !text.is_empty() {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// The tokens of the answer so far, with any end token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Why the answer ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    fn step(&mut self, session: &mut Session, options: RunOptions) -> Result<String> {
        let token = self.choose(session, options)?;
        let (vocabulary, is_first) = (self.tokenizer.vocabulary(), self.tokens().is_empty());
        let is_end = vocabulary.endings().contains(&token);
        let bytes = match vocabulary.kind(token) {
            kind if is_end || kind == Kind::Control => &[],
            _ if is_first => self.tokenizer.bytes_after(self.tokens.last().copied(), token),
            _ => vocabulary.bytes(token),
        };
        let mut text = self.stream.push(bytes);
        self.tokens.push(token);
        self.finish = if is_end {
            Some(Finish::EndToken)
        } else if self.stream.has_stopped() {
            Some(Finish::Stop)
        } else {
            (self.tokens().len() >= self.max_tokens).then_some(Finish::MaxTokens)
        };
        if self.finish.is_some() {
            text += &self.stream.finish();
        }
        Ok(text)
    }

    fn choose(&mut self, session: &mut Session, options: RunOptions) -> Result<u32> {
        // The last token is fed even if the session has it, since its logits are not kept.
        let known = session.tokens().iter().zip(&self.tokens[..self.tokens.len() - 1]);
        let kept = known.take_while(|(had, wanted)| had == wanted).count();
        session.rewind(kept)?;
        let mut logits = session.feed_with(&self.tokens[kept..], Logits::Last, options)?;
        // A model may have rows of padding, beyond its tokenizer's tokens.
        let mut view = logits.view_mut();
        let logits = view.values::<f32>();
        let len = logits.len().min(self.tokenizer.vocabulary_size());
        for &token in &self.suppressed {
            if let Some(logit) = usize::try_from(token).ok().and_then(|at| logits.get_mut(at)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        self.sampler.sample(&logits[..len])
    }
}

impl Session {
    /// The pieces of text that follow `prompt`, as from [`Generation::next`]. They end after an error.
    ///
    /// The prompt is a whole sequence. In a chat, pass all the messages each time: the session
    /// computes only what is new to it.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<impl Iterator<Item = Result<String>> + use<'_>> {
        let mut generation = Some(Generation::new(self.model(), prompt, options)?);
        Ok(std::iter::from_fn(move || {
            let piece = generation.as_mut()?.next(self, RunOptions::new());
            piece.inspect_err(|_| generation = None).transpose()
        }))
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation")
            .field("tokens", &self.tokens())
            .field("finish", &self.finish)
            .finish_non_exhaustive()
    }
}
